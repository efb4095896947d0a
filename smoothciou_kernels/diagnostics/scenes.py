"""Made-up low-contrast scenes, on which Ultralytics can train with no download."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
from ultralytics.data import utils
from ultralytics.engine import trainer

from .._adapters.attach import replaced

IMAGES, OBJECTS, CLASSES = 128, 7, 80  # as many objects and classes as in COCO
_SIZE = 640, 512  # of a thermal camera
_CORNERS = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]) / 2


def _write_scene(file: Path, task: str, random: np.random.Generator) -> None:
    """Faint rectangles on uneven grey. Their corners are also their outlines and their keypoints."""
    pixels, rows = cv2.resize(random.uniform(70, 90, (8, 10)), _SIZE), []
    for category in random.integers(CLASSES, size=OBJECTS):
        sides = 0.02 * 20 ** random.random() * random.uniform(1, 1.5, 2)
        centre = random.uniform(sides / 2, 1 - sides / 2)
        corners = centre + sides * _CORNERS
        cv2.fillPoly(pixels, [(corners * _SIZE).astype(np.int32)], random.uniform(95, 110))
        rows.append([category, *((*centre, *sides) if task == "pose" else ()), *corners.flat])
    cv2.imwrite(str(file.with_suffix(".jpg")), (pixels + random.normal(0, 2, pixels.shape)).astype(np.uint8))
    np.savetxt(file.with_suffix(".txt"), rows, "%.6g")


@contextmanager
def made_up_data(task: str) -> Iterator[str]:
    """Yields the data set's .yaml. Meanwhile Ultralytics fetches no font, and no model for its check of AMP."""
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "scenes").mkdir()
        for index in range(IMAGES):
            _write_scene(Path(folder, "scenes", str(index)), task, random)
        data = Path(folder, "data.yaml")
        data.write_text(f"train: scenes\nval: scenes\nnc: {CLASSES}\n" + "kpt_shape: [4, 2]\n" * (task == "pose"))
        no_font = replaced(vars(utils), check_font=lambda _: None)
        with no_font, replaced(vars(trainer), check_amp=lambda model: next(model.parameters()).is_cuda):
            yield str(data)
