"""Labels and head outputs to measure the detection criterion on."""

import math
from pathlib import Path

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


def as_outputs(head: Head, as_dict: bool) -> object:
    """The head as Ultralytics 8.4 gives it, or as 8.3 does."""
    shapes = head.level_shapes
    if as_dict:
        feats = [head.box_logits.new_empty(len(head.box_logits), 0, *shape) for shape in shapes]
        return {"boxes": head.box_logits, "scores": head.class_logits, "feats": feats}
    levels = torch.cat(head[:2], 1).split([rows * columns for rows, columns in shapes], 2)
    return [level.contiguous().unflatten(2, shape) for level, shape in zip(levels, shapes, strict=True)]


def as_batch(labels: Labels, device: torch.device | str = "cpu") -> dict[str, torch.Tensor]:
    image, category, box = (part.to(device) for part in labels)
    return {"batch_idx": image, "cls": category[:, None], "bboxes": box}
