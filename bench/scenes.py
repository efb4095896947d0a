"""Labels and head outputs to measure the detection criterion on."""

import math
from pathlib import Path
from typing import Any

import torch

from smoothciou_kernels.detection import Head, Labels

from .boxes import read_columns


def random_labels(images: int, objects: int, classes: int, seed: int = 0) -> Labels:
    """`objects` in each image, from 2% to 60% of its side."""
    generator, rows = torch.Generator().manual_seed(seed), images * objects
    size = 0.02 * 20 ** torch.rand(rows, 1, generator=generator) * (1 + 0.5 * torch.rand(rows, 2, generator=generator))
    centre = size / 2 + (1 - size) * torch.rand(rows, 2, generator=generator)
    category = torch.randint(classes, (rows,), generator=generator)
    return Labels(
        torch.arange(images).repeat_interleave(objects).float(), category.float(), torch.cat((centre, size), 1)
    )


def real_labels(path: Path, images: int, objects: int | None = None) -> Labels:
    """The labels of some of a file's images or, given `objects`, that many of its boxes for each image."""
    rows = read_columns(path, ("image_id", "class", "img_w", "img_h", "x", "y", "w", "h"))
    generator = torch.Generator().manual_seed(0)
    if objects is None:
        names, image = rows[:, 0].unique(return_inverse=True)
        image, order = torch.randperm(len(names), generator=generator)[image].sort(stable=True)
        image, rows = image[image < images], rows[order][image < images]
    else:
        image = torch.arange(images).repeat_interleave(objects)
        rows = rows[torch.randint(len(rows), (len(image),), generator=generator)]
    _, category, image_size, corner, size = rows.float().split((1, 1, 2, 2, 2), 1)
    return Labels(image.float(), category[:, 0], torch.cat((corner + size / 2, size), 1) / image_size.repeat(1, 2))


def untrained_head(
    images: int,
    classes: int,
    image_size: tuple[int, int],
    strides: tuple[int, ...] = (8, 16, 32),
    bins: int = 16,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
) -> Head:
    """Random outputs whose boxes reach a few cells each way."""
    generator = torch.Generator().manual_seed(0)
    anchors = sum(math.ceil(image_size[0] / stride) * math.ceil(image_size[1] / stride) for stride in strides)
    noise = torch.randn(images, 4, bins, anchors, generator=generator)
    boxes = (noise + 2 if bins == 1 else noise - 0.4 * torch.arange(bins)[:, None]).flatten(1, 2)
    scores = torch.randn(images, classes, anchors, generator=generator) - 4
    box_logits, class_logits = (logits.to(device, dtype).requires_grad_() for logits in (boxes, scores))
    return Head(box_logits, class_logits, image_size, strides)


def as_outputs(head: Head, as_dict: bool, **others: torch.Tensor) -> Any:
    """The head, with any masks' or keypoints' outputs, as Ultralytics 8.4 gives it, or as 8.3 does."""
    shapes = head.level_shapes
    if as_dict:
        feats = [head.box_logits.new_empty(len(head.box_logits), 0, *shape) for shape in shapes]
        return {"boxes": head.box_logits, "scores": head.class_logits, "feats": feats, **others}
    levels = torch.cat(head[:2], 1).split([rows * columns for rows, columns in shapes], 2)
    levels = [level.contiguous().unflatten(2, shape) for level, shape in zip(levels, shapes, strict=True)]
    return (levels, *others.values()) if others else levels


def as_batch(labels: Labels, device: torch.device | str = "cpu") -> dict[str, torch.Tensor]:
    image, category, box = (part.to(device) for part in labels)
    return {"batch_idx": image, "cls": category[:, None], "bboxes": box}


def with_masks(head: Head, labels: Labels, overlap: bool = True, prototypes: int = 32) -> tuple[Any, Any]:
    """What a segment model's outputs and batch hold beside the boxes. Each mask fills its box."""
    (images, _, anchors), generator = head.box_logits.shape, torch.Generator().manual_seed(1)
    y, x = ((torch.arange(side // 4) + 0.5) / (side // 4) for side in head.image_size)
    centre_x, centre_y, w, h = labels.box.T[..., None, None]
    masks = (((x - centre_x).abs() < w / 2) & ((y[:, None] - centre_y).abs() < h / 2)).to(torch.uint8)
    if overlap:  # one picture an image, which holds 1 + the object's place
        pictures = torch.zeros(images, len(y), len(x))
        for image, picture in enumerate(pictures):
            for place, mask in enumerate(masks[labels.image == image]):
                picture.masked_fill_(mask.bool(), place + 1)
        masks = pictures
    outputs = {
        "mask_coefficient": torch.randn(images, prototypes, anchors, generator=generator),
        "proto": torch.randn(images, prototypes, len(y), len(x), generator=generator),
    }
    return _as_leaves(outputs, head), {"masks": masks.to(head.box_logits.device)}


def with_keypoints(head: Head, labels: Labels, count: int = 17) -> tuple[Any, Any]:
    """What a pose model's outputs and batch hold beside the boxes."""
    (images, _, anchors), generator = head.box_logits.shape, torch.Generator().manual_seed(1)
    spread = torch.rand(len(labels.box), count, 3, generator=generator)
    points = labels.box[:, None, :2] + (spread[..., :2] - 0.5) * labels.box[:, None, 2:] / 2
    keypoints = torch.cat((points, (spread[..., 2:] > 0.2) * 2.0), 2)
    outputs = {"kpts": torch.randn(images, 3 * count, anchors, generator=generator) / 2}
    return _as_leaves(outputs, head), {"keypoints": keypoints.to(head.box_logits.device)}


def _as_leaves(outputs: dict[str, torch.Tensor], head: Head) -> dict[str, torch.Tensor]:
    return {name: values.to(head.box_logits).requires_grad_() for name, values in outputs.items()}
