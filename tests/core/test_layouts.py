"""Strides, offsets, broadcasting, weights and masks. test_sanitizers.py runs this file under ASan as well."""

import math
import os
import random
from functools import partial

import pytest
import torch

from bench.measure import memory
from smoothciou_kernels import box_loss_and_grad, kinds
from smoothciou_kernels.core.options import REDUCTIONS, UPRIGHT_FORMATS

from ..helpers import (
    FORMULAS,
    VALUE_TOLERANCE,
    assert_matches,
    assert_within,
    differentiate,
    oracle,
    pairs,
    shortest_side,
)
from ..rigs.builds import FEW_FORMULAS
from ..routes import INSTRUCTION_SETS, only_routes

BUILT = list(FORMULAS.values())[: FEW_FORMULAS if "SMOOTHCIOU_TEST_BUILD" in os.environ else None]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float32, torch.float64]


def scrambled(tensor, rng):
    """The same values with random strides and offset, in a storage that ends with the last of them."""
    if rng.random() < 0.3:
        return tensor.clone()
    order = rng.sample(range(tensor.dim()), tensor.dim()) if rng.random() < 0.5 else range(tensor.dim())[::-1]
    strides, span = [0] * tensor.dim(), 1
    for dim in order:
        strides[dim] = span + rng.choice([0, 0, 0, 1, 2])
        span = strides[dim] * max(tensor.shape[dim], 1)
    offset = rng.randrange(4)
    size = offset + 1 + sum(max(length - 1, 0) * stride for length, stride in zip(tensor.shape, strides, strict=True))
    storage = tensor.new_full((size,), math.nan if tensor.is_floating_point() else 1)
    return storage.as_strided(tensor.shape, strides, offset).copy_(tensor)


@pytest.mark.parametrize("seed", range(30))
def test_random_shapes_strides_offsets_and_dtypes(route, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shape = rng.choice(
        [(), (0,), (3, 0), (1,), (rng.randrange(30),), (256,), (rng.randrange(250, 600),), (3, 5), (2, 3, 43)]
    )
    rows, box_format = math.prod(shape), rng.choice(UPRIGHT_FORMATS[1:])
    options = {"box_format": box_format, "reduction": rng.choice(REDUCTIONS), **rng.choice(BUILT)}
    pred, target = (
        scrambled(route.tensor(boxes.view(*shape, 4), rng.choice(FLOATS)), rng)
        for boxes in pairs(rows, box_format, seed)
    )
    if rng.random() < 0.6:
        dtype = rng.choice([*FLOATS, torch.int64, torch.int32, torch.uint8, torch.bool])
        weight = torch.rand(shape).round(decimals=1 if dtype.is_floating_point else 0)
        options["weight"] = scrambled(route.tensor(weight[..., None] if rng.random() < 0.5 else weight, dtype), rng)
    if rng.random() < 0.6:
        options["mask"] = scrambled(route.tensor(torch.rand(shape) < rng.choice([0.05, 0.7]), torch.bool), rng)
    if options["reduction"] == "mean" and rng.random() < 0.5:
        options["avg_factor"] = route.tensor(rows + 3, rng.choice([*FLOATS, torch.int64, torch.int16]))
    if (names := kinds.resolve(options["kind"]).numbers) and rng.random() < 0.7:
        options[names[0]] = scrambled(route.tensor(0.75, rng.choice(FLOATS)), rng)
        options |= {"image_diagonal": options[names[0]] * 1024} if names[0] == "image_diagonal" else {}
        options |= {"constant": options[names[0]] * 32} if names[0] == "constant" else {}
    upstream = torch.rand(shape if options["reduction"] == "none" else ())
    upstream = scrambled(route.tensor(upstream, torch.promote_types(pred.dtype, torch.float32)), rng)

    side, tolerance = (
        shortest_side(pred, target, box_format),
        VALUE_TOLERANCE * (max(rows, 1) if options["reduction"] == "sum" else 1),
    )
    found = differentiate(partial(route.loss, **options), pred, target, upstream)
    assert_matches(found, oracle(pred, target, upstream, **options), side, tolerance)
    found = box_loss_and_grad(pred, target, backend=route.backend, **options)
    assert_matches(found, oracle(pred, target, **options)[:2], side, tolerance)


VIEWS = {
    "permuted": lambda boxes: boxes.T.contiguous().T,
    "columns": lambda boxes: torch.nn.functional.pad(boxes, (1, 1))[:, 1:5],
    "offset": lambda boxes: torch.nn.functional.pad(boxes.flatten(), (1, 0))[1:].view(-1, 4),
    "expanded": lambda boxes: boxes[:1].expand(7, 4),
    "negated": lambda boxes: torch.complex(boxes, -boxes).conj().imag,
    "negated and contiguous": lambda boxes: torch._neg_view(-boxes),
}


@pytest.mark.parametrize("view", VIEWS)
def test_a_view_equals_its_copy(route, view):
    pred, target = (VIEWS[view](route.tensor(boxes)) for boxes in pairs(7))
    for _ in range(2):  # the plan, with an aligned variant, is cached first
        route.loss(pred.contiguous().resolve_neg().clone().requires_grad_(), target.clone()).backward()
    loss = route.loss(pred.requires_grad_(), target)
    assert_matches((loss, *torch.autograd.grad(loss, pred)), oracle(pred, target)[:2], shortest_side(pred, target))


def test_the_negation_bit_counts_on_every_input(route):
    pred, target = (route.tensor(boxes) for boxes in pairs(7))
    extras = {"weight": route.tensor(torch.rand(7)), "avg_factor": route.tensor(3), "lambda_dist": route.tensor(2)}
    negated = {name: torch._neg_view(-value) for name, value in extras.items()}
    results = [
        torch.autograd.grad(route.loss(pred.requires_grad_(), target, **options), pred, upstream)
        for options, upstream in [(extras, route.tensor(2))] * 2 + [(negated, torch._neg_view(route.tensor(-2)))]
    ]
    torch.testing.assert_close(results[2], results[0])


@pytest.mark.parametrize(
    ("pred_shape", "target_shape"),
    [((30, 1), (1, 40)), ((3, 10, 1), (3, 1, 13)), ((2, 1, 5, 1), (1, 3, 1, 13)), ((1, 30), (40, 1))],
)
def test_every_pair_of_two_sets(route, pred_shape, target_shape):
    pred, target = pairs(40)
    pred, target = (
        route.tensor(boxes[: math.prod(shape)].view(*shape, 4))
        for boxes, shape in ((pred, pred_shape), (target, target_shape))
    )
    loss = partial(route.loss, kind="giou", reduction="none")
    expected = oracle(pred, target, kind="giou", reduction="none")
    assert_matches(
        differentiate(loss, pred, target), expected, shortest_side(*torch.broadcast_tensors(pred, target)).min()
    )
    if route.backend != "reference" and len(pred_shape) < 4:  # it reads them in place
        assert memory(partial(loss, pred, target), pred.device).allocated <= 4 * expected[0].numel() + 512


def test_broadcast_gradients_are_summed_before_they_are_rounded(route):
    pred, target = pairs(60, "cxcywh")
    pred, target = route.tensor(pred[:3, None], torch.float16), route.tensor(target)
    options = {"box_format": "cxcywh", "kind": "giou"}
    expected, side = oracle(pred, target, **options), shortest_side(pred, target, "cxcywh").min()
    assert_matches(differentiate(partial(route.loss, **options), pred, target), expected, side)
    found = box_loss_and_grad(pred, target, backend=route.backend, **options)
    assert found[1].dtype == torch.float16
    assert_matches(found, expected[:2], side)


@only_routes(*INSTRUCTION_SETS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("shape", [(0,), (1,), (5, 13), (66_001,)])
def test_a_kept_gradient_is_scaled_and_then_rounded(route, dtype, shape, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    pred, target = (boxes[1:].view(*shape, 4) for boxes in pairs(math.prod(shape) + 1, "cxcywh"))
    half = pred.to(dtype).requires_grad_()
    wide = box_loss_and_grad(half.float(), target, box_format="cxcywh", backend=route.backend)[1]
    for scale in (-7.5, 2.0**16, 2.0**40, math.nan):  # the largest overflows float16, which a GradScaler must see
        (grad,) = torch.autograd.grad(route.loss(half, target, "cxcywh"), half, torch.tensor(scale))
        torch.testing.assert_close(grad, (wide * scale).to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("rows", [100, 8200])
def test_a_mask_is_indexing_and_a_weight_a_factor(route, rows):
    pred, target = pairs(rows)
    mask, weight = torch.rand(rows) < 0.3, torch.rand(rows).round(decimals=1)
    options = {"mask": mask.to(route.device), "weight": weight.to(route.device)}
    value, *grads = oracle(pred[mask], target[mask], weight[mask] / mask.sum(), reduction="none")
    expected = [(value * weight[mask]).mean(), *(torch.zeros(rows, 4).double().index_put((mask,), g) for g in grads)]
    found = differentiate(partial(route.loss, **options), route.tensor(pred), route.tensor(target))
    assert_matches(found, expected, shortest_side(pred, target) * mask.sum())


@pytest.mark.parametrize("wrap", [float, int, torch.tensor, "on device"])
def test_avg_factor_replaces_the_count(route, wrap):
    wrap = route.tensor if wrap == "on device" else wrap
    pred, target = (route.tensor(boxes) for boxes in pairs(20))
    mask = route.tensor([1, 0] * 10, torch.bool)
    found = differentiate(partial(route.loss, mask=mask, avg_factor=wrap(8)), pred, target)
    for part, total in zip(found, oracle(pred, target, mask=mask, reduction="sum"), strict=True):
        assert_within(part, total / 8, VALUE_TOLERANCE)
    assert not any(part.any() for part in differentiate(partial(route.loss, avg_factor=wrap(0)), pred, target))
