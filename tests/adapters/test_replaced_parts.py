"""A kind gets the size of this step's images, also after the part that sees them was replaced."""

import copy
import math

import pytest
import torch


def test_a_new_torchvision_transform_is_followed():
    pytest.importorskip("torchvision")
    from torchvision.models.detection.image_list import ImageList
    from torchvision.models.detection.transform import GeneralizedRCNNTransform

    from smoothciou_kernels.torchvision import patch

    from .torchvision_helpers import batch, tiny

    class Stacking(torch.nn.Module):
        def forward(self, images, targets):
            return ImageList(torch.stack(images), [(64, 96)] * len(images)), targets

    def larger(model):
        model.transform = GeneralizedRCNNTransform(128, 192, [0.5] * 3, [0.2] * 3)
        return model

    expected = patch(larger(tiny("fcos")), "mpdiou", image_diagonal=math.hypot(128, 192))(*batch())
    model, sharing = patch(tiny("fcos"), "mpdiou"), patch(tiny("fcos"), "mpdiou")
    model(*batch())
    assert larger(copy.deepcopy(model))(*batch()) == larger(model)(*batch()) == expected
    sharing.transform = model.transform
    assert patch(model, "mpdiou")(*batch()) == sharing(*batch()) == expected

    model.transform = Stacking()
    with pytest.raises(RuntimeError, match="image_diagonal"):
        model(*batch())
    assert patch(model, "mpdiou", image_diagonal=100)(*batch())["bbox_regression"] > 0


def test_a_new_inner_detr_model_is_refused_until_it_is_patched():
    pytest.importorskip("transformers")
    from smoothciou_kernels.transformers import patch

    from .detr_helpers import batch, run, tiny

    model, inputs = patch(tiny("detr"), "mpdiou"), batch()
    expected = run(model, inputs).loss
    run(model, inputs | {"pixel_values": inputs["pixel_values"][..., :32]})
    twin = copy.deepcopy(model)
    model.model, twin.model = tiny("detr").model, tiny("detr").model
    with pytest.raises(ValueError, match="patch again"):
        run(model, inputs)
    assert run(patch(twin, "mpdiou"), inputs).loss == expected


def test_a_function_is_not_called_on_a_batch_without_objects():
    pytest.importorskip("torchvision")
    from smoothciou_kernels.torchvision import patch

    from .torchvision_helpers import batch, tiny

    model = patch(tiny("fcos"), lambda pair: (1 - pair.iou) / (1 - pair.iou).max())
    assert model(*batch((0, 0)))["bbox_regression"] == 0
