"""A study scores the pixels that training reads, and draws every name."""

import os
import struct
import warnings
import zlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from ..yolo.helpers import TINY, make_data

pytest.importorskip("ultralytics", minversion="8.4.190")
pytest.importorskip("faster_coco_eval")
import cv2
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager, rc_context
from ultralytics import YOLO
from ultralytics.data.dataset import YOLODataset
from ultralytics.utils import checks

from smoothciou_kernels.compare import compare
from smoothciou_kernels.compare.report import plots
from smoothciou_kernels.compare.scoring import detections
from smoothciou_kernels.compare.study.data import load_split

IMAGE, ARRAY = "data/images/0_*.png", "data/images/0_*.npy"
NOISE = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)


def damage(png):
    """Its header and checksums stay right, which is all that Ultralytics checks."""
    content = png.read_bytes()
    start = content.index(b"IDAT")
    (length,) = struct.unpack(">I", content[start - 4 : start])
    chunk = b"IDAT" + bytes(length)
    png.write_bytes(content[:start] + chunk + struct.pack(">I", zlib.crc32(chunk)) + content[start + 8 + length :])


@pytest.mark.parametrize("split", ["train", "val", "test"])
def test_a_damaged_image_is_named_before_anything_trains(split, tmp_path):
    for name in ("train", "val", "test"):
        make_data(tmp_path / name, images=2)
    Path("data.yaml").write_text("{train: train/images, val: val/images, test: test/images, names: [bar, post]}")
    damage(Path(split, "images/1_*.png"))
    with pytest.raises(ValueError, match=rf"{split}/images/1_\*\.png is damaged"):
        compare(TINY, "data.yaml", split="test", epochs=1, imgsz=64)
    assert not Path("study").exists()


@pytest.mark.parametrize(
    ("write", "is_read"),
    [
        (lambda: np.save(ARRAY, NOISE), True),
        (lambda: np.save(ARRAY, NOISE.astype(np.float32)), True),
        (lambda: np.save(ARRAY, NOISE[:32]), True),
        (lambda: np.save(ARRAY, cv2.imread(IMAGE)), False),
        (lambda: np.save(ARRAY, NOISE) or os.utime(ARRAY, (0, 0)), False),
        (lambda: np.save(ARRAY, NOISE[..., 0]), False),
        (lambda: np.save(ARRAY, NOISE.astype(np.uint16)), False),
        (lambda: Path(ARRAY).write_bytes(b""), False),
        (lambda: Path(ARRAY).write_bytes(b"\x93NUMPY"), False),
    ],
)
def test_a_npy_file_counts_exactly_when_training_reads_other_pixels_from_it(write, is_read, tmp_path):
    arguments = {"data": make_data(tmp_path / "data", images=1)}
    before = load_split(arguments, "val")
    write()
    split = load_split(arguments, "val")
    pixels = split.pixels(IMAGE)
    training = YOLODataset("data/images", data={"names": split.names, "channels": 3}, imgsz=64, augment=False)
    np.testing.assert_array_equal(pixels, training.load_image(0)[0])
    np.testing.assert_allclose(split.samples[0].boxes, before.samples[0].boxes * ((1, len(pixels) / 64) * 2))
    assert (split.digests()["arrays"] != before.digests()["arrays"]) == any(split.warnings()) == is_read


def test_the_model_is_shown_the_npy_file(tmp_path, monkeypatch):
    data, model, shown = make_data(tmp_path / "data", images=1), YOLO(TINY), []
    np.save(ARRAY, np.full((64, 64, 3), 203, np.uint8))
    model.add_callback("on_predict_batch_start", lambda predictor: shown.append(predictor.batch[1][0].mean()))
    monkeypatch.setattr(detections, "_detector", lambda _: model)
    detections.detect(SimpleNamespace(checkpoint=None, arguments={}), load_split({"data": data}, "val"), {}, soft=False)
    assert shown == [203]


def write_font(file, letters):
    pen = TTGlyphPen(None)
    pen.moveTo((0, 0)), pen.lineTo((400, 800)), pen.lineTo((800, 0)), pen.closePath()
    font, glyphs = FontBuilder(1000, isTTF=True), dict.fromkeys((".notdef", "triangle"), pen.glyph())
    font.setupGlyphOrder(list(glyphs))
    font.setupCharacterMap({ord(letter): "triangle" for letter in letters})
    font.setupGlyf(glyphs)
    font.setupHorizontalMetrics(dict.fromkeys(glyphs, (900, 0)))
    font.setupHorizontalHeader(ascent=800, descent=-200)
    font.setupNameTable({"familyName": "Triangles", "styleName": "Regular"})
    font.setupOS2(), font.setupPost(), font.save(file)


@pytest.mark.parametrize(("names", "arm"), [(("行人", "车"), "ciou"), (("bar", "post"), "行人")])
def test_chinese_names_are_drawn_with_ultralytics_font(names, arm, tmp_path, monkeypatch):
    write_font(tmp_path / "Arial.Unicode.ttf", "行人车")
    (tmp_path / "Arial.ttf").touch()
    monkeypatch.setattr(checks, "USER_CONFIG_DIR", tmp_path)
    monkeypatch.setattr(font_manager.fontManager, "ttflist", list(font_manager.fontManager.ttflist))
    split = load_split({"data": make_data(tmp_path / "data", names=names, images=1)}, "val")
    found = detections.matched(split.samples, [np.array([[5, 5, 30, 30, 0.9, 0]])])
    with warnings.catch_warnings(), rc_context(plots.text_settings([arm, *names])):
        warnings.filterwarnings("error", "Glyph .* missing")
        plots.save(plots.images_with_boxes(split, [0], {arm: found}), Path("images"))
    assert Path("images.png").read_bytes().startswith(b"\x89PNG")
