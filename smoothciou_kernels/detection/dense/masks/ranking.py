"""What YOLO26's assigners add to the boxes' overlap: the IoU of masks, or the similarity of keypoints."""

from typing import Any

import torch
import triton
import triton.language as tl

from ....core.backends.triton.launcher import kernel
from .. import task_types
from ..keypoints.kernels import keypoint_layout, offset_of, similarity, visibility_of
from ..task_arguments import resized
from ..task_types import SHORTLIST_FACTOR, Keypoints, Masks
from ..triton.geometry import anchor_points
from ..triton.layout import allocator, launch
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

OBJECT_SHARE = tl.constexpr(task_types.OBJECT_SHARE)
BY_BOXES_ALONE: dict[str, Any] = {
    **dict.fromkeys(("shortlist", "mask_ious", "keypoints", "true_keypoints", "sigmas")),
    **dict.fromkeys(("keypoint_count", "COLUMNS", "TRUE_COLUMNS", "SHORTLIST"), 0),
    **dict.fromkeys(("keypoint_scale", "keypoint_shift"), 0.0),
}


def keypoint_arguments(keypoints: Keypoints) -> dict[str, Any]:
    tensors = {"keypoints": keypoints.predicted, "true_keypoints": keypoints.truth, "sigmas": keypoints.sigmas}
    return tensors | keypoint_layout(keypoints)


@triton.jit
def task_overlap(
    overlap: tl.tensor,
    pairs: tl.tuple,
    box: tl.tuple,
    anchors: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    shortlist: tl.tensor,
    mask_ious: tl.tensor,
    keypoints: tl.tensor,
    true_keypoints: tl.tensor,
    sigmas: tl.tensor,
    keypoint_count: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    STRIDES: tl.constexpr,
    SHORTLIST: tl.constexpr,
    COLUMNS: tl.constexpr,
    TRUE_COLUMNS: tl.constexpr,
) -> tl.tensor:
    """What takes the place of the boxes' `overlap`, if there are masks or keypoints."""
    label, image, anchor, live = pairs
    label = (label + tl.zeros_like(anchor)).to(tl.int64)
    if mask_ious is not None:  # the IoU is 0 for an anchor that is not on the label's shortlist
        for place in range(SHORTLIST):
            listed = tl.load(shortlist + label * SHORTLIST + place, mask=live, other=-1) == anchor
            overlap += tl.load(mask_ious + label * SHORTLIST + place, mask=listed, other=0.0)
        overlap *= 0.5
    if keypoints is not None:
        x, y, _, per_stride = anchor_points(anchor, height, width, STRIDES)
        area = ((box[2] - box[0]) * per_stride) * ((box[3] - box[1]) * per_stride) * OBJECT_SHARE
        total, visible_count, point = tl.zeros_like(x), tl.zeros_like(x), 0
        while point < keypoint_count:
            output = keypoints + (image * keypoint_count + point) * COLUMNS * anchors + anchor
            true_point = true_keypoints + (label * keypoint_count + point) * TRUE_COLUMNS
            dx = offset_of(output, true_point, live, x + shift, scale, width * per_stride)
            dy = offset_of(output + anchors, true_point + 1, live, y + shift, scale, height * per_stride)
            visible = (visibility_of(true_point, live, TRUE_COLUMNS) > 0).to(tl.float32)
            total += similarity(dx, dy, tl.load(sigmas + point), area)[0] * visible
            visible_count += visible
            point += 1
        overlap = tl.where(visible_count > 0, total / visible_count, overlap)
    return overlap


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


def shortlist_arguments(top_k: int, masks: Masks, objects: int) -> dict[str, Any]:
    length = SHORTLIST_FACTOR * top_k
    return {"shortlist": allocator(masks.truth)((objects, length), (length, 1), torch.int32), "SHORTLIST": length}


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
