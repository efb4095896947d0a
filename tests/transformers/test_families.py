# ruff: noqa: E402
"""Each family's loss alone, on the outputs of a real model."""

from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

transformers = pytest.importorskip("transformers")

from bench.counting import count
from smoothciou_kernels.transformers import patch

from ..adapters.helpers import assert_near
from .helpers import NAMES, batch, run, tiny

pytestmark = pytest.mark.filterwarnings("error:The loss of this")


def loss_arguments(model, inputs):
    """Those of one real call, cut from the model's graph."""
    calls, loss = [], model.loss_function
    model.loss_function = lambda *arguments, **options: calls.append((arguments, options)) or (None, None, None)
    run(model, inputs)
    model.loss_function = loss
    return tree_map_only(torch.Tensor, lambda x: x.detach().clone().requires_grad_(x.requires_grad), calls[0])


def step(loss, call):
    total, terms, _ = loss(*call[0], **call[1])
    predictions = [x for x in tree_leaves(call) if isinstance(x, torch.Tensor) and x.requires_grad]
    return terms | {"total": total}, torch.autograd.grad(total, predictions, materialize_grads=True)


def assert_same_step(model, call):
    (found, grads), (expected, true_grads) = step(model.loss_function, call), step(model.loss_function.stock, call)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6, check_dtype=False, check_device=False)
    for grad, true_grad in zip(grads, true_grads, strict=True):
        assert_near(grad, true_grad, 1e-5)


@pytest.mark.parametrize("name", NAMES)
def test_the_gradient_of_each_output_is_stocks(name):
    model = patch(tiny(name))
    for counts in ((3, 0, 14, 1), (0, 0), (40,)):
        assert_same_step(model, loss_arguments(model, batch(counts)))


@pytest.mark.parametrize("name", ["d_fine", "deimv2"])
def test_d_fine_without_denoising_and_with_equal_layers(name):
    model = patch(tiny(name, num_denoising=0))
    call = loss_arguments(model, batch())
    assert_same_step(model, call)
    call[1]["predicted_corners"].data.zero_()  # as in a new model
    assert_same_step(model, call)


def test_d_fines_terms_do_not_round_half_precision_further():
    model = patch(tiny("d_fine"))
    arguments, options = loss_arguments(model, batch())
    sides = options.pop("predicted_corners").bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        found = model.loss_function(*arguments, predicted_corners=sides, **options)[1]
    expected = model.loss_function.stock(*arguments, predicted_corners=sides.float(), **options)[1]
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6)


def on_the_gpu(call):
    call = tree_map_only(torch.Tensor, lambda x: x.detach().cuda().requires_grad_(x.requires_grad), call)
    return (*call[0][:2], call[0][0].device, *call[0][3:]), call[1]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["detr", "deformable_detr", "rt_detr", "lw_detr", "d_fine", "deimv2"])
def test_on_a_gpu_it_is_stocks(name, monkeypatch):
    """One model for each row of the table. Of objects that tie in DEIMv2's vote, ours takes the first on a GPU."""
    model = patch(tiny(name), backend="triton")
    monkeypatch.setattr(torch, "argsort", partial(torch.argsort, stable=True))
    for counts in ((3, 0, 14), (0, 0)):
        assert_same_step(model, on_the_gpu(loss_arguments(model, batch(counts))))
    if name == "lw_detr":  # in evaluation it has one group's queries, and cutting them into groups leaves one over
        assert_same_step(model, on_the_gpu(loss_arguments(model.eval(), batch((2, 5)))))


@pytest.mark.parametrize("name", ["dab-detr", "lw_detr", "d_fine", "deimv2"])
def test_on_a_gpu_it_takes_a_tenth_of_the_launches_and_one_sync(emulator, name):
    model = patch(tiny(name, decoder_layers=3 if name == "lw_detr" else 6))
    call = on_the_gpu(loss_arguments(model, batch((3, 0, 4, 1) * 4)))
    ours, stock = (count(partial(step, loss, call)) for loss in (model.loss_function, model.loss_function.stock))
    assert 10 * ours.launches <= stock.launches and ours.syncs == 1


def test_a_new_model_with_a_known_loss_needs_no_row(monkeypatch):
    known = tiny("deformable_detr")
    mapping = transformers.loss.loss_utils.LOSS_MAPPING
    monkeypatch.setitem(mapping, "Novel", mapping[type(known).__name__])

    class Novel(transformers.PreTrainedModel):
        def forward(self, logits, boxes, labels):
            return self.loss_function(logits, labels, logits.device, boxes, self.config)[0]

    known.config.auxiliary_loss, known.config._attn_implementation = False, "eager"
    inputs = torch.randn(4, 10, 3), 0.1 + torch.rand(4, 10, 4), batch()["labels"]
    stock = Novel(known.config)(*inputs)
    torch.testing.assert_close(patch(Novel(known.config))(*inputs), stock)
    assert patch(Novel(known.config), "siou")(*inputs) != stock


@pytest.mark.parametrize("name", ["OwlViT", "GroundingDino", "PPDocLayoutV2"])
def test_another_detector_is_refused_with_the_list(name):
    model_class = getattr(transformers, f"{name}ForObjectDetection")
    model = model_class.__new__(model_class)
    transformers.PreTrainedModel.__init__(model, transformers.PreTrainedConfig())
    with pytest.raises(TypeError, match=f"{name}.*\n.*YOLOS.*RF-DETR.*D-FINE"):
        patch(model)
