"""Keeps Ultralytics off the network, and away from the user's own settings."""

import atexit
import os
import shutil
import tempfile
from pathlib import Path

import matplotlib


def keep_ultralytics_offline() -> None:
    """Call it before Ultralytics is imported. Child processes inherit the effect."""
    folder = Path(tempfile.mkdtemp(prefix="ultralytics-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    (folder / "Ultralytics").mkdir()
    for place in (folder, folder / "Ultralytics"):  # or it downloads the font
        shutil.copy(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), place / "Arial.ttf")
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=str(folder))
