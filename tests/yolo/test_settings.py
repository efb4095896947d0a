import json

import pytest

from .helpers import TINY

pytest.importorskip("ultralytics")
from smoothciou_kernels.cli import main
from smoothciou_kernels.yolo.settings import LossSettings, settings_to_resume

VERSION_1 = {
    "format_version": 1,
    "kind": "smooth_ciou",
    "lambda_dist": [5.0, 2.0],
    "eps_shape": 0.3,
    "diagonal": "enclosing",
    "backend": "native",
    "scope": "box",
}


def resume(run, **asked):
    return settings_to_resume(run / "weights" / "last.pt", asked)


def test_format_version_1_opens_whole_and_is_written_again(tmp_path):
    (tmp_path / "smoothciou.json").write_text(json.dumps(VERSION_1))
    settings = resume(tmp_path, lambda_dist=[5, 2])
    assert settings == LossSettings("smooth_ciou", (5, 2), 0.3, "enclosing", "native", "box")
    assert resume(tmp_path, backend="auto").backend == "auto"
    settings.save(tmp_path)
    assert json.loads((tmp_path / "smoothciou.json").read_text()) == VERSION_1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps(VERSION_1 | {"format_version": 2}), "format_version 2.*upgrade"),
        (json.dumps(VERSION_1 | {"kind": "eiou"}), r"smoothciou.json: kind must be one of"),
        (json.dumps({"format_version": 1, "kind": "ciou"}), "must hold exactly"),
        (json.dumps(VERSION_1)[:40], "not valid JSON"),
    ],
)
def test_a_file_that_cannot_be_trusted_is_refused(tmp_path, text, message):
    (tmp_path / "smoothciou.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        resume(tmp_path)


def test_without_the_file_the_loss_must_be_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="name the loss with kind="):
        resume(tmp_path)
    assert resume(tmp_path, kind="ciou").kind == "ciou"


def test_a_schedule_is_linear_and_stays_at_its_end():
    schedule = LossSettings(lambda_dist=(5, 2))
    assert [schedule.lambda_at(epoch, 4) for epoch in range(5)] == pytest.approx([5, 4, 3, 2, 2])
    assert schedule.lambda_at(0, 1) == 5


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["fit"], "no command 'fit'"),
        (["train", "data=x.yaml"], "needs model="),
        (["train", f"model={TINY}"], "needs data="),
        (["train", f"model={TINY}", "data=x.yaml", "epochs=3.5"], "epochs=3.5"),
        (["train", f"model={TINY}", "data=missing.yaml"], "missing.yaml"),
        (["train", f"model={TINY}", "epochs"], "must be key=value"),
        (["train", f"model={TINY}", "lamda_dist=3"], "lambda_dist"),
        (["train", f"model={TINY}", "lambda_dist=(1,2,3)"], "a number or a pair"),
        (["train", f"model={TINY}", "lambda_dist=True"], "a number or a pair"),
        (["train", f"model={TINY}", "kind=eiou"], "kind must be one of"),
        (["train", "model=yolo11n-obb.yaml"], "OBB models are not supported"),
    ],
)
def test_the_command_names_a_mistake(words, message, tmp_path):
    with pytest.raises(SystemExit, match=message):
        main([*words, f"project={tmp_path}"])


def test_info(capsys):
    main(["info"])
    output = capsys.readouterr().out
    assert "ultralytics 8." in output and "backend native\n  cpu: usable (C++" in output
