"""The geometry of a head with angles. Boxes are cxcywh_rad."""

import torch
from torch import Tensor

from .geometry import grid_of
from .types import ANGLE_SPREAD, MIN_ORIENTED_SIDE, Head, Labels

SEARCH_MARGIN = 0.25  # in pixels, so that rounding cannot hide an anchor on a box's border


def turned(vectors: Tensor, angle: Tensor) -> Tensor:
    (x, y), cos, sin = vectors.chunk(2, -1), angle.cos(), angle.sin()
    return torch.cat((cos * x - sin * y, sin * x + cos * y), -1)


def scaled(boxes: Tensor, factor: Tensor) -> Tensor:
    return torch.cat((boxes[..., :4] * factor, boxes[..., 4:]), -1)


def label_boxes(head: Head, labels: Labels) -> Tensor:
    """In pixels."""
    return scaled(labels.box, grid_of(head).extent)


def is_too_thin(boxes: Tensor) -> Tensor:
    return boxes[:, 2:4].amin(1) < MIN_ORIENTED_SIDE


def boxes_around(points: Tensor, reach: Tensor, angle: Tensor, strides: Tensor) -> Tensor:
    """In pixels, from the distances to the left, top, right and bottom in cells."""
    before, after = reach.chunk(2, -1)
    return torch.cat(((points + turned((after - before) / 2, angle)) * strides, (before + after) * strides, angle), -1)


def reach_to_sides(points: Tensor, boxes: Tensor, along_own_axes: bool) -> Tensor:
    """The opposite of `boxes_around`, all in cells."""
    centre, sides, angle = boxes.split((2, 2, 1), 1)
    offset = turned(centre - points, -angle) if along_own_axes else centre - points
    return torch.cat((sides / 2 - offset, sides / 2 + offset), 1)


def search_areas(boxes: Tensor, small_sides: tuple[float, float] | None) -> tuple[Tensor, Tensor, Tensor]:
    """For each box: two corners of an upright box round the area of its anchors, and that area for `are_inside`."""
    centre, sides, angle = boxes.split((2, 2, 1), 1)
    if small_sides is not None:
        sides = sides.masked_fill(sides < small_sides[0], small_sides[1])
    (half_w, half_h), cos, sin = (sides / 2).chunk(2, 1), angle.cos(), angle.sin()
    along, across = half_w * torch.cat((cos, sin), 1), half_h * torch.cat((-sin, cos), 1)
    extent = along.abs() + across.abs() + SEARCH_MARGIN
    # A corner and its two edges, rounded at the same steps as Ultralytics': edges often fall exactly on anchors.
    corner = centre + along + across
    edges = centre + along - across - corner, centre - along + across - corner
    return centre - extent, centre + extent, torch.cat((corner, *edges), 1)


def are_inside(x: Tensor, y: Tensor, areas: Tensor) -> Tensor:
    """For each area, a row of points. The border counts as inside."""
    corner_x, corner_y, *edges = areas.split(1, 1)
    x, y, beside = x - corner_x, y - corner_y, []
    for edge_x, edge_y in (edges[:2], edges[2:]):
        place = (x * edge_x).add_(y * edge_y)
        beside.append((place >= 0).logical_and_(place <= edge_x * edge_x + edge_y * edge_y))
    return beside[0].logical_and_(beside[1])


def angle_losses(pred: Tensor, target: Tensor) -> Tensor:
    """It weighs most on squares, whose angle ProbIoU cannot see."""
    squareness = torch.exp(-((target[:, 2] / target[:, 3]).log() / ANGLE_SPREAD).square())
    return squareness * torch.sin(2 * (pred[:, 4] - target[:, 4])).square()
