"""A resume changes only the files of its own run."""

import shutil
from pathlib import Path

import pytest
import torch

from .helpers import QUICK, TINY, files_of, interrupt, logged, make_data

pytest.importorskip("ultralytics")
from ultralytics import YOLO

from smoothciou_kernels.yolo import patch
from smoothciou_kernels.yolo.training.record import load_checkpoint
from smoothciou_kernels.yolo.training.resume import resumed_job

pytestmark = pytest.mark.slow
LAST = Path("run/weights/last.pt")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Two runs that were interrupted after two of their three epochs, and a finished one."""
    root = tmp_path_factory.mktemp("runs")
    arguments = QUICK | {"data": make_data(root / "data"), "epochs": 3, "project": str(root), "save_period": 1}
    interrupt(patch(YOLO(TINY), kind="giou"), at_epoch=2, **arguments, name="own")
    interrupt(patch(YOLO(TINY), kind="diou"), at_epoch=2, **arguments, name="interrupted")
    patch(YOLO(TINY), kind="diou").train(**arguments, name="finished")
    (root / "finished/results.png").write_bytes(b"a plot")
    return root


def copy(source, *names):
    LAST.parent.mkdir(parents=True, exist_ok=True)
    for name in names:
        shutil.copy(source / name, Path("run", name))


def edit(file, **changes):
    torch.save(load_checkpoint(Path(file)) | changes, file)


def resumes_in_place(path=LAST, **arguments):
    return resumed_job(path, {}, None, arguments).resumed_arguments["save_dir"] == str(Path("run").resolve())


@pytest.mark.parametrize(
    ("other", "name"),
    [
        *[("finished", name) for name in ("weights/best.pt", "weights/epoch2.pt", "results.csv", "results.png")],
        *[("interrupted", name) for name in ("weights/best.pt", "results.csv", "args.yaml", "smoothciou.json")],
    ],
)
def test_another_run_s_file_is_not_overwritten(trained, other, name):
    copy(trained / "own", "weights/last.pt")
    copy(trained / other, name)
    before = files_of(Path("run"))
    with pytest.raises(FileExistsError, match=f"would overwrite .*{name}"):
        patch(YOLO(LAST)).train(resume=True, plots=True)
    assert files_of(Path("run")) == before


@pytest.mark.parametrize("name", ["weights/best.pt", "results.csv", "args.yaml"])
def test_nor_is_it_overwritten_among_the_run_s_own_files(trained, name):
    shutil.copytree(trained / "own", "run")
    copy(trained / "interrupted", name)
    with pytest.raises(FileExistsError, match=name):
        resumes_in_place()


def test_weights_that_are_no_checkpoint_are_not_overwritten(trained):
    shutil.copytree(trained / "own", "run")
    torch.save(torch.nn.Linear(1, 1).state_dict(), "run/weights/best.pt")
    with pytest.raises(FileExistsError, match=r"best\.pt"):
        resumes_in_place()


def test_an_old_copy_of_last_does_not_overwrite_the_finished_run(trained):
    shutil.copytree(trained / "finished", "run")
    shutil.copy("run/weights/epoch1.pt", LAST)
    with pytest.raises(FileExistsError, match=r"best\.pt"):
        resumes_in_place()


@pytest.mark.parametrize("name", ["weights/best.pt", "results.csv", "args.yaml", "smoothciou.json"])
def test_each_of_the_run_s_own_files_is_known_by_itself(trained, name):
    copy(trained / "own", "weights/last.pt", name)
    assert resumes_in_place()


def test_files_that_the_resume_does_not_write_are_no_obstacle(trained):
    copy(trained / "own", "weights/last.pt")
    copy(trained / "finished", "weights/epoch0.pt", "weights/epoch2.pt", "results.png")
    assert resumes_in_place(save_period=-1)


def test_a_run_that_was_killed_between_two_saves_resumes_twice(trained):
    shutil.copytree(trained / "own", "run")
    shutil.copy("run/weights/epoch0.pt", LAST)
    ahead = Path("run/weights/best.pt").read_bytes()
    interrupt(patch(YOLO(LAST)), at_epoch=2, resume=True)
    Path("run/weights/best.pt").write_bytes(ahead)  # as if the epoch were not the best one this time
    assert resumes_in_place() and logged(Path("run"), "epoch") == [1, 2]


def test_a_run_that_was_once_resumed_without_its_log_knows_its_best_checkpoint(trained):
    copy(trained / "own", "weights/last.pt")
    shutil.copy(trained / "own/weights/epoch0.pt", "run/weights/best.pt")
    log = load_checkpoint(LAST)["train_results"]
    edit(LAST, train_results={name: column[1:] for name, column in log.items()}, best_fitness=0.31234)
    edit("run/weights/best.pt", best_fitness=0.31234)
    assert resumes_in_place()


def test_a_run_whose_checkpoints_have_no_log_resumes(trained):
    shutil.copytree(trained / "own", "run")
    for file in LAST.parent.iterdir():
        edit(file, train_results={})
    assert resumes_in_place()


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace(",", ",  ") + "\n",
        lambda text: text + "3,0.4",
    ],
)
def test_a_log_that_was_saved_again_or_cut_short_is_still_the_run_s(trained, resave):
    shutil.copytree(trained / "own", "run")
    log = Path("run/results.csv")
    log.write_bytes(resave(log.read_text()).encode())
    assert resumes_in_place()
