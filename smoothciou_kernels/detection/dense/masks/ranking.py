"""Counts the pixels that an object's mask shares with those of the anchors on its shortlist, in two launches."""

from typing import Any

import torch
import triton.language as tl

from ....core.backends.triton.geometry import load_box
from ....core.backends.triton.launcher import kernel
from ..triton.geometry import load_floats
from ..triton.layout import allocator, launch
from . import Masks, crops, resized
from .crops import SCANNED_AT_ONCE, area_of, image_of, load_truth, mixes_at, pixel_bound, pixels_of, product, tile_at

LISTED_AT_ONCE = tl.constexpr(32)


@kernel()
def area_kernel(
    label_images: tl.tensor,
    truth: tl.tensor,
    marks: tl.tensor,
    tallies: tl.tensor,
    objects: tl.int32,
    images: tl.int32,
    mask_height: tl.int32,
    mask_width: tl.int32,
    overlap: tl.int32,
    SHORTLIST: tl.constexpr,
) -> None:
    """One program for each label writes its mark in `truth`, and starts each tally at 0 shared pixels of its own."""
    label = tl.program_id(0)
    image = image_of(tl.load(label_images + label), images)
    mark = tl.where(overlap != 0, crops.labels_before(label_images, label, images, image, label)[1] + 1, 0)
    pixels, counts, first = tl.where(image < 0, 0, mask_height * mask_width), tl.zeros((SCANNED_AT_ONCE,), tl.int32), 0
    plane = truth + tl.where(overlap != 0, image, label).to(tl.int64) * pixels
    while first < pixels:
        pixel = first + tl.arange(0, SCANNED_AT_ONCE)
        counts += (load_truth(plane + pixel, pixel < pixels, mark) > 0.5).to(tl.int32)
        first += SCANNED_AT_ONCE
    tl.store(marks + label, mark)
    area = tl.sum(counts)
    for start in tl.static_range(0, 2 * SHORTLIST, 128):
        at = start + tl.arange(0, 128)
        tl.store(tallies + 2 * SHORTLIST * label.to(tl.int64) + at, at % 2 * area, mask=at < 2 * SHORTLIST)


@kernel(aligned=("prototypes",), registers=255)
def mask_iou_kernel(
    coefficients: tl.tensor,
    prototypes: tl.tensor,
    truth: tl.tensor,
    marks: tl.tensor,
    label_images: tl.tensor,
    predicted: tl.tensor,
    shortlist: tl.tensor,
    tallies: tl.tensor,
    anchors: tl.int32,
    splits: tl.int32,
    mask_height: tl.int32,
    mask_width: tl.int32,
    x_scale: tl.float32,
    y_scale: tl.float32,
    PROTOTYPES: tl.constexpr,
    CHANNELS: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    PIXELS: tl.constexpr,
    SHORTLIST: tl.constexpr,
) -> None:
    """Adds to each listed anchor's tally of the intersection and of the union. Its mask counts only in its own box."""
    GROUPS: tl.constexpr = (SHORTLIST + LISTED_AT_ONCE - 1) // LISTED_AT_ONCE
    group, first = tl.program_id(0) // splits, tl.program_id(0) % splits * PIXELS
    label, place = (group // GROUPS).to(tl.int64), group % GROUPS * LISTED_AT_ONCE + tl.arange(0, LISTED_AT_ONCE)
    anchor = tl.load(shortlist + label * SHORTLIST + place, mask=place < SHORTLIST, other=-1)
    image, listed = tl.load(label_images + label).to(tl.int64), anchor >= 0
    x1, y1, x2, y2 = load_box(predicted, image * anchors + anchor, listed)
    x1, x2 = pixel_bound(x1 * x_scale, mask_width), pixel_bound(x2 * x_scale, mask_width)
    y1, y2 = pixel_bound(y1 * y_scale, mask_height), pixel_bound(y2 * y_scale, mask_height)
    crop = tl.min(tl.where(listed, x1, mask_width)), tl.min(tl.where(listed, y1, mask_height)), tl.max(x2), tl.max(y2)
    if first < area_of(crop):
        mark, pixels = tl.load(marks + label), mask_height * mask_width
        plane = truth + tl.where(mark > 0, image, label) * pixels
        mixes = load_floats(*mixes_at(coefficients, image, anchors, anchor, PROTOTYPES, CHANNELS))
        shared, extra = tl.zeros_like(anchor), tl.zeros_like(anchor)
        while first < area_of(crop):
            x, y, inside = pixels_of(crop, first, PIXELS)
            pixel = y * mask_width + x
            tile = load_floats(*tile_at(prototypes, image, pixels, pixel, inside, PROTOTYPES, CHANNELS, CHANNELS_LAST))
            in_columns = (x[None, :] >= x1[:, None]) & (x[None, :] < x2[:, None])
            found = in_columns & (y[None, :] >= y1[:, None]) & (y[None, :] < y2[:, None]) & (product(mixes, tile) > 0)
            # One sum gives both counts, in its two halves.
            worth = tl.where(load_truth(plane + pixel, inside, mark) > 0.5, 1, 1 << 16)
            counts = tl.sum(tl.where(found, worth[None, :], 0), 1)
            shared, extra = shared + (counts & 0xFFFF), extra + (counts >> 16)
            first += splits * PIXELS
        tally = tallies + 2 * (label * SHORTLIST + place)
        tl.atomic_add(tally, shared, mask=listed, sem="relaxed")
        tl.atomic_add(tally + 1, extra, mask=listed, sem="relaxed")


def compare_masks(masks: Masks, arguments: dict[str, Any]) -> None:
    """Adds "tallies" to the assigner's arguments, once their "shortlist" has been filled."""
    empty, (objects, length), size = allocator(masks.truth), arguments["shortlist"].shape, masks.prototypes.shape[2:]
    if masks.truth.shape[1:] != size:
        masks = masks._replace(truth=resized(masks.truth, size).to(masks.truth.dtype).contiguous())
    arguments["tallies"] = empty((objects, length, 2), (2 * length, 2, 1), torch.int32)
    arguments = {
        **arguments,
        **masks._asdict(),
        **crops.crop_arguments(masks, objects),
        "marks": empty((objects,), (1,), torch.int32),
        "x_scale": size[1] / arguments["width"],
        "y_scale": size[0] / arguments["height"],
    }
    launch(area_kernel, arguments, objects)
    groups = objects * -(-length // LISTED_AT_ONCE.value)
    launch(mask_iou_kernel, arguments, groups * arguments["splits"], arguments["warps"])
