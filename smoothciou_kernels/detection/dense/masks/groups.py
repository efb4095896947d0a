"""Lists each object's crop and positive anchors for the mask loss, in two launches.

`table` has a row for each label, sorted by image. `summary` has a row for the padding, and then one for each image:
its first row in `table`, its number of labels, and its number of positives.
"""

import triton
import triton.language as tl

from ....core.backends.triton.launcher import kernel
from ..triton.geometry import label_corners
from .crops import SCANNED_AT_ONCE, area_of, image_of, labels_before, pixel_bound

FIELDS = tl.constexpr(12)
GROUPED_AT_ONCE = tl.constexpr(128)


@triton.jit
def four_of(row: tl.tensor) -> tl.tuple:
    """The first four are the crop."""
    return tl.load(row), tl.load(row + 1), tl.load(row + 2), tl.load(row + 3)


@triton.jit
def object_of(row: tl.tensor) -> tl.tuple:
    """Its image, its plane and mark in `truth`, and a pixel's weight."""
    image, label, mark, weight = four_of(row + 4)
    return image.to(tl.int64), tl.where(mark > 0, image, label).to(tl.int64), mark, weight.to(tl.float32, bitcast=True)


@triton.jit
def positives_of(row: tl.tensor) -> tl.tuple:
    """Their start and count in the image's `positives`, the programs that share the crop, and their first part."""
    return four_of(row + 8)


@kernel(fuse_multiply_add=False)
def list_kernel(
    label_images: tl.tensor,
    boxes: tl.tensor,
    anchor_labels: tl.tensor,
    listed: tl.tensor,
    table: tl.tensor,
    summary: tl.tensor,
    objects: tl.int32,
    images: tl.int32,
    anchors: tl.int32,
    height: tl.int32,
    width: tl.int32,
    mask_height: tl.int32,
    mask_width: tl.int32,
    overlap: tl.int32,
) -> None:
    """One program for each image starts its labels' rows, and lists the label and the anchor of its positives."""
    image = tl.program_id(0) - 1
    earlier, own, first = labels_before(label_images, objects, images, image, 0)[0], 0, 0
    while first < objects:
        label = first + tl.arange(0, GROUPED_AT_ONCE)
        is_own = (label < objects) & (image_of(tl.load(label_images + label, label < objects, -1.0), images) == image)
        place = own + tl.cumsum(is_own.to(tl.int32), 0)
        # Edges often fall exactly on pixels, so this rounds at the same steps as Ultralytics.
        x1, y1, x2, y2 = label_corners(boxes, tl.where(is_own, label, -1), height, width)
        x1, x2 = tl.div_rn(x1, width.to(tl.float32)), tl.div_rn(x2, width.to(tl.float32))
        y1, y2 = tl.div_rn(y1, height.to(tl.float32)), tl.div_rn(y2, height.to(tl.float32))
        area = (x2 - x1) * (y2 - y1) * (mask_height * mask_width)
        fields = (
            pixel_bound(x1 * mask_width, mask_width),
            pixel_bound(y1 * mask_height, mask_height),
            pixel_bound(x2 * mask_width, mask_width),
            pixel_bound(y2 * mask_height, mask_height),
            image,
            label,
            place * overlap,
            tl.where(area > 0, 1 / area, 0.0).to(tl.int32, bitcast=True),
        )
        for field in tl.static_range(8):
            tl.store(table + FIELDS * (earlier + place - 1) + field, fields[field], mask=is_own)
        own, first = tl.max(place), first + GROUPED_AT_ONCE
    count, first, start = 0, 0, image.to(tl.int64) * anchors
    while (first < anchors) & (image >= 0):
        anchor = first + tl.arange(0, SCANNED_AT_ONCE)
        its_label = tl.load(anchor_labels + start + anchor, mask=anchor < anchors, other=-1)
        rank = count + tl.cumsum((its_label >= 0).to(tl.int32), 0)
        tl.store(listed + 2 * (start + rank - 1), its_label, mask=its_label >= 0)
        tl.store(listed + 2 * (start + rank - 1) + 1, anchor, mask=its_label >= 0)
        count, first = tl.max(rank), first + SCANNED_AT_ONCE
    tl.store(summary + 3 * image + 3, earlier)
    tl.store(summary + 3 * image + 4, own)
    tl.store(summary + 3 * image + 5, count)


@kernel()
def group_kernel(
    listed: tl.tensor,
    table: tl.tensor,
    summary: tl.tensor,
    positives: tl.tensor,
    anchors: tl.int32,
    splits: tl.int32,
    PIXELS: tl.constexpr,
) -> None:
    """One program for each row of `table` writes its anchors into `positives`, after those of the earlier labels."""
    row = table + FIELDS * tl.program_id(0)
    image, label = tl.load(row + 4), tl.load(row + 5)
    total, own = tl.load(summary + 3 * image + 5), listed + 2 * image.to(tl.int64) * anchors
    earlier, first = tl.zeros((GROUPED_AT_ONCE,), tl.int32), 0
    while first < total:
        place = first + tl.arange(0, GROUPED_AT_ONCE)
        earlier += (tl.load(own + 2 * place, mask=place < total, other=label) < label).to(tl.int32)
        first += GROUPED_AT_ONCE
    start, count, first = tl.sum(earlier), 0, 0
    while first < total:
        place = first + tl.arange(0, GROUPED_AT_ONCE)
        is_own = tl.load(own + 2 * place, mask=place < total, other=-1) == label
        rank = count + tl.cumsum(is_own.to(tl.int32), 0)
        at = image.to(tl.int64) * anchors + start + rank - 1
        tl.store(positives + at, tl.load(own + 2 * place + 1, mask=is_own), mask=is_own)
        count, first = tl.max(rank), first + GROUPED_AT_ONCE
    # Each program of a crop writes a part of each positive's gradient, and an image has room for `anchors` parts.
    most = tl.minimum(splits, anchors // tl.maximum(total, 1))
    fields = start, count, tl.minimum(most, tl.cdiv(area_of(four_of(row)), PIXELS)), start * most
    for field in tl.static_range(4):
        tl.store(row + 8 + field, fields[field])
