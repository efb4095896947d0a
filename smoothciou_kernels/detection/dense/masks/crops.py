"""Device functions that read masks a tile at a time, as in reference.py."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..triton.geometry import load_floats

TILE_COLUMNS = tl.constexpr(16)
SCANNED_AT_ONCE = tl.constexpr(512)  # labels or anchors


def tile_layout(prototypes: Tensor) -> dict[str, Any]:
    """With more than 32 prototypes a tile has fewer rows, so that it still fits into the registers."""
    _, count, height, width = prototypes.shape
    padded = 1 << (count - 1).bit_length()
    rows = min(8, max(1, 256 // padded))
    return {"mask_height": height, "mask_width": width, "PROTOTYPES": count, "CHANNELS": padded, "ROWS": rows}


@triton.jit
def image_of(number: tl.tensor, images: tl.tensor) -> tl.tensor:
    """-1 for padding, and for a number that is no image's."""
    return tl.where((number >= 0) & (number < images), number, -1.0).to(tl.int32)


@triton.jit
def labels_before(
    label_images: tl.tensor, objects: tl.tensor, images: tl.tensor, image: tl.tensor, label: tl.tensor
) -> tl.tuple:
    """How many labels are of an earlier image, and how many of this image come before `label`."""
    earlier, own = tl.zeros((SCANNED_AT_ONCE,), tl.int32), tl.zeros((SCANNED_AT_ONCE,), tl.int32)
    first = 0
    while first < objects:
        other = first + tl.arange(0, SCANNED_AT_ONCE)
        its_image = image_of(tl.load(label_images + other, mask=other < objects, other=-1.0), images)
        earlier += ((its_image < image) & (other < objects)).to(tl.int32)
        own += ((its_image == image) & (other < label)).to(tl.int32)
        first += SCANNED_AT_ONCE
    return tl.sum(earlier), tl.sum(own)


@triton.jit
def pixel_bound(edge: tl.tensor, pixels: tl.tensor) -> tl.tensor:
    """A crop has the columns with x1 <= column < x2, so both ends round up. NaN gives 0."""
    return tl.where(edge > 0, tl.minimum(tl.ceil(edge), pixels.to(tl.float32)), 0.0).to(tl.int32)


@triton.jit
def tile_at(left: tl.tensor, top: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """The x and y of a tile's pixels, each of shape (1, pixels)."""
    pixel = tl.arange(0, ROWS * TILE_COLUMNS)[None, :]
    return left + pixel % TILE_COLUMNS, top + pixel // TILE_COLUMNS


@triton.jit
def next_tile(left: tl.tensor, top: tl.tensor, x1: tl.tensor, x2: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """Walks over a crop row by row."""
    row_ends = left + TILE_COLUMNS >= x2
    return tl.where(row_ends, x1, left + TILE_COLUMNS), tl.where(row_ends, top + ROWS, top)


@triton.jit
def channels_at(
    values: tl.tensor,
    image: tl.tensor,
    size: tl.tensor,
    at: tl.tensor,
    PROTOTYPES: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tl.tuple:
    """Pointers to `values[image, :, at]` of an (images, prototypes, size) tensor, a row for each channel, and a mask.

    Offsets within an image have 32 bits, which halves the registers that they take.
    """
    channel = tl.arange(0, CHANNELS)[:, None]
    return values + image.to(tl.int64) * PROTOTYPES * size + (channel * size + at), channel < PROTOTYPES


@triton.jit
def load_truth(pixels: tl.tensor, live: tl.tensor, mark: tl.tensor) -> tl.tensor:
    """A mark of 0 says that the plane is the object's own."""
    value = load_floats(pixels, live)
    return tl.where(mark > 0, (value == mark).to(tl.float32), value)
