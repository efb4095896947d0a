"""What YOLO26's assigners add to the boxes' overlap: the IoU of masks, or the similarity of keypoints."""

from typing import Any

import torch
import triton.language as tl

from ....core.backends.triton.launcher import kernel
from ..triton.layout import allocator, launch
from . import Masks, resized
from .crops import (
    SCANNED_AT_ONCE,
    TILE_COLUMNS,
    channels_at,
    image_of,
    labels_before,
    load_floats,
    load_truth,
    next_tile,
    pixel_bound,
    tile_at,
    tile_layout,
)


@kernel()
def area_kernel(
    label_images: tl.tensor,
    truth: tl.tensor,
    true_masks: tl.tensor,
    objects: tl.int32,
    images: tl.int32,
    mask_height: tl.int32,
    mask_width: tl.int32,
    overlap: tl.int32,
) -> None:
    """One program for each label writes its plane in `truth`, its mark there, and how many pixels it has."""
    label = tl.program_id(0)
    image = image_of(tl.load(label_images + label), images)
    plane = tl.where(overlap != 0, image, label)
    mark = tl.where(overlap != 0, labels_before(label_images, objects, images, image, label)[1] + 1, 0)
    pixels, counts, first = tl.where(image < 0, 0, mask_height * mask_width), tl.zeros((SCANNED_AT_ONCE,), tl.int32), 0
    while first < pixels:
        pixel = first + tl.arange(0, SCANNED_AT_ONCE)
        counts += (load_truth(truth + plane.to(tl.int64) * pixels + pixel, pixel < pixels, mark) > 0.5).to(tl.int32)
        first += SCANNED_AT_ONCE
    tl.store(true_masks + 3 * label, plane)
    tl.store(true_masks + 3 * label + 1, mark)
    tl.store(true_masks + 3 * label + 2, tl.sum(counts))


@kernel(registers=168)
def mask_iou_kernel(
    coefficients: tl.tensor,
    prototypes: tl.tensor,
    truth: tl.tensor,
    true_masks: tl.tensor,
    label_images: tl.tensor,
    predicted: tl.tensor,
    shortlist: tl.tensor,
    mask_ious: tl.tensor,
    anchors: tl.int32,
    mask_height: tl.int32,
    mask_width: tl.int32,
    mask_scale: tl.float32,
    PROTOTYPES: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    SHORTLIST: tl.constexpr,
) -> None:
    """One program for each place on a shortlist. The anchor's mask counts only inside its predicted box."""
    label, anchor = tl.program_id(0) // SHORTLIST, tl.load(shortlist + tl.program_id(0))
    if anchor >= 0:
        image, plane = tl.load(label_images + label).to(tl.int64), tl.load(true_masks + 3 * label).to(tl.int64)
        mark, box = tl.load(true_masks + 3 * label + 1), predicted + 4 * (image * anchors + anchor)
        x1, x2 = (
            pixel_bound(tl.load(box) * mask_scale, mask_width),
            pixel_bound(tl.load(box + 2) * mask_scale, mask_width),
        )
        y1 = pixel_bound(tl.load(box + 1) * mask_scale, mask_height)
        y2 = pixel_bound(tl.load(box + 3) * mask_scale, mask_height)
        at, real = channels_at(coefficients, image, anchors, anchor, PROTOTYPES, CHANNELS)
        mix, pixels = load_floats(at, real), mask_height * mask_width
        both, extra = tl.zeros((1, ROWS * TILE_COLUMNS), tl.int32), tl.zeros((1, ROWS * TILE_COLUMNS), tl.int32)
        left, top = x1, y1
        while top < y2:
            x, y = tile_at(left, top, ROWS)
            inside, pixel = (x < x2) & (y < y2), y * mask_width + x
            tile = load_floats(channels_at(prototypes, image, pixels, pixel, PROTOTYPES, CHANNELS)[0], real & inside)
            found = inside & (tl.sum(mix * tile, 0)[None, :] > 0)
            wanted = load_truth(truth + plane * pixels + pixel, inside, mark) > 0.5
            both += (found & wanted).to(tl.int32)
            extra += (found & ~wanted).to(tl.int32)
            left, top = next_tile(left, top, x1, x2, ROWS)
        union = tl.load(true_masks + 3 * label + 2) + tl.sum(extra)
        tl.store(mask_ious + tl.program_id(0), tl.sum(both) / tl.maximum(union, 1))


def compare_masks(masks: Masks, arguments: dict[str, Any]) -> None:
    """Adds "mask_ious" to the assigner's arguments, once their "shortlist" has been filled."""
    empty, (objects, length), size = allocator(masks.truth), arguments["shortlist"].shape, masks.prototypes.shape[2:]
    arguments["mask_ious"] = empty((objects, length), (length, 1), torch.float32)
    arguments = {
        **arguments,
        **tile_layout(masks.prototypes),
        "coefficients": masks.coefficients,
        "prototypes": masks.prototypes,
        "truth": masks.truth if masks.truth.shape[1:] == size else resized(masks.truth, size).contiguous(),
        "true_masks": empty((objects, 3), (3, 1), torch.int32),
        "objects": objects,
        "overlap": int(masks.overlap),
        "mask_scale": size[0] / arguments["height"],
    }
    launch(area_kernel, arguments, objects)
    launch(mask_iou_kernel, arguments, objects * length)
