"""Reads an image as Ultralytics' training does: from the .npy file beside it, if there is a usable one."""

from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from ultralytics.utils.patches import imread

from .digests import file_digest


class Image(NamedTuple):
    shape: tuple[int, int]  # height and width
    array: str | None  # the .npy file that training reads, unless it is only a copy of the image


def _decoded(file: str, channels: int) -> np.ndarray | None:
    with suppress(cv2.error):
        return imread(file, {1: cv2.IMREAD_GRAYSCALE, 3: cv2.IMREAD_COLOR}.get(channels, cv2.IMREAD_UNCHANGED))
    return None


def _array_beside(file: str) -> Path | None:
    array = Path(file).with_suffix(".npy")
    return array if array.exists() and array.stat().st_mtime >= Path(file).stat().st_mtime else None


def _loaded(array: Path | None, channels: int) -> np.ndarray | None:
    """None where Ultralytics goes back to the image."""
    with suppress(Exception):  # as Ultralytics does
        if array and (pixels := np.atleast_3d(np.load(array))).shape[2:] == (channels,) and pixels.dtype != np.uint16:
            return pixels
    return None


def read_pixels(file: str, channels: int) -> np.ndarray:
    """The image as the model gets it: (height, width, channels) from 0 to 255, with colours as BGR."""
    pixels = _loaded(_array_beside(file), channels)
    pixels = _decoded(file, channels) if pixels is None else pixels
    if pixels is None:
        raise ValueError(f"{file} is damaged: its pixels cannot be read. Replace it or remove it.")
    return pixels


def checked_image(file: str, channels: int) -> Image:
    """Raises if the pixels cannot be read. Unchanged files are decoded once in a process."""
    array = _array_beside(file)
    return _checked(file, array, channels, (file_digest(file), array and file_digest(array)))


@cache
def _checked(file: str, array: Path | None, channels: int, _contents: tuple[str | None, ...]) -> Image:
    pixels = read_pixels(file, channels)
    decoded = _decoded(file, channels) if array else pixels
    is_copy = decoded is not None and np.array_equal(pixels, decoded)  # as cache=disk leaves one
    return Image((pixels.shape[0], pixels.shape[1]), None if is_copy else str(array))
