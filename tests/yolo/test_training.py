"""patch and the command, on a few generated images."""

import json
import pickle
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from ..helpers import run_python
from .helpers import TINY, KilledError, as_words, interrupt, kill_at_epoch, logged, make_data, tilted

pytest.importorskip("ultralytics")
from ultralytics import YOLO
from ultralytics.cfg import get_cfg
from ultralytics.data import build_yolo_dataset
from ultralytics.data.augment import Mosaic
from ultralytics.data.utils import check_det_dataset
from ultralytics.models.yolo.detect import DetectionTrainer
from ultralytics.utils import YAML, loss

from smoothciou_kernels.cli import main
from smoothciou_kernels.yolo import make_criterion, patch
from smoothciou_kernels.yolo.errors import UnsupportedError
from smoothciou_kernels.yolo.training.contrast import with_contrast

pytestmark = pytest.mark.slow
HAS_YOLO26 = hasattr(loss, "E2ELoss")


def lambdas(uses, training=True):
    return list(dict.fromkeys(options["lambda_dist"] for in_training, options in uses if in_training == training))


@pytest.mark.parametrize(
    ("name", "task"),
    [
        *((name, "detect") for name in ("yolov8n", "yolo11n", "yolov10n", "yolo26n")),
        *((f"{name}-seg", "segment") for name in ("yolo11n", "yolo26n")),
        *((f"{name}-pose", "pose") for name in ("yolo11n", "yolo26n")),
        ("yolo26n-obb", "obb"),
    ],
)
def test_each_family_trains_and_validates_with_our_loss(name, task, arguments, tmp_path, uses, log):
    if "26" in name and not HAS_YOLO26:
        pytest.skip("YOLO26 came with 8.4")
    data = make_data(tmp_path / task, task, images=4)
    patch(YOLO(f"{name}.yaml"), kind="giou").train(**arguments | {"data": data, "epochs": 1})
    assert {(training, options["kind"]) for training, options in uses} == {(True, "giou"), (False, "giou")}
    assert "giou; whole criterion on backend native" in log.text
    assert logged(tmp_path / "run", "train/box_loss")[0] > 0


def test_ciou_trains_as_stock_does_and_other_models_are_left_alone(arguments, tmp_path, uses):
    ours, stock = patch(YOLO(TINY), kind="ciou"), YOLO(TINY)
    stock.train(**arguments | {"name": "stock"})
    assert not uses and not (tmp_path / "stock" / "smoothciou.json").exists()
    ours.train(**arguments, amp=True)
    assert uses
    for column in ("train/box_loss", "train/cls_loss", "train/dfl_loss", "val/box_loss"):
        assert logged(tmp_path / "run", column) == pytest.approx(logged(tmp_path / "stock", column), rel=1e-4)


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: YOLO("yolo11n-cls.yaml"), "classification"),
    ],
)
def test_other_models_are_refused_by_name(make, name):
    with pytest.raises(UnsupportedError, match=f"{name} models are not supported.*RT-DETR"):
        patch(make())


def test_yolo_world_trains_as_stock_does(arguments, tmp_path, uses, monkeypatch):
    def embeddings(_network, texts, *_, **__):  # in place of CLIP, which would be downloaded
        return torch.stack([torch.full((512,), float(len(text))).cumsum(0).sin() for text in texts])[None]

    monkeypatch.setattr("ultralytics.nn.tasks.WorldModel.get_text_pe", embeddings)
    config = YAML.load(TINY) | {"nc": 80}
    config["head"][0][2:] = "WorldDetect", ["nc", 512, True]
    YAML.save("tiny-world.yaml", config)
    YOLO("tiny-world.yaml").train(**arguments | {"name": "stock", "epochs": 1})
    model = patch(YOLO("tiny-world.yaml"), kind="ciou")
    model.train(**arguments | {"epochs": 1})
    assert type(model.model).__name__ == "WorldModel" and model.trainer.fused_criterion.fused
    assert {training for training, _ in uses} == {True, False}
    for column in ("train/box_loss", "train/cls_loss", "train/dfl_loss"):
        assert logged(tmp_path / "run", column) == pytest.approx(logged(tmp_path / "stock", column), rel=1e-5)


def test_a_schedule_survives_a_kill_and_checkpoints_need_only_ultralytics(arguments, tmp_path, uses):
    model, run = patch(YOLO(TINY), lambda_dist=(np.int64(5), 2), eps_shape=0.3), tmp_path / "run"
    model.add_callback("on_train_batch_end", kill_at_epoch(2))
    with pytest.raises(KilledError):
        model.train(**arguments | {"epochs": 4})
    assert lambdas(uses) == pytest.approx([5, 4, 3]) and lambdas(uses, training=False) == pytest.approx([5, 4])

    last = run / "weights" / "last.pt"
    with zipfile.ZipFile(last) as archive:
        assert not any(b"smoothciou_kernels." in archive.read(name) for name in archive.namelist())
    code = f"""if True:
        import shutil, sys
        sys.modules["smoothciou_kernels"] = None
        from ultralytics import YOLO
        model = YOLO(shutil.copy({str(last)!r}, "copy.pt"))
        print("shape", model.predict("data/images")[0].orig_shape, model.export(format="torchscript"))
    """
    assert "shape (64, 64) copy.torchscript" in run_python("-c", code, cwd=tmp_path)

    with pytest.raises(ValueError, match=r"lambda_dist=3.0 \(the run has \(5.0, 2.0\)\)"):
        patch(YOLO(last), lambda_dist=3).train(resume=True)
    uses.clear()
    main(["train", f"model={last}", "resume", "eps_shape=0.3"])
    assert lambdas(uses) == pytest.approx([3, 2]) and {options["eps_shape"] for _, options in uses} == {0.3}
    assert len(logged(run, "epoch")) == 4
    with pytest.raises(ValueError, match="from a finished run"):
        patch(YOLO(last)).train(resume=True)


@pytest.mark.skipif(not HAS_YOLO26, reason="YOLO26 came with 8.4")
def test_a_resumed_yolo26_keeps_its_own_schedule(arguments, tmp_path):
    model, shares = patch(YOLO("yolo26n.yaml")), []
    model.add_callback("on_train_epoch_start", kill_at_epoch(1))
    with pytest.raises(KilledError):
        model.train(**arguments | {"epochs": 3, "val": False})
    model = patch(YOLO(tmp_path / "run" / "weights" / "last.pt"))
    model.add_callback("on_train_epoch_start", lambda trainer: shares.append(trainer.model.criterion.stock.o2m))
    model.train(resume=True)
    assert shares == pytest.approx([0.45, 0.1])


@pytest.mark.skipif(not HAS_YOLO26, reason="YOLO26 came with 8.4")
def test_yolo26_pose_logs_stock_s_losses(arguments, tmp_path):
    """Our validation shares the training criterion, and so the flow of the trained model and not of its average."""
    config = YAML.load(TINY) | {"end2end": True, "reg_max": 1, "kpt_shape": [1, 2]}
    config["head"][0][2:] = "Pose26", ["nc", "kpt_shape"]
    YAML.save("tiny-pose.yaml", config)

    def set_the_flows_apart(trainer):
        for weight in trainer.model.model[-1].flow_model.parameters():
            weight.data += 0.1

    data = make_data(tmp_path / "pose", "pose", images=4)
    for name, model in (("stock", YOLO("tiny-pose.yaml")), ("ours", patch(YOLO("tiny-pose.yaml"), kind="ciou"))):
        model.add_callback("on_train_epoch_end", set_the_flows_apart)
        model.train(**arguments | {"data": data, "name": name, "epochs": 1})
    for column in (
        f"{split}/{term}_loss" for split in ("train", "val") for term in ("box", "pose", "cls", "l1", "rle")
    ):
        assert logged(tmp_path / "ours", column) == pytest.approx(logged(tmp_path / "stock", column), rel=1e-4)


@pytest.mark.parametrize(("limit", "same_as"), [(0.02, "giou"), (0.005, "ciou")])
def test_the_contrast_rule_judges_the_images_and_not_their_padding(limit, same_as, arguments, tmp_path):
    """Each image is black but for its objects, with a contrast near 0.01. Grey padding makes that 0.1 or more."""
    for file in (tmp_path / "data" / "images").iterdir():
        Image.open(file).point(lambda level: 6 * (level > 150)).save(file)
    for name, options in (("rule", {"kind": "giou", "contrast_below": limit}), ("plain", {"kind": same_as})):
        patch(YOLO(TINY), **options).train(**arguments | {"name": name, "close_mosaic": 1})
    for column in ("train/box_loss", "val/box_loss"):
        assert logged(tmp_path / "rule", column) == pytest.approx(logged(tmp_path / "plain", column), rel=1e-4)


def test_a_mosaic_has_the_mean_contrast_of_its_images_in_a_worker_too(arguments, monkeypatch):
    data = check_det_dataset(arguments["data"])
    dataset = build_yolo_dataset(get_cfg(overrides={"imgsz": 64}), data["train"], 4, data)
    monkeypatch.setattr(Mosaic, "get_indexes", lambda _: [1, 2, 3])
    copy = pickle.loads(pickle.dumps(with_contrast(dataset)))
    (batch,) = torch.utils.data.DataLoader(copy, batch_sampler=[[0, 5]], collate_fn=copy.collate_fn)
    own = np.array([np.std(Image.open(file)) / 255 for file in dataset.im_files])
    assert batch["contrast"] == pytest.approx([own[[0, 1, 2, 3]].mean(), own[[5, 1, 2, 3]].mean()])


def test_a_callback_cannot_start_the_contrast_rule(arguments):
    model = patch(YOLO(TINY))
    model.add_callback("on_train_start", lambda trainer: setattr(trainer.model.criterion, "contrast_below", 0.15))
    with pytest.raises(UnsupportedError, match=r"contrast_below.*patch"):
        model.train(**arguments)


def test_a_batch_without_objects_and_compile(arguments, tmp_path, uses, monkeypatch):
    compile_for_real, compiled = torch.compile, []

    def compile_quickly(model, **_):
        compiled.append(model)
        return compile_for_real(model, backend="eager")

    monkeypatch.setattr(torch, "compile", compile_quickly)
    data = make_data(tmp_path / "sparse", labelled=1)
    patch(YOLO(TINY)).train(**arguments | {"data": data, "mosaic": 0.0, "compile": True, "epochs": 1})
    assert compiled and sum(training for training, _ in uses) == 2
    assert logged(tmp_path / "run", "train/box_loss")[0] > 0


def test_a_class_out_of_range_stops_the_run_by_name(arguments):
    def spoil(trainer):
        trainer.train_loader.dataset.labels[3]["cls"][:] = 7

    model = patch(YOLO(TINY))
    model.add_callback("on_train_start", spoil)
    with pytest.raises(ValueError, match=r"class index 7 is outside 0 to 1, in the sample made from .*3_\*.png"):
        model.train(**arguments, mosaic=0.0)


def with_a_new_criterion(network):
    network.criterion = network.init_criterion()
    network.criterion.assigner.beta = 2.0


def with_other_gains(network):
    network.args, network.criterion = get_cfg(network.args, {"cls": 3.0}), None


@pytest.mark.parametrize(("edit", "recorded"), [(with_a_new_criterion, "assigner.beta"), (with_other_gains, "hyp")])
def test_a_callback_may_make_the_criterion_anew(edit, recorded, arguments, tmp_path, uses):
    for name, model in (("stock", YOLO(TINY)), ("ours", patch(YOLO(TINY), kind="ciou"))):
        model.add_callback("on_train_start", lambda trainer: edit(trainer.model))
        model.train(**arguments | {"name": name, "epochs": 1})
    assert sum(training for training, _ in uses) == 2
    assert model.ckpt["smoothciou"]["edits"] == [f"{recorded} is the user's"]
    for column in ("train/box_loss", "train/cls_loss"):
        assert logged(tmp_path / "ours", column) == pytest.approx(logged(tmp_path / "stock", column), rel=1e-4)


def running_mean(trainer):
    return trainer.fused_criterion.state_dict()["running_means"][0]


def test_a_criterion_that_is_made_anew_keeps_the_running_mean(arguments):
    model, means = patch(YOLO(TINY), kind="wiou_v3"), []
    model.add_callback("on_train_epoch_end", lambda trainer: means.append(running_mean(trainer)))
    model.add_callback("on_train_epoch_end", lambda trainer: setattr(trainer.model, "criterion", None))
    model.add_callback("on_fit_epoch_end", lambda trainer: means.append(running_mean(trainer)))
    model.train(**arguments | {"epochs": 1})
    assert means[0] == means[1] < 1


def test_the_running_mean_goes_back_with_the_weights_after_a_nan(arguments):
    model, at_start, at_end = patch(YOLO(TINY), kind="wiou_v3"), [], []

    def spoil_the_second_epoch(trainer):
        at_end.append(running_mean(trainer))
        if len(at_end) == 2:
            trainer.loss = torch.tensor(torch.nan)
            trainer.validate = lambda: (delattr(trainer, "validate"), (trainer.metrics, np.nan))[1]

    model.add_callback("on_train_epoch_start", lambda trainer: at_start.append(running_mean(trainer)))
    model.add_callback("on_train_epoch_end", spoil_the_second_epoch)
    model.train(**arguments)
    assert at_start == [1, at_end[0], at_end[0]] and at_end[1] != at_end[0]


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("criterion", lambda network: network.criterion.__call__, "not using our criterion"),
        ("criterion", lambda network: make_criterion(network, kind="giou"), "not using our criterion"),
        ("class_weights", lambda network: torch.tensor([1.0, 3.0]), r"changed model\.class_weights after"),
    ],
)
def test_a_callback_s_edit_that_would_be_missed_stops_the_run(name, make, message, arguments):
    model = patch(YOLO(TINY))
    model.add_callback("on_train_start", lambda trainer: setattr(trainer.model, name, make(trainer.model)))
    with pytest.raises(UnsupportedError, match=message):
        model.train(**arguments)


def test_two_ranks_from_the_generated_script_resume_a_moved_run_of_a_user_s_function(arguments, tmp_path):
    from .cpu_ranks import TwoCpuRanks

    closure = lambda pair, gain=1: tilted(pair, gain)  # noqa: E731
    last = interrupt(patch(YOLO(TINY), kind=closure, gain=(5, 2)), **arguments | {"epochs": 3})
    (tmp_path / "run").rename(run := tmp_path / "moved")
    patch(YOLO(run / "weights" / last.name), kind=closure).train(trainer=TwoCpuRanks, resume=True)
    ranks = [torch.load(run / f"rank{rank}.pt") for rank in range(2)]
    for description, calls, gain, weights in ranks:
        assert "gain=(5.0, 2.0)" in description and "whole criterion" in description
        assert calls > 4 and gain == 2  # four training steps, and validation
        assert torch.equal(weights, ranks[0][3])
    assert json.loads((run / "smoothciou.json").read_text())["gain"] == [5, 2] and not (tmp_path / "run").exists()


def test_a_function_that_cannot_reach_the_ranks_is_refused(arguments):
    from .cpu_ranks import TwoCpuRanks

    lock = threading.Lock()
    with pytest.raises(UnsupportedError, match="cannot be sent to several GPUs"):
        patch(YOLO(TINY), kind=lambda pair: tilted(pair, lock.locked())).train(trainer=TwoCpuRanks, **arguments)


def test_the_command_finds_a_kind_in_the_current_folder_and_keeps_the_two_scales_apart(arguments, tmp_path, uses):
    Path("my_kinds.py").write_text("def my_iou(pair, scale=1.0):\n    return scale * (1 - pair.iou)\n")
    ours = ["kind=my_kinds:my_iou", "kind_scale=1,2", "contrast_below=0.15", "otherwise=NWD", "constant=9"]
    main(["train", f"model={TINY}", *ours, "class_loss=focal", "yolo_scale=0.25", *as_words(arguments)])
    assert uses[-1][1] == {"kind": "my_kinds:my_iou", "scale": 2}
    assert "scale: 0.25" in (tmp_path / "run" / "args.yaml").read_text().splitlines()
    stored = json.loads((tmp_path / "run" / "smoothciou.json").read_text())
    assert (stored["otherwise"], stored["otherwise_constant"], stored["class_gamma"]) == ("nwd", 9, 1.5)


@pytest.mark.gpu
def test_amp_training_on_a_gpu(arguments, tmp_path, monkeypatch):
    monkeypatch.setattr("ultralytics.engine.trainer.check_amp", lambda model: True)  # it downloads a model
    monkeypatch.setattr(DetectionTrainer, "read_results_csv", lambda trainer: {})  # it needs polars, which is large
    losses = {}
    for name, model in (("stock", YOLO(TINY)), ("ours", patch(YOLO(TINY), kind="ciou"))):
        steps = losses[name] = []
        model.add_callback("on_train_batch_end", lambda trainer, steps=steps: steps.append(trainer.loss.item()))
        model.train(**arguments | {"name": name, "device": 0, "amp": True, "epochs": 4})
    trainer = model.trainer
    assert trainer.amp and trainer.scaler.is_enabled() and trainer.device.type == "cuda"
    assert trainer.fused_criterion.live.calls > len(losses["ours"]) == 8 and np.isfinite(losses["ours"]).all()
    # The same weights and batch, but stock decodes its boxes in float16.
    assert losses["ours"][0] == pytest.approx(losses["stock"][0], rel=2e-2)
    assert np.isfinite(logged(tmp_path / "ours", "val/box_loss")).all()
    assert all(weight.isfinite().all() for weight in trainer.model.parameters())


def test_the_command_hands_on_what_is_not_ours(arguments, tmp_path, uses):
    Path("more.yaml").write_text("epochs: 7\nlr0: 0.02\neps_shape: 0.5\n")
    main(["train", "detect", f"model={TINY}", "cfg=more.yaml", "lambda_dist=[4,", "1]", "cos_lr", *as_words(arguments)])
    assert lambdas(uses) == [4, 1] and uses[0][1]["eps_shape"] == 0.5
    assert {"lr0: 0.02", "cos_lr: true", "epochs: 2"} <= set((tmp_path / "run" / "args.yaml").read_text().splitlines())
