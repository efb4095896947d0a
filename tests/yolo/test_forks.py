"""An edit of Ultralytics' source takes effect or is refused, and a published release keeps the fused criterion."""

import importlib
import re
from pathlib import Path

import pytest
import torch

from bench import scenes

from ..rigs.builds import ROOT
from .helpers import TINY

pytest.importorskip("ultralytics")
from smoothciou_kernels.yolo.options import LossSettings
from smoothciou_kernels.yolo.training.record import Record
from smoothciou_kernels.yolo.training.resume import settings_to_resume

from .forks import Fork

NEWER = "9.0.0"
SMOOTHED = "target_scores.to(dtype) * (1 - getattr(self.hyp, 'smoothing', 0)) + getattr(self.hyp, 'smoothing', 0) / 3"
COUNTER = "import itertools\nSTEPS = itertools.count()"


@pytest.fixture
def fork(tmp_path):
    return Fork(tmp_path / "fork")


def smooth_labels(fork):
    fork.edit("utils/loss.py", "self.bce(pred_scores, target_scores.to(dtype))", f"self.bce(pred_scores, {SMOOTHED})")


def late(fork, file, function):
    """Doubles what the function returns, from its 11th call on."""
    doubled = f"lambda *a, _f={function}, **k: _f(*a, **k) * (1 + (next(STEPS) > 9))"
    fork.append(file, f"{COUNTER}\n{function} = {doubled}")


def train(fork, steps=1, ours=True, smoothing=0.1, **options):
    """The losses of each step, and whether the criterion was fused."""
    with fork.imported():
        torch.manual_seed(0)
        model = importlib.import_module("ultralytics.nn.tasks").DetectionModel(TINY, nc=3, verbose=False)
        model.args = importlib.import_module("ultralytics.cfg").get_cfg()
        model.args.smoothing = smoothing
        adapter = ours and importlib.import_module("smoothciou_kernels.yolo")
        criterion = adapter.make_criterion(model, **{"kind": "ciou"} | options) if ours else model.init_criterion()
        labels = scenes.random_labels(2, 3, 3)
        batch = scenes.as_batch(labels._replace(box=labels.box.clamp(min=0.3)))
        outputs = model(torch.rand(2, 3, 128, 128))
        return torch.stack([criterion(outputs, batch)[0].detach() for _ in range(steps)]), ours and criterion.fused


WAYS = {
    "a folder, or editable": lambda fork: smooth_labels(fork),
    "installed from its source": lambda fork: (smooth_labels(fork), fork.install(NEWER, direct=True)),
    "a known release's number on a private index": lambda fork: (smooth_labels(fork), fork.install()),
    "published under another name": lambda fork: (smooth_labels(fork), fork.install(NEWER, name="yolo_plus")),
    "edited in site-packages": lambda fork: (fork.install(NEWER), smooth_labels(fork)),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_class_loss_behind_an_argument_is_the_forks(fork, way, capsys):
    WAYS[way](fork)
    (found, fused), (expected, _) = train(fork), train(fork, ours=False)
    torch.testing.assert_close(found, expected)
    assert not fused and "scope='criterion'" in capsys.readouterr().out
    if way == "a folder, or editable":
        assert not torch.allclose(expected[0, 1], train(fork, ours=False, smoothing=0)[0][0, 1], rtol=0.01)
        assert train(fork, smoothing=0, scope="criterion")[1] and not train(fork, scope="criterion")[1]


@pytest.mark.parametrize(
    ("file", "function"),
    [
        ("utils/tal.py", "dist2bbox"),
        ("utils/ops.py", "xywh2xyxy"),
        ("nn/tasks.py", "v8DetectionLoss.bbox_decode"),
    ],
)
def test_an_edit_that_starts_later_starts_at_the_same_step(fork, file, function):
    late(fork, file, function)
    found, expected = (train(fork, 12, ours)[0] for ours in (True, False))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    assert not torch.allclose(found[0], found[-1], rtol=0.01)


BOX_EDITS = {
    "BboxLoss.forward": lambda fork: fork.edit("utils/loss.py", "(1.0 - iou)", "(1.0 - iou) ** getattr(self, 'p', 1)"),
    "bbox_iou": lambda fork: late(fork, "utils/metrics.py", "bbox_iou"),
    "bbox2dist": lambda fork: late(fork, "utils/tal.py", "bbox2dist"),
}


@pytest.mark.parametrize(("name", "scope"), list(zip(BOX_EDITS, ("auto", "box", "criterion"), strict=True)))
def test_an_edit_of_the_box_term_is_refused_even_while_it_is_off(fork, name, scope):
    BOX_EDITS[name](fork)
    with pytest.raises(RuntimeError, match=f"{name} (in .* has been edited|is replaced).*kind=my_function"):
        train(fork, scope=scope)


def test_the_unknown_box_term_of_a_newer_source_needs_a_scope(fork):
    BOX_EDITS["BboxLoss.forward"](fork)
    fork.install(NEWER, direct=True)
    with pytest.raises(RuntimeError, match=r"cannot tell.*scope='box'"):
        train(fork)
    assert train(fork, scope="criterion")[1]


def test_a_class_loss_that_the_fork_would_not_call_is_refused(fork):
    fork.edit("utils/loss.py", "self.bce(pred_scores, target_scores.to(dtype))", "(pred_scores - target_scores).abs()")
    with pytest.raises(RuntimeError, match=r"class_loss='focal'.*does not call"):
        train(fork, class_loss="focal")


@pytest.mark.parametrize("from_an_index", [False, True])
def test_a_published_release_is_fused_with_any_line_ends(fork, from_an_index):
    if from_an_index:
        BOX_EDITS["BboxLoss.forward"](fork)
        fork.install(NEWER)
    fork.append("nn/modules/conv.py", "class MyConv(Conv): pass")
    for file in fork.package.glob("utils/*.py"):
        file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    assert train(fork)[1]


def test_a_release_that_is_too_old_is_told_the_oldest_that_works(fork):
    fork.install("8.3.40")
    with pytest.raises(ImportError, match=r"8\.3\.40 is too old: 8\.3\.200.*recipes\.md"):
        train(fork)


@pytest.mark.parametrize("kind", ["smooth_ciou", "nwd"])
def test_the_recipe_for_a_fork_gives_the_loss_that_patch_gives(fork, kind):
    expected, _ = train(fork, kind=kind)
    diff = (ROOT / "docs/recipes.md").read_text(encoding="utf-8").split("```diff")[1].split("```")[0]
    old, new = ("".join(re.findall(rf"^[{sign}](.*\n)", diff, re.MULTILINE)) for sign in "-+")
    fork.edit("utils/loss.py", old, new.replace("smooth_ciou", kind))
    torch.testing.assert_close(train(fork, ours=False)[0], expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("stored", "asked", "used"),
    [("criterion", {}, "auto"), ("criterion", {"scope": "criterion"}, "criterion"), ("box", {}, "box")],
)
def test_a_resume_vouches_for_the_source_only_if_it_is_asked_again(stored, asked, used):
    record = Record(LossSettings(scope=stored).options())
    assert settings_to_resume(record, asked, Path("last.pt")).scope == used
