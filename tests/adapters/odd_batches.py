"""Odd labels, and the rule that every adapter keeps on them: stock's result, or an error."""

import math
import random

import torch


def first_set(values, column, value):
    values = values.clone()
    (values if column is None else values[..., column])[:1] = value
    return values


def _to(dtype, of):
    return lambda classes, boxes: (classes.to(dtype), boxes) if of == "classes" else (classes, boxes.to(dtype))


def _box_with(column, value):
    return lambda classes, boxes: (classes, first_set(boxes, column, value))


def _class_of(value):
    return lambda classes, boxes: (first_set(classes, None, value), boxes)


# Each changes one image's classes and boxes. Ours may refuse none of these, unless stock does.
USUAL = {
    "unchanged": lambda classes, boxes: (classes, boxes),
    "background": lambda classes, boxes: (classes[:0], boxes[:0]),
    "one object": lambda classes, boxes: (classes[:1], boxes[:1]),
    "strided": lambda classes, boxes: (classes.repeat_interleave(2)[::2], boxes.mT.contiguous().mT),
    "twice": lambda classes, boxes: (classes.repeat(2), boxes.repeat(2, 1)),
}
ODD = {
    "a class too many": lambda classes, boxes: (torch.cat((classes, classes.new_ones(1))), boxes),
    "a class too few": lambda classes, boxes: (classes[:-1], boxes),
    "no classes": lambda classes, boxes: (classes[:0], boxes),
    "no boxes": lambda classes, boxes: (classes, boxes[:0]),
    "a column of classes": lambda classes, boxes: (classes[:, None], boxes),
    "an empty column": lambda classes, boxes: (classes[:0, None], boxes[:0]),
    "a column without boxes": lambda classes, boxes: (classes[:1, None], boxes[:0]),
    "flat empty boxes": lambda classes, boxes: (classes[:0], boxes.new_empty(0)),
    "empty float classes": lambda classes, boxes: (classes[:0].float(), boxes[:0]),
    "empty double boxes": lambda classes, boxes: (classes[:0], boxes[:0].double()),
    "five numbers": lambda classes, boxes: (classes, torch.cat((boxes, boxes[:, :1]), 1)),
    "beyond the image": lambda classes, boxes: (classes, boxes * 3),
    **{f"{dtype} classes": _to(dtype, "classes") for dtype in (torch.int32, torch.uint8, torch.bool, torch.float32)},
    **{f"{dtype} boxes": _to(dtype, "boxes") for dtype in (torch.float64, torch.float16, torch.int64)},
    **{f"class {value}": _class_of(value) for value in (-1, -100, 3, 4)},
    **{
        f"{value} at {column}": _box_with(column, value)
        for column in (0, 2)
        for value in (math.nan, math.inf, -math.inf, 1e30, -0.2, 0)
    },
}


def odd_batches(make, changes=USUAL | ODD, mixes=15):
    """Each change alone, in one image and in all, and then random mixes. `make(counts, seed)` gives the labels."""
    chance = random.Random(0)
    plans = [[name] * 2 for name in changes] + [chance.sample([name, "unchanged"], 2) for name in changes]
    plans += [chance.choices([*changes, *[*USUAL] * 8], k=chance.randint(1, 4)) for _ in range(mixes)]
    for seed, plan in enumerate(plans):
        labels = make([chance.choice((2, 3, 12)) for _ in plan], seed)
        yield plan, [changes[name](*label) for name, label in zip(plan, labels, strict=True)]


def outcome(step):
    try:
        return step()
    except (ValueError, IndexError, RuntimeError, AssertionError, TypeError) as error:
        return error


def violation(stock, ours, must_train, tolerance=1e-4):
    """How two outcomes break the rule, if they do. Where stock's loss is not finite, ours may not be either."""
    if isinstance(ours, Exception):
        return f"only ours raised {ours!r}" if must_train and not isinstance(stock, Exception) else None
    if isinstance(stock, Exception):
        return f"only stock raised {stock!r}"
    if not stock[0].isfinite().all():
        return f"stock's loss is {stock[0]}, and ours {ours[0]}" if ours[0].isfinite().all() else None
    for found, expected in zip(ours, stock, strict=True):
        usable = expected.isfinite()
        error = (found - expected).where(usable, 0).abs().max()
        if not error <= tolerance * expected.where(usable, 0).abs().max():
            return f"off by {error:.3g}: stock's loss is {stock[0]}, and ours {ours[0]}"
    return None
