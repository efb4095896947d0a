"""Runs `smoothciou bench` on generated images, with no network. Arguments go to that command."""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image

from smoothciou_kernels import cli

from . import scenes
from .offline import keep_ultralytics_offline

IMAGES, OBJECTS, CLASSES = 128, 7, 80


def write_data(folder: Path) -> Path:
    for name in ("images", "labels"):
        (folder / name).mkdir()
    for index in range(IMAGES):
        pixels = np.random.default_rng(index).integers(256, size=(60, 80, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize((640, 480)).save(folder / "images" / f"{index}.jpg")
        labels = scenes.random_labels(1, OBJECTS, CLASSES, seed=index)
        np.savetxt(folder / "labels" / f"{index}.txt", np.column_stack((labels.category, labels.box)), "%.6g")
    (folder / "data.yaml").write_text(f"train: images\nval: images\nnc: {CLASSES}\n")
    return folder / "data.yaml"


def main(words: list[str], model: str = "yolo11n", write: Callable[[Path], Path] = write_data) -> None:
    keep_ultralytics_offline()
    # Ultralytics' own check of mixed precision downloads a model.
    unchecked = mock.patch("ultralytics.engine.trainer.check_amp", lambda model: next(model.parameters()).is_cuda)
    with tempfile.TemporaryDirectory() as folder, unchecked:
        cli.main(["bench", f"model={model}.yaml", f"data={write(Path(folder))}", *words])


if __name__ == "__main__":
    main(sys.argv[1:])
