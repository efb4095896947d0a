"""The `smoothciou` command's help, and the one line that it gives for a mistake."""

import errno
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from ..rigs.builds import ROOT
from ..yolo.helpers import TINY, as_words

pytest.importorskip("ultralytics")
import ultralytics
from ultralytics import YOLO
from ultralytics.utils.checks import check_version

import smoothciou_kernels
from smoothciou_kernels.cli import main
from smoothciou_kernels.yolo import patch

MODEL = f"model={TINY}"


def mistake(*given):
    with pytest.raises(SystemExit) as raised:
        main(list(given))
    assert str(raised.value).startswith("smoothciou: ") and "\n" not in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["fit"], "no command 'fit'"),
        (["trian"], "Did you mean 'train'?"),
        (["segmnet", "train"], "Did you mean 'segment'?"),
        (["segment", "train", MODEL], "is a detect model"),
        (["detect", "train", MODEL], "needs data="),
        (["train", "data=x.yaml"], "needs model="),
        (["train", MODEL], "needs data="),
        (["train", MODEL, "data=x.yaml", "epochs=3.5"], "epochs=3.5"),
        (["train", MODEL, "data=missing.yaml", "project=."], "missing.yaml"),
        (["train", MODEL, "epochs"], "must be key=value"),
        (["train", MODEL, "lamda_dist=3"], "Did you mean 'lambda_dist'?"),
        (["train", MODEL, "lambda_dist=(1,2,3)"], "a number or a pair"),
        (["train", MODEL, "lambda_dist=True"], "a number or a pair"),
        (["train", MODEL, "kind=xiou"], "kind must be one of"),
        (["train", MODEL, "kind=missing_module:my_iou"], "cannot be imported"),
        (["train", MODEL, "kind=ciou", "lambda_dist=5"], "ciou has no setting lambda_dist"),
        (["train", MODEL, "kind=none"], "kind=ciou"),
        (["train", MODEL, "kind=ciou", "kind=giou"], "kind is given twice"),
        (["train", MODEL, "kind=shape_iou", "scale=1"], "write kind_scale= or yolo_scale="),
        (["train", MODEL, "loss=lambda_dist=5,2"], "train takes kind="),
        (["train", MODEL, "mode=val"], "use `yolo val`"),
        (["train", MODEL, "task=segment"], "is a detect model"),
        (["train", "resume=missing.pt"], "missing.pt is not a file"),
        (["train", MODEL, "resume"], "is not a checkpoint"),
        (["train", "model=yolo11n-cls.yaml"], "classification models are not supported"),
        (["train", MODEL, "classes=[0,", "1"], "classes=[0,1"),
        (["train", MODEL, "--lambda_dist", "=", "True"], "a number or a pair"),
        (["check", "--fast"], "--no-speed, not fast"),
        (["bench", MODEL, "project=runs"], "takes no project="),
        (["bench", MODEL, "steps=0"], "steps must be"),
    ],
)
def test_a_mistake_in_the_arguments(given, message):
    assert message in mistake(*given)


def test_compare_checks_the_task_or_names_the_release_that_it_needs():
    is_new = check_version(ultralytics.__version__, ">=8.4.190")
    assert ("is a detect model" if is_new else "8.4.190 or later") in mistake("pose", "compare", MODEL, "data=x.yaml")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("night.yaml", "train: images\nval: images\nnames: [a]", "It looks like a data set"),
        ("broken.yaml", "backbone: [", "broken.yaml"),
        ("layers.yaml", Path(TINY).read_text().replace("Conv", "MyConv"), "needs 'MyConv'"),
        ("cut.pt", "PK", "model=cut.pt"),
        ("model.onnx", "", "must be a .pt or .yaml file"),
    ],
    ids=lambda value: value[:12],
)
def test_a_file_that_is_no_model(name, content, message):
    Path(name).write_text(content)
    assert message in mistake("train", f"model={name}", "data=night.yaml")


def test_tensors_are_no_model():
    torch.save([torch.ones(1)], "tensors.pt")
    assert "model=tensors.pt holds no model" in mistake("train", "model=tensors.pt", "data=night.yaml")


def test_ultralytics_refusals_get_one_line_and_a_fault_its_traceback(arguments, monkeypatch):
    assert "acceptable suffix" in mistake("train", MODEL, *as_words(arguments | {"pretrained": arguments["data"]}))
    monkeypatch.setattr("ultralytics.engine.trainer.init_seeds", lambda *_, **__: torch.ones(2) @ torch.ones(3))
    with pytest.raises(RuntimeError, match="size"):
        main(["train", MODEL, *as_words(arguments)])


@pytest.mark.parametrize("command", ["train", "bench"])
def test_a_data_set_that_ultralytics_refuses_gets_one_line(command, arguments):
    for image in Path("data/images").iterdir():
        image.write_text("no image")
    project = [f"project={arguments['project']}"] if command == "train" else []
    assert "No valid images" in mistake(command, MODEL, f"data={arguments['data']}", "imgsz=64", *project)


def test_a_folder_that_cannot_be_written(arguments, monkeypatch):
    assert "data.yaml is a file" in mistake("train", MODEL, *as_words(arguments | {"project": arguments["data"]}))

    def refuse(**_):  # root may write anywhere, so a folder's mode would not do
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))

    monkeypatch.setattr(tempfile, "TemporaryFile", refuse)
    assert "is not writable (Permission denied)" in mistake("train", MODEL, *as_words(arguments))


def test_resuming_a_finished_run(arguments, tmp_path):
    main(["train", MODEL, *as_words(arguments | {"epochs": 1})])
    last = tmp_path / "run" / "weights" / "last.pt"
    assert "is from a finished run" in mistake("train", f"resume={last}")
    assert "is from a finished run" in mistake("train", f"model={last}", "resume")


@pytest.mark.parametrize(("given", "message"), [({"mode": "val"}, "does not train"), ({"ratio": 1}, "ratio.*patch")])
def test_a_patched_model_refuses_what_it_would_ignore(given, message, arguments):
    with pytest.raises(ValueError, match=message):
        patch(YOLO(TINY)).train(**arguments, **given)


@pytest.mark.parametrize(
    ("given", "text"),
    [
        ([], "usage: smoothciou [task] <command>"),
        (["--version"], f"smoothciou {smoothciou_kernels.__version__}\n"),
        (["segment", "train", MODEL, "--help"], "contrast_below="),
        (["kinds"], "ratio=0.7"),
        (["help", "bench"], "steps="),
        (["check", "--help"], "--no-speed"),
        (["info", "-h"], "usage: smoothciou info"),
        (["info"], "backend native\n  cpu: usable (C++"),
    ],
)
def test_help_version_and_info(given, text, capsys):
    main(given)
    assert text in capsys.readouterr().out


@pytest.mark.parametrize("words", [[], ["train"], ["obb", "compare"]])
def test_help_imports_no_torch(words):
    command = [sys.executable, "-m", "smoothciou_kernels", *words, "--help"]
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=True)
    assert done.stdout.startswith("usage:") and "smoothciou_kernels.cli" in done.stderr and " torch" not in done.stderr
