import pytest
import torch

from bench import scenes
from smoothciou_kernels.detection import Labels

from ..routes import only_routes

# "native" is the sparse PyTorch form.
both_forms = only_routes("native", "triton-gpu", "native-gpu")
triton_form = only_routes("triton-gpu")
UPSTREAM = torch.tensor([0.7, 2.0, -1.3])


def in_pixels(size, *rows):
    """Rows of (image, class, x1, y1, x2, y2)."""
    image, category, low, high = torch.tensor(rows, dtype=torch.float32).view(-1, 6).split((1, 1, 2, 2), 1)
    return Labels(
        image[:, 0], category[:, 0], torch.cat(((low + high) / 2, high - low), 1) / torch.tensor(size[::-1] * 2)
    )


def scene(labels, images=2, classes=3, size=(96, 96), strides=(8, 16, 32)):
    return {"labels": labels, "head": {"images": images, "classes": classes, "image_size": size, "strides": strides}}


SQUARE = (96, 96)
SCENES = {
    "usual": scene(scenes.random_labels(2, 6, 20), classes=20),
    "no objects": scene(in_pixels(SQUARE)),
    "an empty image": scene(in_pixels(SQUARE, (0, 1, 10, 10, 60, 50), (2, 0, 30, 21, 90, 83)), images=3),
    "duplicate and nested": scene(
        in_pixels(
            SQUARE, (0, 1, 10, 10, 70, 62), (0, 1, 10, 10, 70, 62), (0, 2, 18, 15, 63, 55), (0, 0, 25, 22, 50, 47)
        )
    ),
    "under a pixel": scene(
        in_pixels(SQUARE, (0, 0, 43.8, 43.7, 44.3, 44.4), (1, 1, 19, 50, 19.5, 80), (1, 2, 50, 9, 90, 40))
    ),
    "border and beyond": scene(
        in_pixels(SQUARE, (0, 0, 0, 0, 30, 41), (0, 1, 70, 61, 96, 96), (1, 2, -30, -20, 150, 130))
    ),
    "edges on anchors": scene(
        in_pixels((96, 160), (0, 0, 12, 20, 52, 60), (1, 1, 84, 24, 140, 72), (1, 2, 20, 28, 44, 76)), size=(96, 160)
    ),
    "not square": scene(scenes.random_labels(2, 5, 3, seed=1), size=(64, 160)),
    "one class": scene(scenes.random_labels(2, 4, 1, seed=2), classes=1),
    "four levels": scene(scenes.random_labels(2, 5, 3, seed=3), size=(128, 192), strides=(8, 16, 32, 64)),
    "a large box": scene(in_pixels((256, 256), (0, 0, 9, 7, 250, 245)), images=1, size=(256, 256)),
    "thousand": scene(scenes.random_labels(1, 1000, 3, seed=4), images=1, size=(160, 160)),
}
every_scene = pytest.mark.parametrize("name", SCENES)


def assert_close_to_largest(found, expected, tolerance=1e-5):
    found, expected = found.detach().cpu().double(), expected.detach().cpu().double()
    assert found.shape == expected.shape
    error, largest = (found - expected).abs().max(), expected.abs().max()
    assert error <= tolerance * largest, f"off by {error / largest:.2g} of the largest value"


def with_gradients(losses, head):
    """Each loss, then both gradients under a different upstream gradient for each."""
    return *losses, *torch.autograd.grad(losses, head[:2], UPSTREAM.to(losses))


def assert_same_results(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert_close_to_largest(ours, theirs)
