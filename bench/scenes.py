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


def real_labels(path: Path, images: int, objects: int | None = None, letterbox: bool = False) -> Labels:
    """The labels of some of a file's images or, given `objects`, that many of its boxes for each image.

    Each image is stretched to a square, or with `letterbox` padded to one.
    """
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
    if letterbox:
        side = image_size.amax(1, keepdim=True).repeat(1, 2)
        corner, image_size = corner + (side - image_size) / 2, side
    return Labels(image.float(), category[:, 0], torch.cat((corner + size / 2, size), 1) / image_size.repeat(1, 2))


def turned(labels: Labels) -> Labels:
    """With a random angle for each box, from -45 to 135 degrees as Ultralytics' loader gives them."""
    angles = torch.rand(len(labels.box), 1, generator=torch.Generator().manual_seed(0))
    return labels._replace(box=torch.cat((labels.box, math.pi * (angles - 0.25)), 1))


def random_angles(head: Head) -> torch.Tensor:
    noise = torch.rand(len(head.box_logits), 1, head.box_logits.shape[2], generator=torch.Generator().manual_seed(1))
    return (math.pi * (noise - 0.25)).to(head.box_logits).requires_grad_()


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


def as_outputs(head: Head, as_dict: bool, **others: Any) -> Any:
    """The head, with any angles, masks' or keypoints' outputs, as Ultralytics 8.4 gives it, or as 8.3 does."""
    shapes = head.level_shapes
    if "semantic" in others:
        semantic = others.pop("semantic")
        others["proto"] = others["proto"], semantic
    if as_dict:
        feats = [head.box_logits.new_empty(len(head.box_logits), 0, *shape) for shape in shapes]
        return {"boxes": head.box_logits, "scores": head.class_logits, "feats": feats, **others}
    levels = torch.cat(head[:2], 1).split([rows * columns for rows, columns in shapes], 2)
    levels = [level.contiguous().unflatten(2, shape) for level, shape in zip(levels, shapes, strict=True)]
    return (levels, *others.values()) if others else levels


def as_batch(labels: Labels, device: torch.device | str = "cpu") -> dict[str, torch.Tensor]:
    image, category, box = (part.to(device) for part in labels)
    return {"batch_idx": image, "cls": category[:, None], "bboxes": box}


def true_masks(labels: Labels, images: int, size: tuple[int, int], overlap: bool = True) -> dict[str, torch.Tensor]:
    """An ellipse in each box, as Ultralytics' loader gives masks. A later object is drawn over an earlier one."""
    y, x = ((torch.arange(side) + 0.5) / side for side in size)
    pictures, classes = torch.zeros(images, *size, dtype=torch.int32), torch.zeros(images, *size)
    masks, counts = torch.zeros(0 if overlap else len(labels.box), *size, dtype=torch.uint8), [0] * images
    for row, (image, (centre_x, centre_y, w, h)) in enumerate(
        zip(labels.image.int().tolist(), labels.box, strict=True)
    ):
        inside = ((x - centre_x) / w) ** 2 + ((y[:, None] - centre_y) / h) ** 2 < 0.25
        counts[image] += 1
        pictures[image][inside], classes[image][inside] = counts[image], labels.category[row]
        if not overlap:
            masks[row] = inside
    pictures = pictures if max(counts) > 255 else pictures.byte()
    return {"masks": pictures if overlap else masks, "sem_masks": classes}


def with_masks(
    head: Head, labels: Labels, overlap: bool = True, prototypes: int = 32, mask_ratio: int = 4, semantic: bool = False
) -> tuple[Any, Any]:
    """What a segment model's outputs and batch hold beside the boxes. YOLO26 has `semantic` logits."""
    (images, classes, anchors), (height, width) = head.class_logits.shape, head.image_size
    shapes = {"mask_coefficient": (prototypes, anchors), "proto": (prototypes, height // 4, width // 4)}
    shapes |= {"semantic": (classes, height // 8, width // 8)} if semantic else {}
    generator = torch.Generator().manual_seed(1)
    outputs = {name: torch.randn(images, *shape, generator=generator) for name, shape in shapes.items()}
    truth = true_masks(labels, images, (height // mask_ratio, width // mask_ratio), overlap)
    return _as_leaves(outputs, head), {name: values.to(head.box_logits.device) for name, values in truth.items()}


def with_keypoints(
    head: Head, labels: Labels, count: int = 17, columns: int = 3, spreads: bool = False
) -> tuple[Any, Any]:
    """What a pose model's outputs and batch hold beside the boxes. YOLO26 has `spreads`."""
    (images, _, anchors), generator = head.box_logits.shape, torch.Generator().manual_seed(1)
    noise = torch.rand(len(labels.box), count, 3, generator=generator)
    points = labels.box[:, None, :2] + (noise[..., :2] - 0.5) * labels.box[:, None, 2:] / 2
    keypoints = torch.cat((points, (noise[..., 2:] > 0.2) * 2.0), 2)[..., :columns]
    channels = {"kpts": columns * count} | ({"kpts_sigma": 2 * count} if spreads else {})
    outputs = {name: torch.randn(images, size, anchors, generator=generator) / 2 for name, size in channels.items()}
    return _as_leaves(outputs, head), {"keypoints": keypoints.to(head.box_logits.device)}


def _as_leaves(outputs: dict[str, torch.Tensor], head: Head) -> dict[str, torch.Tensor]:
    return {name: values.to(head.box_logits).requires_grad_() for name, values in outputs.items()}
