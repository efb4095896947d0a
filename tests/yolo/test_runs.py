"""No run is lost, and none goes on, or is recorded, with a loss that is not its own."""

import errno
import io
import json
import os
import shutil
from pathlib import Path

import pytest
import torch

from .helpers import TINY, as_words, files_of, interrupt, logged, tilted

pytest.importorskip("ultralytics")
from ultralytics import YOLO
from ultralytics.utils import loss

from smoothciou_kernels.cli import main
from smoothciou_kernels.yolo import patch
from smoothciou_kernels.yolo.errors import UnsupportedError
from smoothciou_kernels.yolo.options import LossSettings
from smoothciou_kernels.yolo.patching import keep_stock
from smoothciou_kernels.yolo.training import checkpoints
from smoothciou_kernels.yolo.training.record import load_checkpoint, read_record

pytestmark = pytest.mark.slow

VERSION_1 = {
    "format_version": 1,
    "kind": "smooth_ciou",
    "lambda_dist": [5.0, 2.0],
    "eps_shape": 0.3,
    "diagonal": "enclosing",
    "backend": "native",
    "scope": "box",
}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@pytest.fixture
def tmp_path(store):
    """The same path for each test, since a run records its folder."""
    shutil.rmtree(path := store / "work", ignore_errors=True)
    path.mkdir()
    return path


@pytest.fixture
def interrupted(store, arguments, tmp_path):
    """Puts a run into the folder `run`, stopped after the first of its two epochs. Each is trained only once."""

    def last_of(kind):
        if not (store / kind).exists():
            model = YOLO(TINY) if kind == "stock" else patch(YOLO(TINY), kind=kind)
            interrupt(model, **arguments)
            (tmp_path / "run").rename(store / kind)
        return shutil.copytree(store / kind, tmp_path / "run") / "weights" / "last.pt"

    return last_of


@pytest.fixture
def last(interrupted):
    return interrupted("giou")


@pytest.fixture
def released_last(interrupted, tmp_path):
    """As release 0.1.0 left a run: its checkpoints were Ultralytics' own, with the loss in a file beside them."""
    last = interrupted("stock")
    (tmp_path / "run" / "smoothciou.json").write_text(json.dumps(VERSION_1))
    return last


def kinds_used(uses):
    return {options["kind"] for _, options in uses}


@pytest.mark.parametrize(("prepare", "kind"), [(patch, "giou"), (keep_stock, "stock")])
def test_a_renamed_run_resumes_where_it_lies(prepare, kind, interrupted, tmp_path):
    interrupted(kind)
    moved = (tmp_path / "run").rename(tmp_path / "smooth")
    interrupted("ciou")
    baseline = files_of(tmp_path / "run")
    prepare(YOLO(moved / "weights" / "last.pt")).train(resume=True)
    assert files_of(tmp_path / "run") == baseline and logged(moved, "epoch") == [1, 2]


def test_an_earlier_checkpoint_does_not_overwrite_later_work(arguments, tmp_path, uses):
    patch(YOLO(TINY), kind="giou").train(**arguments, save_period=1)
    early, finished = tmp_path / "run" / "weights" / "epoch0.pt", files_of(tmp_path / "run")
    with pytest.raises(FileExistsError, match=r"would overwrite .*last.pt"):
        patch(YOLO(early)).train(resume=True)
    (tmp_path / "sent").mkdir()
    patch(YOLO(TINY)).train(resume=shutil.copy(early, tmp_path / "sent"))
    assert files_of(tmp_path / "run") == finished and kinds_used(uses) == {"giou"}
    record = read_record(tmp_path / "sent" / "weights" / "last.pt")
    assert record.matches(LossSettings("giou")) and record.resumed and record.resumed_at == [1]


def test_a_run_s_args_file_does_not_lead_back_into_its_old_folder(last, arguments, tmp_path):
    run = tmp_path / "run"
    moved, before = shutil.copytree(run, tmp_path / "moved"), files_of(run)
    main(["train", f"cfg={moved / 'args.yaml'}", f"resume={moved / 'weights' / 'last.pt'}"])
    assert logged(moved, "epoch") == [1, 2]
    again = {"cfg": str(run / "args.yaml"), "name": "again", "epochs": 1}
    if hasattr(loss, "E2ELoss"):  # 8.3 drops a save_dir that it is given
        with pytest.raises(FileExistsError, match="would overwrite the run that is there"):
            patch(YOLO(TINY)).train(**again)
    main(["train", *as_words(again), "save_dir=None"])
    assert files_of(run) == before and logged(tmp_path / "again", "epoch") == [1]


def test_another_run_of_the_same_name_and_data_is_not_overwritten(last, interrupted, tmp_path):
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    interrupted("stock")
    with pytest.raises(FileExistsError, match="later work or another run's"):
        patch(YOLO(shutil.copy(moved / "weights" / "last.pt", last.with_name("giou.pt")))).train(resume=True)


def test_a_damaged_last_checkpoint_is_made_up_for_by_the_latest_whole_one(arguments, tmp_path):
    last = interrupt(patch(YOLO(TINY)), at_epoch=2, **arguments | {"epochs": 3}, save_period=1)
    last.write_bytes(b"PK")
    shutil.copy(last.with_name("epoch0.pt"), last.with_name("best.pt"))
    with pytest.raises(FileExistsError, match=r"would overwrite .*epoch1\.pt"):
        patch(YOLO(last.with_name("best.pt"))).train(resume=True)
    patch(YOLO(last.with_name("epoch1.pt"))).train(resume=True)
    assert logged(tmp_path / "run", "epoch") == [1, 2, 3]


def test_a_full_disk_at_any_write_leaves_whole_checkpoints(last, tmp_path, monkeypatch):
    """Each write of a resume's save and of its final stripping fails in turn, half done."""
    run, saved = tmp_path / "run", shutil.copytree(tmp_path / "run", tmp_path / "saved")
    write_bytes, save, writes = Path.write_bytes, torch.save, []

    def write(path, content):
        if ".pt" in path.name:
            writes.append(path)
            if len(writes) == failing:
                write_bytes(path, content[: len(content) // 2])
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write_bytes(path, content)

    def save_through_write(checkpoint, file):
        if isinstance(file, io.BytesIO):
            return save(checkpoint, file)
        save(checkpoint, content := io.BytesIO())
        write(Path(file), content.getvalue())

    monkeypatch.setattr(Path, "write_bytes", write)
    monkeypatch.setattr(torch, "save", save_through_write)
    failing = 0
    patch(YOLO(last)).train(resume=True)
    assert len(writes) >= 6
    for failing in range(1, len(writes) + 1):  # noqa: B007
        shutil.rmtree(run), shutil.copytree(saved, run), writes.clear()
        with pytest.raises(OSError, match="No space left"):
            patch(YOLO(last)).train(resume=True)
        assert sorted(os.listdir(last.parent)) == ["best.pt", "last.pt"]
        assert all(read_record(file).loss["kind"] == "giou" for file in last.parent.iterdir())


def test_an_epoch_that_was_logged_but_not_saved_is_logged_once(last, tmp_path):
    results = tmp_path / "run" / "results.csv"
    results.write_text(results.read_text() + "2" + results.read_text().splitlines()[1][1:] + "\n")
    patch(YOLO(last)).train(resume=True)
    assert logged(tmp_path / "run", "epoch") == [1, 2]


def test_a_plain_resume_stops_before_it_touches_anything(last, arguments, tmp_path):
    before = files_of(tmp_path / "run")
    with pytest.raises((TypeError, FileNotFoundError)) as raised:  # 8.3 raises the second from the first
        YOLO(last).train(resume=True)
    assert "trains with giou" in str(error := raised.value.__cause__ or raised.value)
    assert "smoothciou train resume" in str(error) and files_of(tmp_path / "run") == before
    YOLO(last).train(**arguments | {"name": "tuned", "epochs": 1, "pretrained": True})
    assert read_record(tmp_path / "tuned" / "weights" / "last.pt") is None


def test_a_plain_resume_of_ciou_goes_on(interrupted, tmp_path):
    YOLO(interrupted("ciou")).train(resume=True)
    assert logged(tmp_path / "run", "epoch") == [1, 2]


def test_a_finished_checkpoint_names_its_loss_in_plain_data(arguments, tmp_path):
    patch(YOLO(TINY), kind="Inner_CIoU", ratio=(0.7, 0.9)).train(**arguments)
    for name in ("best.pt", "last.pt"):
        checkpoint = load_checkpoint(tmp_path / "run" / "weights" / name)
        record = json.loads(json.dumps(checkpoint["smoothciou"]))
        assert (record["loss"]["kind"], record["loss"]["ratio"], record["resumed"]) == ("inner_ciou", [0.7, 0.9], False)
        assert checkpoint["optimizer"] is None and checkpoint["train_args"]["exist_ok"] is False
    assert json.loads((tmp_path / "run" / "smoothciou.json").read_text()) == {"format_version": 2, **record["loss"]}


@pytest.mark.parametrize("earlier", ["last", "released_last"])
def test_a_stock_run_in_our_folder_is_not_taken_for_ours(earlier, arguments, tmp_path, uses, request):
    last = request.getfixturevalue(earlier)
    written = (tmp_path / "run" / "smoothciou.json").stat().st_mtime
    os.utime(tmp_path / "run" / "smoothciou.json", (written - 1, written - 1))  # these runs take no time at all
    interrupt(YOLO(TINY), **arguments, exist_ok=True)
    with pytest.raises(ValueError, match=r"does not say which loss trained it.*kind='ciou'"):
        patch(YOLO(last)).train(resume=True)
    uses.clear()
    patch(YOLO(last), kind="ciou").train(resume=True)
    assert kinds_used(uses) == {"ciou"} and read_record(last).unrecorded_epochs == 1


def test_a_run_of_the_first_release_resumes_with_all_its_settings(released_last, arguments, tmp_path, uses):
    expected = LossSettings(**{name: value for name, value in VERSION_1.items() if name != "format_version"})
    assert read_record(released_last).settings() == expected
    interrupt(patch(YOLO(released_last)), resume=True)  # before it has saved anything
    patch(YOLO(released_last), lambda_dist=(5, 2)).train(**arguments, resume=True)
    assert uses[0][1] == {"kind": "smooth_ciou", "lambda_dist": 2, "eps_shape": 0.3, "diagonal": "enclosing"}
    assert read_record(released_last).settings() == expected and logged(tmp_path / "run", "epoch") == [1, 2]


def test_the_first_release_s_file_is_migrated_or_refused(released_last, tmp_path):
    file = tmp_path / "run" / "smoothciou.json"
    file.write_text(json.dumps(VERSION_1 | {"kind": "ciou"}))
    assert read_record(released_last).settings() == LossSettings("ciou", backend="native", scope="box")
    for text, message in [
        (json.dumps(VERSION_1 | {"format_version": 3}), "format_version 3.*upgrade"),
        (json.dumps(VERSION_1 | {"kind": "xiou"}), "smoothciou.json: kind must be one of"),
        (json.dumps({"format_version": 1, "kind": "ciou"}), "must hold exactly"),
        (json.dumps(VERSION_1)[:40], "not valid JSON"),
    ]:
        file.write_text(text)
        with pytest.raises(ValueError, match=message):
            read_record(released_last)


def test_a_resume_may_repeat_the_run_s_arguments_but_not_contradict_them(arguments, tmp_path):
    (tmp_path / "run").mkdir()  # so that Ultralytics rewrites the name, as it does the optimizer and its rate
    arguments |= {"optimizer": "auto", "lr0": 0.02}
    last = interrupt(patch(YOLO(TINY), kind="inner_ciou", ratio=0.8), **arguments)
    for settings, training, message in [
        ({"kind": "giou"}, {}, r"kind='giou' \(the run has 'inner_ciou'\)"),
        ({"ratio": 0.9}, {}, r"ratio=0.9 \(the run has 0.8\)"),
        ({"lambda_dist": 3}, {}, "inner_ciou has no setting lambda_dist"),
        ({"class_loss": "focal"}, {}, "class_loss='focal'"),
        ({}, {"epochs": 9}, r"epochs=9 \(the run has 2\)"),
        ({}, {"lr0": 0.1}, "lr0=0.1"),
    ]:
        with pytest.raises(ValueError, match=message):
            patch(YOLO(last), **settings).train(resume=True, **training)
    model = patch(YOLO(last), ratio=0.8, scope="box")
    model.train(**arguments | {"batch": 2}, resume=True)
    assert model.trainer.last == last and model.trainer.batch_size == 2 and not model.trainer.fused_criterion.fused


def test_the_same_object_resumes_its_own_run(last, arguments, tmp_path):
    model = patch(YOLO(TINY))
    with pytest.raises(ValueError, match="not loaded from a checkpoint"):
        model.train(resume=True)
    interrupt(model, at_epoch=0, **arguments, exist_ok=True)
    with pytest.raises(ValueError, match="stopped before its first checkpoint"):
        model.train(resume=True)
    assert json.loads((tmp_path / "run" / "smoothciou.json").read_text())["kind"] == "giou"  # as the weights are
    interrupt(model, **arguments | {"name": "own"})
    model.train(resume=True)
    assert logged(tmp_path / "own", "epoch") == [1, 2]


def test_the_running_mean_survives_a_resume(arguments):
    last, states = interrupt(patch(YOLO(TINY), kind="wiou_v3"), **arguments), []
    saved, model = read_record(last).state, patch(YOLO(last))
    model.add_callback("on_train_start", lambda trainer: states.append(trainer.model.criterion.state_dict()))
    model.train(resume=True)
    assert states == [saved] and 1 > saved["running_means"][0] > read_record(last).state["running_means"][0]


def test_a_user_s_kind_resumes_by_its_name(arguments, uses):
    last = interrupt(patch(YOLO(TINY), kind=tilted, gain=(0.2, 0.4)), **arguments)
    main(["train", "resume", f"model={last}", "gain=0.2,0.4"])
    assert uses[-1][1] == {"kind": "tests.yolo.helpers:tilted", "gain": 0.4}


def test_a_record_of_the_second_release_resumes_and_gains_an_identity(arguments):
    def edited_for_large_boxes(pair, gain=0.5):
        return torch.where(pair.target_w > 96, 2, 1) * tilted(pair, gain)

    last = interrupt(patch(YOLO(TINY), kind=tilted, gain=(0.2, 0.4)), **arguments | {"epochs": 3})
    with pytest.raises(ValueError, match="does not compute what"):
        patch(YOLO(last), kind=edited_for_large_boxes).train(resume=True)
    written = json.loads((Path(__file__).parents[1] / "data/record-0.2.0.json").read_text())
    torch.save(load_checkpoint(last) | {"smoothciou": written}, last)
    with pytest.raises(ValueError, match="does not compute what"):
        patch(YOLO(last), kind=lambda pair, gain=0.5: 2 * tilted(pair, gain)).train(resume=True)
    interrupt(patch(YOLO(last)), at_epoch=2, resume=True)
    assert read_record(last).resumed_at == [1] and read_record(last).identity == LossSettings(tilted).identity()
    with pytest.raises(ValueError, match="does not compute what"):
        patch(YOLO(last), kind=edited_for_large_boxes).train(resume=True)


def test_a_closure_must_be_given_again_and_unedited(arguments, tmp_path):
    def closure(gain):
        return lambda pair: tilted(pair, gain)

    last = interrupt(patch(YOLO(TINY), kind=closure(0.5)), **arguments)
    with pytest.raises(ValueError, match="Give the function again"):
        patch(YOLO(last)).train(resume=True)
    with pytest.raises(ValueError, match="does not compute what"):
        patch(YOLO(last), kind=closure(0.51)).train(resume=True)
    patch(YOLO(last), kind=closure(0.5)).train(resume=True)
    assert logged(tmp_path / "run", "epoch") == [1, 2]


def test_every_resume_is_recorded_and_so_are_edits_that_were_undone(arguments):
    model = patch(YOLO(TINY), kind="ciou")
    model.add_callback(
        "on_train_epoch_start",
        lambda trainer: setattr(trainer.model.criterion, "kind", "ciou" if trainer.epoch else "giou"),
    )
    last = interrupt(model, **arguments | {"epochs": 3})
    interrupt(model, at_epoch=2, resume=True)
    model.train(resume=True)
    record = read_record(last)
    assert record.resumed_at == [1, 2] and record.edits == ["kind='giou'"] and record.state["assigned"] is None


def test_last_is_saved_after_the_other_checkpoints_of_its_epoch(arguments, monkeypatch):
    saved, save = [], checkpoints.save_checkpoint
    monkeypatch.setattr(checkpoints, "save_checkpoint", lambda *given: saved.append(given[1].name) or save(*given))
    interrupt(patch(YOLO(TINY)), **arguments, save_period=1)
    assert len(saved) == 3 and saved[-1] == "last.pt"


def test_a_model_of_another_task_cannot_resume_the_run(last):
    with pytest.raises(ValueError, match=r"detect run.*pose model"):
        patch(YOLO("yolo11n-pose.yaml")).train(resume=str(last))


def test_a_callback_s_edits_are_recorded_and_not_lost_on_a_resume(arguments, tmp_path):
    def edit(trainer):
        trainer.model.criterion.kind = "giou"
        trainer.model.criterion.bce = torch.nn.BCEWithLogitsLoss(pos_weight=torch.tensor(2.0), reduction="none")

    model = patch(YOLO(TINY), kind="ciou")
    model.add_callback("on_train_start", edit)
    last = interrupt(model, **arguments)
    edits = json.loads((tmp_path / "run" / "smoothciou.json").read_text())["edits"]
    assert edits[0] == "kind='giou'" and "bce" in edits[1] and not read_record(last).matches(LossSettings("ciou"))
    with pytest.raises((TypeError, FileNotFoundError)):
        YOLO(last).train(resume=True)
    with pytest.raises(UnsupportedError, match=r"had edited this run's criterion.*bce"):
        patch(YOLO(last)).train(resume=True)
    model.train(resume=True)
    assert read_record(last).edits == edits
