"""Masks, computed only inside boxes. An object's anchors share one crop, so their masks are one small product."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate, softplus

from ..arguments import refuse_second_derivative
from ..geometry import grid_of, label_corners
from ..types import Head, Labels
from . import Masks, resized


def _pixel_bounds(corners: Tensor, size: tuple[int, ...]) -> Tensor:
    """A crop has the columns with x1 <= column < x2, and likewise the rows. So both ends round up."""
    x, y = corners[:, 0::2].ceil().clamp(0, size[1]), corners[:, 1::2].ceil().clamp(0, size[0])
    return torch.stack((x, y), 2).flatten(1).long()


def _planes_and_marks(labels: Labels, overlap: bool) -> list[tuple[int, int]]:
    """For each label, its plane of the true masks, and the value that marks it there if it shares the plane."""
    if not overlap:
        return [(row, 0) for row in range(len(labels.image))]
    counts: dict[int, int] = {}
    found = []
    for image in labels.image.long().tolist():
        counts[image] = counts.get(image, 0) + 1
        found.append((image, counts[image]))
    return found


def _has_mark(truth: Tensor, mark: int) -> Tensor:
    """A small dtype would wrap a larger mark round."""
    return (truth if mark < 128 else truth.float()) == mark


@functools.lru_cache(16)
def _bilinear(source: int, target: int) -> Tensor:
    """The (target, source) matrix that resizes one axis."""
    return interpolate(torch.eye(source, dtype=torch.float32, device="cpu")[None], target, mode="linear")[0].T


def _resizing(source: int, target: int, start: int, end: int, device: torch.device) -> tuple[slice, Tensor | None]:
    """The cells of the prototypes that the pixels start:end are interpolated from, and the matrix that does it."""
    if source == target:
        return slice(start, end), None
    matrix = _bilinear(source, target)[start:end]
    used = matrix.any(0).nonzero()
    cells = slice(int(used[0]), int(used[-1]) + 1)
    return cells, matrix[:, cells].to(device)


def _resize(maps: Tensor, down: Tensor | None, across: Tensor | None, backwards: bool = False) -> Tensor:
    maps = maps if across is None else maps @ (across if backwards else across.T)
    return maps if down is None else (down.T if backwards else down) @ maps


class _MaskLoss(torch.autograd.Function):
    """Forward also computes both gradients, so no mask is kept. They stay in float32 until the loss scale is known."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        coefficients, prototypes, truth, images, anchors, objects = arguments
        mixes, device = coefficients[images, :, anchors].float(), prototypes.device
        grad_mixes, losses = torch.zeros_like(mixes), [mixes.new_zeros(())]
        grad_prototypes = torch.zeros_like(prototypes, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        for own, image, (plane, mark), (x1, y1, x2, y2), pixel_weight in objects:
            rows, down = _resizing(prototypes.shape[2], truth.shape[1], y1, y2, device)
            columns, across = _resizing(prototypes.shape[3], truth.shape[2], x1, x2, device)
            crop, mix, wanted = prototypes[image, :, rows, columns], mixes[own], truth[plane, y1:y2, x1:x2]
            flat, wanted = crop.float().flatten(1), (_has_mark(wanted, mark) if mark else wanted).float()
            # Interpolation is linear, so the crop's few logits can be resized in place of all the prototypes.
            logits = _resize((mix @ flat).view(-1, *crop.shape[1:]), down, across)
            losses.append(softplus(logits).addcmul_(logits, wanted, value=-1).sum() * pixel_weight)
            if any(ctx.needs_input_grad):
                grad_logits = _resize(logits.sigmoid_().sub_(wanted), down, across, backwards=True).flatten(1)
                grad_mixes[own].addmm_(grad_logits, flat.T, alpha=pixel_weight)
                if grad_prototypes is not None:
                    grad_crop = (mix.T @ grad_logits).view(crop.shape)
                    grad_prototypes[image, :, rows, columns].add_(grad_crop, alpha=pixel_weight)
        ctx.save_for_backward(images, anchors, grad_mixes, grad_prototypes)
        ctx.shape = coefficients.shape
        return torch.stack(losses).sum()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        images, anchors, grad_mixes, grad_prototypes = ctx.saved_tensors
        grad_coefficients = grad_mixes.new_zeros(ctx.shape)
        grad_coefficients[images, :, anchors] = grad_mixes * upstream
        return grad_coefficients, None if grad_prototypes is None else grad_prototypes * upstream, *[None] * 4


def mask_loss(head: Head, labels: Labels, anchor_labels: Tensor, masks: Masks, gain: float) -> Tensor:
    image, anchor = (anchor_labels >= 0).nonzero(as_tuple=True)
    label, order = anchor_labels[image, anchor].sort(stable=True)
    (height, width), corners = masks.truth.shape[1:], label_corners(head, labels) / grid_of(head).extent
    bounds = _pixel_bounds(corners * corners.new_tensor((width, height) * 2), (height, width)).tolist()
    areas = (corners[:, 2:] - corners[:, :2]).prod(1).tolist()  # of the box itself, not the count of its pixels
    owners, marks = labels.image.tolist(), _planes_and_marks(labels, masks.overlap)
    objects, start = [], 0
    for row, count in enumerate(label.bincount().tolist()):
        x1, y1, x2, y2 = bounds[row]
        if count and x1 < x2 and y1 < y2:
            pixel_weight = gain / (areas[row] * height * width * len(label))
            objects.append((slice(start, start + count), int(owners[row]), marks[row], bounds[row], pixel_weight))
        start += count
    with torch.autocast(label.device.type, enabled=False):
        return _MaskLoss.apply(*masks[:3], image[order], anchor[order], objects)


def mask_iou(head: Head, labels: Labels, masks: Masks, label: Tensor, anchor: Tensor, boxes: Tensor) -> Tensor:
    """For pairs sorted by label, the IoU of the true mask and the anchor's, which counts only inside its own box."""
    size, image = masks.prototypes.shape[2:], labels.image.long()
    scale = boxes.new_tensor([size[1] / head.image_size[1], size[0] / head.image_size[0]] * 2)
    truth, bounds = resized(masks.truth, size), _pixel_bounds(boxes * scale, size)
    y, x = (torch.arange(side, device=boxes.device) for side in size)
    in_columns, in_rows = (x >= bounds[:, :1]) & (x < bounds[:, 2:3]), (y >= bounds[:, 1:2]) & (y < bounds[:, 3:])
    mixes, counts = masks.coefficients[image[label], :, anchor].float(), label.bincount(minlength=len(image)).tolist()
    by_object = (part.split(counts) for part in (mixes, bounds, in_columns.float(), in_rows.float()))
    ious = [boxes.new_zeros(0)]
    with torch.autocast(boxes.device.type, enabled=False):
        for owner, (plane, mark), mix, box, across, down in zip(
            image.tolist(), _planes_and_marks(labels, masks.overlap), *by_object, strict=True
        ):
            if len(mix):
                (x1, y1), (x2, y2) = box[:, :2].amin(0).tolist(), box[:, 2:].amax(0).tolist()
                wanted = _has_mark(truth[plane], mark) if mark else truth[plane] > 0.5
                crop = masks.prototypes[owner, :, y1:y2, x1:x2].float()
                found = (mix @ crop.flatten(1)).gt_(0).view(len(mix), *crop.shape[1:])
                found = found.mul_(across[:, None, x1:x2]).mul_(down[:, y1:y2, None]).flatten(1)
                both = found @ wanted[y1:y2, x1:x2].flatten().float()
                ious.append(both / (wanted.count_nonzero() + found.sum(1) - both).clamp(min=1))
    return torch.cat(ious)
