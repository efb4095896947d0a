"""use_soft_nms, on head outputs that are made up, beside Ultralytics' own NMS."""

import math
import shutil

import numpy as np
import pytest
import torch

from .helpers import TINY, interrupt

pytest.importorskip("ultralytics")
from ultralytics import YOLO
from ultralytics.cfg import get_cfg
from ultralytics.models.yolo.detect import DetectionPredictor

from smoothciou_kernels.nms import Decay
from smoothciou_kernels.yolo import patch, soft_nms, use_soft_nms
from smoothciou_kernels.yolo.errors import UnsupportedError

IMAGE = np.zeros((640, 640, 3), np.uint8)
# Centre, size and the two classes' scores. Their IoU is 0.5.
NESTED = torch.tensor([[100, 100, 40, 40, 0.9, 0], [100, 100, 40, 20, 0.8, 0]]).T


@pytest.fixture
def detect(monkeypatch):
    def run(model, output, **arguments):
        monkeypatch.setattr(DetectionPredictor, "inference", lambda *_: output[None].clone())
        return model.predict(IMAGE, verbose=False, **arguments)[0].boxes.data

    return run


def test_it_finds_every_object_that_nms_finds(detect):
    centres = torch.cartesian_prod(torch.arange(24.0), torch.arange(25.0)) * 25 + 15
    scores = torch.linspace(0.9, 0.4, 600)[:, None]
    output = torch.cat((centres, torch.full((600, 2), 20), scores, 0 * scores), 1).repeat_interleave(10, 0).T
    found = detect(use_soft_nms(YOLO(TINY)), output, max_det=2000)
    assert len(found) == 600
    torch.testing.assert_close(found, detect(YOLO(TINY), output, max_det=2000))


def test_a_better_box_of_another_class_takes_no_place(detect):
    without_nms = torch.tensor([[0, 0, 9, 9, 0.9, 1], [20, 20, 30, 30, 0.8, 0]])
    raw = torch.tensor([[5, 5, 9, 9, 0.5, 0.9], [25, 25, 10, 10, 0.8, 0]]).T
    for output in (without_nms, raw):
        torch.testing.assert_close(detect(use_soft_nms(YOLO(TINY)), output, classes=[0], max_det=1), without_nms[1:])


@pytest.mark.parametrize(("agnostic", "score"), [(False, 0.8), (True, 0.4)])
def test_a_box_lowers_another_class_only_with_agnostic_nms(agnostic, score, detect):
    output = NESTED.clone()
    output[4:, 1] = output[4:, 1].flip(0)
    found = detect(use_soft_nms(YOLO(TINY), method="linear"), output, agnostic_nms=agnostic)
    assert found[1, 4:].tolist() == pytest.approx([score, 1])


@pytest.mark.parametrize("row", [0, 3, 4])
def test_a_nan_takes_no_place(row, detect):
    output = NESTED.clone()
    output[row, 0] = math.nan
    assert detect(use_soft_nms(YOLO(TINY)), output, max_det=1).tolist() == [pytest.approx([80, 90, 120, 110, 0.8, 0])]


@pytest.mark.parametrize(("method", "lowered"), [("linear", 0.4), ("gaussian", 0.8 * math.exp(-0.5))])
def test_iou_is_the_threshold_for_that_call(method, lowered, detect):
    class Own(DetectionPredictor):
        pass

    model = use_soft_nms(YOLO(TINY), method=method)
    calls = [{}, {"iou": 0.7}, {}, {"iou": 0.4}, {"predictor": Own}]
    assert [float(detect(model, NESTED, **call)[1, 4]) for call in calls] == pytest.approx(
        [lowered, 0.8, *[lowered] * 3]
    )
    model.overrides["iou"] = 0.7
    assert float(detect(model, NESTED)[1, 4]) == pytest.approx(0.8)


@pytest.mark.parametrize("options", [{"method": "linear", "sigma": 0.4}, {"iou_threshold": 0.9}])
def test_the_other_method_s_setting_is_refused(options):
    with pytest.raises(ValueError, match="belongs to method="):
        use_soft_nms(YOLO(TINY), **options)


def test_a_tracker_gets_each_box_s_own_features(detect):
    model = use_soft_nms(YOLO(TINY))
    detect(model, NESTED)
    model.predictor._feats = [torch.tensor([[[[10.0, 20.0]]]])]
    [result] = model.predictor.postprocess(NESTED.flip(1)[None], torch.zeros(1, 3, 640, 640), [IMAGE])
    assert result.feats.flatten().tolist() == [20, 10]


@pytest.mark.parametrize("prepare", [use_soft_nms, lambda model: patch(use_soft_nms(model))], ids=["stock", "patched"])
@pytest.mark.slow
def test_validation_uses_it_in_training_after_a_resume_and_alone(prepare, arguments, monkeypatch):
    decays, suppress = [], soft_nms.suppress
    monkeypatch.setattr(soft_nms, "suppress", lambda *given: decays.append(given[3]) or suppress(*given))
    last = interrupt(prepare(YOLO(TINY)), **arguments, iou=0.2)
    assert decays == [Decay("gaussian", 0.5, 0.2)]
    with pytest.raises(ValueError, match="another Soft-NMS"):
        use_soft_nms(patch(YOLO(last)), sigma=0.1).train(resume=True)
    model = patch(YOLO(last), **{} if prepare is not use_soft_nms else {"kind": "ciou"})
    model.train(resume=True)
    use_soft_nms(model, method="linear").val(data=arguments["data"], plots=False, project=arguments["project"], iou=0.6)
    assert decays == [Decay("gaussian", 0.5, 0.2)] * 3 + [Decay("linear", 0.5, 0.6)]


@pytest.mark.slow
def test_an_export_takes_it_again_and_does_not_embed_plain_nms():
    model = use_soft_nms(YOLO(shutil.copy(TINY, ".")))
    with pytest.raises(UnsupportedError, match="would export plain NMS"):
        model.export(format="torchscript", nms=True)
    exported = use_soft_nms(YOLO(model.export(format="torchscript", imgsz=64)))
    found, expected = (each.predict(IMAGE, imgsz=64, conf=1e-4)[0].boxes.conf for each in (exported, model))
    assert len(expected) > 1
    torch.testing.assert_close(found, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("validating", [False, True])
def test_on_a_gpu_a_batch_is_at_most_twenty_launches(validating):
    from ..test_nms_kernel import Launches

    output = torch.cat((10 + 40 * torch.rand(3, 4, 50), torch.rand(3, 2, 50)), 1).half()
    settings = get_cfg(overrides={"conf": 0.3, "max_det": 20}), Decay("gaussian", 0.5, 0.0), validating
    on_gpu = output.cuda()
    soft_nms._detections(on_gpu, *settings)
    with Launches() as launches:
        rows, _ = soft_nms._detections(on_gpu, *settings)
    assert len(launches.ops) + 1 <= 20
    expected, _ = soft_nms._detections(output, *settings)
    torch.testing.assert_close(rows.cpu()[..., 4], expected[..., 4])
    torch.testing.assert_close(rows.cpu()[expected[..., 4] > 0], expected[expected[..., 4] > 0])
