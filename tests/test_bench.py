import argparse
import importlib
import inspect
import json
import re
import sys

import pytest
import torch

from bench import __main__ as op_bench
from bench import boxes, contenders, gpu_check, measure, scenes

from .sampling import QUICK


def test_the_benchmark_writes_its_results(tmp_path, capsys):
    (tmp_path / "boxes.csv").write_text("id,X ,y,w,h\n1,10,20,30,40\n \n2,5.5,6,70,8\n,,,,\n")
    op_bench.main(["--rows", "50", "--seconds", "0.01", "--boxes", str(tmp_path / "boxes.csv"), "--out", str(tmp_path)])
    (results,) = (json.loads(path.read_text()) for path in tmp_path.glob("*.json"))
    rows = {row["contender"]: row for row in results["op_quick"]["results"]}
    assert results["device"] in capsys.readouterr().out and results["versions"]["torch"] and "commit" in results
    assert rows["eager"]["speedup"] == 1 and rows["native"]["low_us"] <= rows["native"]["median_us"]
    assert list(tmp_path.glob("*.png"))


@pytest.mark.parametrize("case", [contenders.Case(500, "ciou", "float16"), contenders.Case(500, masked=True)], ids=str)
def test_a_wrong_contender_is_not_timed(case, monkeypatch):
    pool, cpu = boxes.targets(None, torch.Generator()), torch.device("cpu")
    assert {"eager", "native"} <= {row["contender"] for row in op_bench.run_case(case, pool, cpu, 0.001)}
    monkeypatch.setattr("bench.eager.EPS", 10.0)
    with pytest.raises(SystemExit, match=r"eager .* is wrong"):
        op_bench.run_case(case, pool, cpu, 0.001)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x;y;w;h\n1;2;3;4\n", "comma-separated"),
        ("x,y,w,h\n1,2,3,4\n1,2,3,5,4\n", "line 3"),
        ("x,y,w,h\n1,2,,4\n", "line 2"),
        ("x,y,w,h\n1,2,0,4\n", "above 0"),
        ("x,y,w,h\n", "no boxes"),
        ("x,y,w,h\n1,2,3,4\n5,6,7,8.5\n\n6,8,10,12.5\n", "line 5.*totals"),
        ("id,x,y,w,h\n1,1,2,3,4\nTotal:,1,2,3,4\n", "line 3.*totals"),
    ],
)
def test_a_bad_box_file_is_named(tmp_path, text, message):
    (tmp_path / "boxes.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        boxes.targets(tmp_path / "boxes.csv", torch.Generator())


def test_real_labels_are_normalised_about_their_centre(tmp_path):
    (tmp_path / "labels.csv").write_text(
        "\ufeffimage_id,img_w,img_h,class,x,y,w,h\r\n42, 200,100,3,20,10,40,60\r\n", "utf-8"
    )
    labels = scenes.real_labels(tmp_path / "labels.csv", 4)
    assert labels.category.tolist() == [3] and labels.box.tolist() == [pytest.approx([0.2, 0.4, 0.2, 0.6])]


@pytest.mark.skipif(sys.platform == "win32", reason="the GPU check needs process groups")
def test_the_gpu_check_goes_on_after_a_failure_or_a_hang(tmp_path):
    commands = {"hangs": "sleep 600", "fails": "exit 3", "works": "echo reached"}
    stages = [
        gpu_check.Stage(name, ["sh", "-c", command], 1 if name == "hangs" else 60) for name, command in commands.items()
    ]
    assert not gpu_check.run_all(stages, tmp_path)
    log = (tmp_path / "gpu_check.log").read_text()
    assert "FAILED with status 3" in log and "FAILED: out of time" in log and "\nreached\n" in log


@pytest.mark.skipif(sys.platform == "win32", reason="the GPU check needs process groups")
def test_the_gpu_check_does_not_pass_on_what_it_skipped(tmp_path):
    report = tmp_path / "report.xml"
    report.write_text('<a><testcase><skipped message="no Ultralytics"/></testcase></a>')
    works = gpu_check.Stage("works", ["true"], 5)
    assert gpu_check.run_all([works], tmp_path)
    for stage, word in (
        (works._replace(skip="no Ultralytics"), "SKIPPED"),
        (works._replace(report=report), "INCOMPLETE"),
    ):
        assert not gpu_check.run_all([works, stage], tmp_path)
        assert word in (tmp_path / "gpu_check.log").read_text()


def test_a_missing_package_stops_only_the_stages_that_need_it(tmp_path, monkeypatch):
    def skipped():
        stages = gpu_check.plan(tmp_path, tmp_path, rehearsal=True)
        assert list(stages) == list(gpu_check.STAGES)
        return {name for name, stage in stages.items() if stage.skip}

    before = skipped()
    monkeypatch.setitem(sys.modules, "polars", None)
    assert skipped() == before
    monkeypatch.setitem(sys.modules, "ultralytics", None)
    assert skipped() == {"train", "criterion", "step", "tasks", "task-steps", "obb", "rt-detr"}


@pytest.mark.skipif(sys.platform == "win32", reason="the GPU check needs process groups")
def test_the_gpu_check_names_the_tests_that_lack_a_package_and_passes(tmp_path, capsys):
    report = tmp_path / "report.xml"
    report.write_text("""<a><skipped message="collection skipped">could not import 'mmengine'</skipped></a>""")
    assert gpu_check.run_all([gpu_check.Stage("tests", ["true"], report=report)], tmp_path)
    assert "mmengine" in capsys.readouterr().out
    assert not gpu_check.run_all([gpu_check.Stage("models", ["true"], report=report)], tmp_path)


def test_the_gpu_check_tests_and_times_every_row_of_the_readmes_models():
    section = (measure.ROOT / "README.md").read_text("utf-8").partition("## Supported models")[2].partition("\n#")[0]
    rows = [line for line in section.splitlines() if line.startswith("|")][2:]
    assert rows
    for row in rows:
        models = [model for pattern, model in gpu_check.MODELS.items() if re.search(pattern, row)]
        assert models, f"add this row to MODELS in bench/gpu_check.py: {row}"
        assert all(model.tests and model.stages and set(model.stages) <= set(gpu_check.STAGES) for model in models)


@pytest.mark.parametrize("test", [*gpu_check.MODEL_TESTS, *QUICK])
def test_a_listed_test_runs_on_a_gpu(test):
    file, _, name = test.partition("::")
    function = getattr(importlib.import_module(file.removesuffix(".py").replace("/", ".")), name)
    fixtures, marks = inspect.signature(function).parameters, repr(getattr(function, "pytestmark", ""))
    assert "emulator" not in fixtures or test in QUICK
    modules = repr(getattr(sys.modules[function.__module__], "pytestmark", ""))
    assert "name='gpu'" in marks + modules or "emulator" in fixtures or ("route" in fixtures and "'route'" not in marks)


def test_the_gpu_check_runs_the_named_stages_and_refuses_others(tmp_path, monkeypatch, capsys):
    ran = []
    monkeypatch.setattr(gpu_check, "is_built", lambda: False)
    monkeypatch.setattr(gpu_check, "run", lambda stage, _: ran.append(stage) or "ok")
    for stages, status in ((["sweep", "check"], 0), (["chek"], 2)):
        with pytest.raises(SystemExit) as stopped:
            gpu_check.main([*stages, "--rehearse", "--out", str(tmp_path)])
        assert stopped.value.code == status
    assert [stage.name for stage in ran] == ["build", "sweep", "check"] and "chek" in capsys.readouterr().err
    assert sum(stage.seconds + gpu_check.SECONDS_TO_STOP for stage in ran[:2]) < 600


def test_the_committed_results_are_written_only_when_asked():
    parser = argparse.ArgumentParser()
    measure.add_arguments(parser)
    assert not parser.parse_args([]).out.is_relative_to(measure.ROOT / "bench")
