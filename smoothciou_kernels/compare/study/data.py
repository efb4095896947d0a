"""Reads and checks a data set's images and labels, in the same way as Ultralytics' training reads them."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from ultralytics.data.dataset import YOLODataset
from ultralytics.data.utils import check_det_dataset, get_split_fraction, img2label_paths
from ultralytics.utils.metrics import OKS_SIGMA
from ultralytics.utils.ops import xyxyxyxy2xywhr
from ultralytics.utils.patches import imread

from ...yolo.training.contrast import contrast_of
from ..boxes import from_centres
from .digests import digest, file_digest, file_version
from .recipe import training_size

OUTPUTS = {"segment": ("box", "mask"), "pose": ("box", "keypoint")}  # what is scored, if not only boxes
_SAMPLED_IMAGES = 200
_FEW_GREY_LEVELS = 32


class Sample(NamedTuple):
    file: str
    boxes: np.ndarray  # a row for each object, as `compare.boxes` describes it
    classes: np.ndarray
    shape: tuple[int, int]  # height and width
    array: str | None = None  # the .npy file that is read instead of the image, if their pixels differ
    points: Sequence[np.ndarray] = ()  # each object's keypoints (x, y, visible) or outline (x, y), in pixels


@dataclass(frozen=True)
class Split:
    samples: list[Sample]
    names: dict[int, str]
    channels: int
    size: int | None = None  # of the long side, in training
    unreadable: tuple[str, ...] = ()  # the images that Ultralytics leaves out
    mirrored_keypoints: tuple[int, ...] = ()
    keypoint_sigmas: tuple[float, ...] = ()  # how exactly each keypoint must be placed

    def pixels(self, file: str) -> np.ndarray:
        return _read_pixels(file, self.channels)

    def contrast(self, file: str) -> float:
        """As training measures it for `contrast_below`, which is after it has resized the image."""
        pixels = self.pixels(file)
        scale = self.size / max(pixels.shape[:2]) if self.size else 1
        return contrast_of(np.atleast_3d(cv2.resize(pixels, [math.ceil(side * scale) for side in pixels.shape[1::-1]])))

    def with_keypoints(self) -> np.ndarray:
        """For each object of a pose model, whether it has a labelled keypoint."""
        return np.array([(points[:, 2] > 0).any() for sample in self.samples for points in sample.points])

    @property
    def files(self) -> list[str]:
        images = [sample.file for sample in self.samples]
        return images + img2label_paths(images)

    def digests(self) -> dict[str, str]:
        """Hashes of the images and labels, and of the .npy files. Paths are left out, so the data set may move."""
        arrays = [(at, file_digest(sample.array)) for at, sample in enumerate(self.samples) if sample.array]
        data = [len(self.names), self.channels, *self.mirrored_keypoints, *map(file_digest, self.files)]
        return {"data": digest(data), "arrays": digest(arrays)}

    def warnings(self) -> Iterator[str]:
        """The ways in which the model will see other images than the user expects."""
        if self.unreadable:
            yield (
                f"{len(self.unreadable):,} of {len(self.unreadable) + len(self.samples):,} images are left out, such "
                f"as {Path(self.unreadable[0]).name}: Ultralytics cannot read them or their labels. Its log says why."
            )
        if arrays := [sample.array for sample in self.samples if sample.array]:
            yield (
                f"{len(arrays):,} of {len(self.samples):,} images have a .npy file with different pixels beside them, "
                f"such as {Path(arrays[0]).name}. Training and scoring read those files. Delete them to use the images."
            )
        # Ultralytics keeps the upper 8 bits of a 16-bit image. A thermal camera's raw frames use one or two of those.
        files = [sample.file for sample in self.samples if sample.file.lower().endswith((".png", ".tif", ".tiff"))]
        files = files[:: 1 + len(files) // _SAMPLED_IMAGES]
        levels = sorted((len(np.unique(self.pixels(file))), Path(file).name) for file in filter(_is_16_bit, files))
        if narrow := [(count, name) for count, name in levels if count < _FEW_GREY_LEVELS]:
            yield (
                f"{len(narrow)} of {len(files)} sampled images are 16-bit with a narrow range: {narrow[0][1]} reaches "
                f"the model as {narrow[0][0]} grey level(s). Stretch the images to 8 bits first."
            )


def _is_16_bit(file: str) -> bool:
    pixels = cv2.imdecode(np.fromfile(file, np.uint8), cv2.IMREAD_UNCHANGED)
    return pixels is not None and pixels.dtype == np.uint16


def _decode(file: str, channels: int) -> np.ndarray | None:
    with suppress(cv2.error):
        return imread(file, {1: cv2.IMREAD_GRAYSCALE, 3: cv2.IMREAD_COLOR}.get(channels, cv2.IMREAD_UNCHANGED))
    return None


def _read_pixels(file: str, channels: int) -> np.ndarray:
    """The image as the model gets it: (height, width, channels), from 0 to 255, in BGR order."""
    array = Path(file).with_suffix(".npy")
    with suppress(Exception):  # Ultralytics prefers a .npy file, and goes back to the image after any error
        if array.stat().st_mtime >= Path(file).stat().st_mtime:
            pixels = np.atleast_3d(np.load(array))
            if pixels.shape[2:] == (channels,) and pixels.dtype != np.uint16:
                return pixels
    if (decoded := _decode(file, channels)) is None:
        raise ValueError(f"{file} is damaged: its pixels cannot be read. Replace it or remove it.")
    return decoded


@cache
def _inspect(file: str, array: Path, channels: int, _versions: tuple[Any, ...]) -> tuple[Any, str | None]:
    """A sample's `shape` and `array`. Ultralytics checks only an image's header, so the pixels are decoded here."""
    pixels = _read_pixels(file, channels)
    decoded = _decode(file, channels) if array.exists() else pixels
    is_same = decoded is not None and np.array_equal(pixels, decoded)  # cache=disk writes such copies
    return pixels.shape[:2], None if is_same else str(array)


def _rectangles(outlines: list[np.ndarray], objects: int, file: str) -> np.ndarray:
    """The smallest rectangle round each outline, which is what an OBB model is trained on."""
    if len(outlines) != objects:
        raise ValueError(f"an OBB model needs four corners for each object, and the labels of {file} do not give them")
    return np.array([xyxyxyxy2xywhr(outline[None])[0] for outline in outlines]).reshape(-1, 5)


def _sample(label: dict[str, Any], channels: int, oriented: bool) -> Sample:
    file, array = label["im_file"], Path(label["im_file"]).with_suffix(".npy")
    shape, other_pixels = _inspect(file, array, channels, (file_version(file), file_version(array)))
    points = label["segments"] if label["keypoints"] is None else label["keypoints"]
    points = [each * (shape[1], shape[0], 1)[: each.shape[1]] for each in points]
    classes = label["cls"].reshape(-1).astype(int)
    upright = label["bboxes"].astype(np.float64) * (shape[::-1] * 2)
    boxes = from_centres(_rectangles(points, len(classes), file) if oriented else upright)
    return Sample(file, boxes, classes, shape, other_pixels, points)


def _keypoint_sigmas(data: dict[str, Any]) -> tuple[float, ...]:
    """As in Ultralytics: the data set's own, or COCO's for its 17 keypoints, or else equal ones."""
    count = data["kpt_shape"][0]
    default = OKS_SIGMA if list(data["kpt_shape"]) == [17, 3] else np.full(count, 1 / count)
    sigmas = np.array(data.get("kpt_oks_sigmas") or default, float).ravel()
    if len(sigmas) != count or not (sigmas > 0).all():
        raise ValueError(f"the data set's kpt_oks_sigmas must be {count} positive numbers, not {sigmas.tolist()}")
    return tuple(sigmas.tolist())


def load_split(arguments: dict[str, Any], split: str, *, needs_objects: bool = True) -> Split:
    """Reads a split under these training arguments. "train" is read whole, since each arm may set `fraction`."""
    options = {name: arguments[name] for name in ("task", "classes", "single_cls") if name in arguments}
    fraction = 1.0 if split == "train" else get_split_fraction(arguments.get("fraction", 1.0), split)
    if not fraction:
        raise ValueError(f"fraction={arguments['fraction']} leaves no image of the {split} split to score")
    try:
        data = check_det_dataset(arguments["data"], autodownload=False, split=split)
        dataset = YOLODataset(data[split], data=data, augment=False, prefix=f"{split}: ", fraction=fraction, **options)
    except (AssertionError, KeyError, RuntimeError, TypeError) as error:
        cause = " ".join(str(error).splitlines()[:2])  # it may go on with a line for every image
        raise ValueError(f"data={arguments['data']} cannot be read: {cause}") from error
    oriented = arguments.get("task") == "obb"
    with ThreadPoolExecutor() as threads:
        samples = list(threads.map(lambda label: _sample(label, data["channels"], oriented), dataset.labels))
    if needs_objects and not any(len(sample.boxes) for sample in samples):
        raise ValueError(f"the {split} split, {data[split]}, has no labelled object")
    names = {0: "item"} if arguments.get("single_cls") else data["names"]
    unreadable = sorted(set(dataset.get_img_files(data[split])) - set(dataset.im_files))
    keypoints = (tuple(data.get("flip_idx") or ()), _keypoint_sigmas(data)) if arguments.get("task") == "pose" else ()
    return Split(samples, names, data["channels"], training_size(arguments), tuple(unreadable), *keypoints)
