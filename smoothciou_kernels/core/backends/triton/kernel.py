"""The Triton kernel: the loss, its reduction and its gradients in one pass. A pointer is None where unused."""

import triton
import triton.language as tl
from torch import Tensor

from ....kinds.pair import MAX_SETTING, Scalar
from .geometry import pair_loss
from .launcher import kernel, scalar, scalars

MAX_DIVISOR = tl.constexpr(MAX_SETTING)


@triton.jit
def load_boxes(
    boxes: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    strides: tl.tuple,
    inner: tl.tensor,
    middle: tl.tensor,
    NUMBERS: tl.constexpr,
    PACKED: tl.constexpr,
    NESTED: tl.constexpr,
    REAL: tl.constexpr,
) -> tl.tuple:
    if PACKED & (NUMBERS == 4):  # as a tile, such a box is one wide load
        tile = tl.load(boxes + row[:, None] * 4 + tl.arange(0, 4)[None, :], mask=live[:, None], other=0.0)
        xs, ys = tl.split(tl.reshape(tile.to(REAL), (row.shape[0], 2, 2)))
        x0, x1 = tl.split(xs)
        y0, y1 = tl.split(ys)
        box = x0, y0, x1, y1
    else:
        row_stride, column_stride, middle_stride, outer_stride = strides
        if PACKED:
            first, column_stride = boxes + row * NUMBERS, 1
        elif NESTED:
            run = row // inner
            first = boxes + row % inner * row_stride + run % middle * middle_stride + run // middle * outer_stride
        else:
            first = boxes + row * row_stride
        box = ()  # type: ignore[assignment]
        for column in tl.static_range(NUMBERS):
            number = tl.load(first + column * column_stride, mask=live, other=0.0).to(REAL)
            box = box + (number,)  # type: ignore[assignment]  # noqa: RUF005
    return box


@triton.jit
def store_gradient(at: tl.tensor, values: tl.tensor, inside: tl.tensor, live: tl.tensor, DROPS: tl.constexpr) -> None:
    if DROPS:
        values = tl.where(live, values, 0.0)
    if at.dtype.element_ty != tl.float64:  # like torch, from float64 to 16 bits by way of float32
        values = values.to(tl.float32)
    tl.store(at, values, mask=inside)


@triton.jit
def store_boxes(
    boxes: tl.tensor, row: tl.tensor, inside: tl.tensor, live: tl.tensor, box: tl.tuple, DROPS: tl.constexpr
) -> None:
    if len(box) == 4:
        tile = tl.reshape(tl.join(tl.join(box[0], box[2]), tl.join(box[1], box[3])), (row.shape[0], 4))
        store_gradient(boxes + row[:, None] * 4 + tl.arange(0, 4)[None, :], tile, inside[:, None], live[:, None], DROPS)
    else:
        for column in tl.static_range(len(box)):
            store_gradient(boxes + row * len(box) + column, box[column], inside, live, DROPS)


@triton.jit
def share_of(divisor: tl.tensor) -> tl.tensor:
    """The mean of no rows is 0. A divisor that Python could not check gives NaN if it is out of range."""
    return tl.where(divisor == 0, 0.0, tl.where((divisor > 0) & (divisor <= MAX_DIVISOR), 1 / divisor, float("nan")))


@triton.jit
def write_reduced(loss: tl.tensor, count: tl.tensor, total: tl.tensor, counted: tl.tensor, divisor: tl.tensor) -> None:
    if count is not None:
        tl.store(count, counted)
        divisor = counted
    tl.store(loss, total * share_of(divisor))


@kernel(aligned=("pred", "target", "grad_pred", "grad_target"))
def box_loss_kernel(
    pred: tl.tensor,
    target: tl.tensor,
    weight: tl.tensor,
    mask: tl.tensor,
    upstream: tl.tensor,
    loss: tl.tensor,
    count: tl.tensor,
    grad_pred: tl.tensor,
    grad_target: tl.tensor,
    divisors: tl.tuple,
    settings: tl.tuple,
    rows: tl.int64,
    weight_stride: tl.int64,
    mask_stride: tl.int64,
    upstream_stride: tl.int64,
    inner: tl.int64,
    middle: tl.int64,
    pred_row_stride: tl.int64,
    pred_column_stride: tl.int64,
    pred_middle_stride: tl.int64,
    pred_outer_stride: tl.int64,
    target_row_stride: tl.int64,
    target_column_stride: tl.int64,
    target_middle_stride: tl.int64,
    target_outer_stride: tl.int64,
    FORMULA: tl.constexpr,
    BOX_FORMAT: tl.constexpr,
    NUMBERS: tl.constexpr,
    REDUCE: tl.constexpr,
    SCORES: tl.constexpr,
    PRED_PACKED: tl.constexpr,
    TARGET_PACKED: tl.constexpr,
    NESTED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """If several programs reduce, `loss` and `count` take one partial sum from each, for `finish_kernel`."""
    # Triton 3.3 has no `or` for constants.
    WIDE: tl.constexpr = (pred.dtype.element_ty == tl.float64) | (target.dtype.element_ty == tl.float64)
    REAL: tl.constexpr = tl.float64 if WIDE else tl.float32
    DROPS: tl.constexpr = (mask is not None) | (weight is not None)
    numbers, divisor = scalars(settings, REAL), scalar(divisors[0], REAL)
    pred_strides = pred_row_stride, pred_column_stride, pred_middle_stride, pred_outer_stride
    target_strides = target_row_stride, target_column_stride, target_middle_stride, target_outer_stride
    share = share_of(divisor)
    if REDUCE and upstream is not None:
        share *= tl.load(upstream).to(REAL)

    total, counted = tl.zeros((BLOCK,), REAL), tl.zeros((BLOCK,), REAL)
    first = tl.program_id(0).to(tl.int64) * BLOCK
    while first < rows:
        row = first + tl.arange(0, BLOCK)
        inside = row < rows
        live = inside
        if mask is not None:
            live = tl.load(mask + row * mask_stride, mask=inside, other=0) != 0
        counted += live.to(REAL)
        factor = tl.full((BLOCK,), 1, REAL)
        if weight is not None:
            factor = tl.load(weight + row * weight_stride, mask=live, other=0).to(REAL)
            live = factor != 0
        gain = factor * share
        if not REDUCE and upstream is not None:
            gain *= tl.load(upstream + row * upstream_stride, mask=live, other=0.0).to(REAL)

        pred_box = load_boxes(pred, row, live, pred_strides, inner, middle, NUMBERS, PRED_PACKED, NESTED, REAL)
        target_box = load_boxes(target, row, live, target_strides, inner, middle, NUMBERS, TARGET_PACKED, NESTED, REAL)
        value, d_pred, d_target = pair_loss(pred_box, target_box, numbers, gain, FORMULA, BOX_FORMAT, SCORES)
        value = tl.where(live, value * factor, 0.0)
        total += value
        if not REDUCE and loss is not None:
            tl.store(loss + row, value, mask=inside)
        if grad_pred is not None:
            store_boxes(grad_pred, row, inside, live, d_pred, DROPS)
        if grad_target is not None:
            store_boxes(grad_target, row, inside, live, d_target, DROPS)
        first += tl.num_programs(0) * BLOCK

    if REDUCE and loss is not None:
        block_total = tl.sum(total)
        block_count = divisor if count is None else tl.sum(counted)
        if tl.num_programs(0) == 1:
            write_reduced(loss, count, block_total, block_count, divisor)
        else:
            tl.store(loss + tl.program_id(0), block_total)
            if count is not None:
                tl.store(count + tl.program_id(0), block_count)


@kernel()
def finish_kernel(
    totals: tl.tensor,
    counts: tl.tensor,
    loss: tl.tensor,
    count: tl.tensor,
    divisors: tl.tuple,
    blocks: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    block = tl.arange(0, BLOCK)
    divisor = scalar(divisors[0], loss.dtype.element_ty)
    total = tl.sum(tl.load(totals + block, mask=block < blocks, other=0.0))
    counted = divisor if count is None else tl.sum(tl.load(counts + block, mask=block < blocks, other=0.0))
    write_reduced(loss, count, total, counted, divisor)


def finish(index: int, blocks: int, max_blocks: int, sums: tuple[Tensor | None, ...], divisor: Scalar) -> None:
    """The second launch of a forward with several blocks. `sums` are the four tensors of `finish_kernel`."""
    finish_kernel.launch(index, 1, 16, sums, ((divisor,),), (blocks,), (max_blocks,))
