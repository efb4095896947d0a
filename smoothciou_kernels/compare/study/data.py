"""A data set's images and labels, read by Ultralytics just as training reads them."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from ultralytics.data.dataset import YOLODataset
from ultralytics.data.utils import check_det_dataset, get_split_fraction, img2label_paths

from .digests import digest, file_digest
from .images import Image, checked_image, read_pixels

_SAMPLED = 200
_FEW_LEVELS = 32


class Sample(NamedTuple):
    file: str
    boxes: np.ndarray  # (objects, 4): xyxy in pixels
    classes: np.ndarray
    shape: tuple[int, int]  # height and width
    array: str | None = None  # a .npy file with other pixels, which is read instead


@dataclass(frozen=True)
class Split:
    samples: list[Sample]
    names: dict[int, str]
    channels: int
    unreadable: tuple[str, ...] = ()  # the images that Ultralytics leaves out
    mirrored_keypoints: tuple[int, ...] = ()

    def pixels(self, file: str) -> np.ndarray:
        return read_pixels(file, self.channels)

    def contrast(self, file: str) -> float:
        """RMS contrast: the standard deviation of the grey level, which runs from 0 to 1."""
        weights = (0.114, 0.587, 0.299) if self.channels == 3 else None
        return float(np.average(self.pixels(file), axis=2, weights=weights).std() / 255)

    @property
    def files(self) -> list[str]:
        images = [sample.file for sample in self.samples]
        return images + img2label_paths(images)

    def digest(self) -> str:
        """Of the files' contents in their order, so that the data set may move."""
        return digest([len(self.names), self.channels, *self.mirrored_keypoints, *map(file_digest, self.files)])

    def arrays_digest(self) -> str:
        """The same for the .npy files that are read instead of images."""
        return digest([(at, file_digest(sample.array)) for at, sample in enumerate(self.samples) if sample.array])


def _checked_dataset(arguments: dict[str, Any], split: str) -> tuple[YOLODataset, list[Image]]:
    """Ultralytics checks only an image's header, so each is decoded here."""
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
    with ThreadPoolExecutor() as threads:
        return dataset, list(threads.map(partial(checked_image, channels=data["channels"]), dataset.im_files))


def check_validation_images(arguments: dict[str, Any]) -> None:
    """Training validates on them, whichever split is scored."""
    if get_split_fraction(arguments.get("fraction", 1.0), "val"):
        _checked_dataset(arguments, "val")


def load_split(arguments: dict[str, Any], split: str) -> Split:
    """`arguments` are the training's. The training split is read whole, since an arm may have its own `fraction`."""
    dataset, images = _checked_dataset(arguments, split)
    data, samples = dataset.data, []
    for label, image in zip(dataset.labels, images, strict=True):
        centre, size = np.split(label["bboxes"].astype(np.float64) * (image.shape[::-1] * 2), 2, axis=1)
        boxes = np.concatenate((centre - size / 2, centre + size / 2), axis=1)
        samples.append(Sample(label["im_file"], boxes, label["cls"].reshape(-1).astype(int), *image))
    if not any(len(sample.boxes) for sample in samples):
        raise ValueError(f"the {split} split, {data[split]}, has no labelled object")
    names = {0: "item"} if arguments.get("single_cls") else data["names"]
    unreadable = sorted(set(dataset.get_img_files(data[split])) - set(dataset.im_files))
    mirrored = data.get("flip_idx") if arguments.get("task") == "pose" else None
    return Split(samples, names, data["channels"], tuple(unreadable), tuple(mirrored or ()))


def warnings_about(splits: dict[str, Split]) -> list[str]:
    checks = (_left_out, _read_from_arrays, _narrow_range)
    found = ((name, check(split)) for name, split in splits.items() for check in checks)
    return [f"In the {name} split, {text}" for name, text in found if text]


def _left_out(split: Split) -> str | None:
    if not split.unreadable:
        return None
    return (
        f"{len(split.unreadable):,} of {len(split.unreadable) + len(split.samples):,} images are left out, such as "
        f"{Path(split.unreadable[0]).name}: Ultralytics cannot read them or their labels, and its log says why."
    )


def _read_from_arrays(split: Split) -> str | None:
    arrays = [sample.array for sample in split.samples if sample.array]
    if not arrays:
        return None
    return (
        f"{len(arrays):,} of {len(split.samples):,} images have a .npy file with other pixels beside them, such as "
        f"{Path(arrays[0]).name}. Training and scoring read those files. Delete them to use the images."
    )


def _is_16_bit(file: str) -> bool:
    pixels = cv2.imdecode(np.fromfile(file, np.uint8), cv2.IMREAD_UNCHANGED)
    return pixels is not None and pixels.dtype == np.uint16


def _narrow_range(split: Split) -> str | None:
    """Ultralytics keeps the upper 8 of 16 bits, of which a thermal camera's raw frames use one or two."""
    files = [sample.file for sample in split.samples if sample.file.lower().endswith((".png", ".tif", ".tiff"))]
    files = files[:: 1 + len(files) // _SAMPLED]
    deep = [file for file in files if _is_16_bit(file)]
    narrow = {file: count for file in deep if (count := len(np.unique(split.pixels(file)))) < _FEW_LEVELS}
    if not narrow:
        return None
    worst = min(narrow, key=narrow.__getitem__)
    return (
        f"{len(narrow)} of {len(files)} sampled images are 16-bit with a narrow range: {Path(worst).name} reaches the "
        f"model as {narrow[worst]} grey level(s). Stretch the images to 8 bits first."
    )
