"""Device functions that compute many anchors' masks at once, on a tile of pixels that is read once for all of them."""

from typing import Any

import triton
import triton.language as tl

from ..triton.geometry import load_floats
from . import Masks, layout_variant

SCANNED_AT_ONCE = tl.constexpr(512)  # labels, anchors or pixels
TILE_ROWS = tl.constexpr(4)  # of a tile of the prototypes' gradient


def crop_arguments(masks: Masks, objects: int) -> dict[str, Any]:
    """A crop is split among several programs, since one multiprocessor would take long over a large object."""
    (count, is_channels_last), (height, width) = layout_variant(masks.prototypes), masks.prototypes.shape[2:]
    channels = max(16, 1 << (count - 1).bit_length())  # the least that `tl.dot` takes
    resizes = masks.truth.shape[1:] != (height, width)
    pixels = max(16, min(64, 2048 // channels) // (1 + resizes))  # with more, or with fewer warps, registers spill
    return {
        "objects": objects,
        "splits": min(32, max(8, 8192 // max(objects, 1))),
        "overlap": int(masks.overlap),
        "source_height": height,
        "source_width": width,
        "mask_height": masks.truth.shape[1],
        "mask_width": masks.truth.shape[2],
        "PROTOTYPES": count,
        "CHANNELS": channels,
        "CHANNELS_LAST": is_channels_last,
        "RESIZES": resizes,
        "PIXELS": pixels,
        "COLUMNS": max(4, pixels // TILE_ROWS.value // (1 + resizes)),
        "warps": pixels // (16 if is_channels_last else 8),
    }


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
def area_of(crop: tl.tuple) -> tl.tensor:
    return tl.maximum(crop[2] - crop[0], 0) * tl.maximum(crop[3] - crop[1], 0)


@triton.jit
def pixels_of(crop: tl.tuple, first: tl.tensor, PIXELS: tl.constexpr) -> tl.tuple:
    """The x and y of a crop's next pixels, counted row by row, and whether it has that many."""
    place, columns = first + tl.arange(0, PIXELS), crop[2] - crop[0]
    row = place // columns
    return crop[0] + (place - row * columns), crop[1] + row, crop[1] + row < crop[3]


@triton.jit
def mixes_at(
    values: tl.tensor,
    image: tl.tensor,
    anchors: tl.tensor,
    anchor: tl.tensor,
    PROTOTYPES: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tl.tuple:
    """Pointers to `values[image, :, anchor]`, with a row for each anchor, and their mask. An anchor may be -1."""
    channel = tl.arange(0, CHANNELS)[None, :]
    at = (image.to(tl.int64) * PROTOTYPES + channel) * anchors + anchor[:, None]
    return values + at, (channel < PROTOTYPES) & (anchor[:, None] >= 0)


@triton.jit
def tile_at(
    values: tl.tensor,
    image: tl.tensor,
    pixels: tl.tensor,
    pixel: tl.tensor,
    live: tl.tensor,
    PROTOTYPES: tl.constexpr,
    CHANNELS: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
) -> tl.tuple:
    """Pointers to `values[image, :, pixel]`, with a row for each prototype, and their mask.

    Offsets within an image have 32 bits, which halves the registers that they take.
    """
    channel = tl.arange(0, CHANNELS)[:, None]
    at = pixel[None, :] * PROTOTYPES + channel if CHANNELS_LAST else channel * pixels + pixel[None, :]
    mask = live[None, :] if PROTOTYPES == CHANNELS else live[None, :] & (channel < PROTOTYPES)
    return values + image.to(tl.int64) * pixels * PROTOTYPES + at, mask


@triton.jit
def product(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.dot(left, right, input_precision="ieee")  # by default it would round to TF32


@triton.jit
def load_truth(pixels: tl.tensor, live: tl.tensor, mark: tl.tensor) -> tl.tensor:
    """A mark of 0 says that the plane is the object's own."""
    value = load_floats(pixels, live)
    return tl.where(mark > 0, (value == mark).to(tl.float32), value)
