import csv
import json
import random
from pathlib import Path

import pytest
from PIL import Image, ImageDraw

TINY = str(Path(__file__).with_name("tiny.yaml"))
QUICK = {
    "imgsz": 64,
    "batch": 4,
    "nbs": 4,
    "plots": False,
    "pretrained": False,
    "workers": 0,
    "device": "cpu",
    "close_mosaic": 0,
}


def make_data(folder, task="detect", names=("bar", "post"), images=8, labelled=8):
    """Bright rectangles on grey. Returns the path of its data.yaml."""
    rng = random.Random(0)
    for kind in ("images", "labels"):
        (folder / kind).mkdir(parents=True)
    for index in range(images):
        image, lines = Image.new("RGB", (64, 64), (40 + 10 * index,) * 3), []
        for category in range(2 * (index < labelled)):
            w, h = [rng.randint(24, 34), rng.randint(12, 22)][:: 1 - 2 * category]
            x, y = rng.randint(0, 63 - w), rng.randint(0, 63 - h)
            ImageDraw.Draw(image).rectangle((x, y, x + w - 1, y + h - 1), fill=(250 - 70 * category,) * 3)
            corners = [x, y, x + w, y, x + w, y + h, x, y + h]
            values = corners if task in ("segment", "obb") else [x + w / 2, y + h / 2, w, h]
            values += [x + 2, y + 2] * (task == "pose")
            lines.append(" ".join(map(str, [category, *(value / 64 for value in values)])))
        image.save(folder / "images" / f"{index}_*.png")
        (folder / "labels" / f"{index}_*.txt").write_text("\n".join(lines))
    config = {"path": str(folder), "train": "images", "val": "images", "names": list(names)}
    (folder / "data.yaml").write_text(json.dumps(config | ({"kpt_shape": [1, 2]} if task == "pose" else {})))
    return str(folder / "data.yaml")


def logged(run, column):
    with (run / "results.csv").open() as file:
        return [float(row[column]) for row in csv.DictReader(file)]


def as_words(arguments):
    return [f"{name}={value}" for name, value in arguments.items()]


class KilledError(Exception):
    pass


def kill_at_epoch(epoch):
    def callback(trainer):
        if trainer.epoch == epoch:
            raise KilledError

    return callback


def interrupt(model, at_epoch=1, **arguments):
    """Trains `model` until this epoch, counted from 0, begins. Returns the run's last.pt."""
    model.add_callback("on_train_epoch_start", kill_at_epoch(at_epoch))
    with pytest.raises(KilledError):
        model.train(**arguments)
    model.callbacks["on_train_epoch_start"].pop()
    return model.trainer.last


def files_of(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def tilted(pair, gain=0.5):
    """A user's own kind."""
    return 1 - pair.iou + gain * (pair.w / pair.target_w).log() ** 2
