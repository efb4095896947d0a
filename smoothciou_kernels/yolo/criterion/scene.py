"""The sample batch on which our criterion is compared with Ultralytics'. A task adds its own outputs and labels."""

from typing import Any

import torch
from torch import Tensor

from ...detection import Head
from ...detection.dense.geometry import grid_of

IMAGE_SIZE = (192, 256)
# (image, x1, y1, x2, y2). Ultralytics orders anchors with a score of 0 arbitrarily. That order cannot change the
# result here, because a box with few anchors overlaps at most one other box.
_OBJECTS = (
    (0, 30.3, 25.1, 120.7, 110.9),  # four that overlap, two of them nested
    (0, 36.9, 31.7, 126.1, 118.3),
    (0, 25.7, 35.3, 112.9, 105.1),
    (0, 45.1, 41.9, 109.3, 101.7),
    (0, 170.3, 21.3, 175.7, 27.1),  # sides under, between and over the two finest strides
    (0, 201.1, 60.7, 207.7, 72.9),
    (0, 165.3, 101.1, 177.1, 114.3),
    (0, 213.3, 125.7, 224.1, 164.9),
    (0, 45.7, 149.3, 63.9, 170.1),
    (1, 0.0, 0.0, 41.3, 57.7),  # on the border
    (1, 243.1, 170.3, 256.0, 192.0),
    (1, 70.9, 10.7, 230.3, 160.1),
    (1, 13.7, 130.9, 17.9, 137.3),
    (1, 90.3, 178.1, 131.9, 183.3),
)


class Scene:
    """A batch whose predictions are scattered around the nearest objects."""

    def __init__(self, stock: Any) -> None:
        self.generator = torch.Generator().manual_seed(0)  # so that the run's random numbers do not change
        objects = torch.tensor(_OBJECTS, dtype=torch.float32)
        self.image, self.low, self.high = image, low, high = objects.split((1, 2, 2), 1)
        head = Head(objects, objects, IMAGE_SIZE, tuple(map(int, stock.stride.tolist())))
        self.grid, self.level_shapes = grid_of(head), head.level_shapes
        points, cell = self.grid[:2]
        elsewhere = image.new_tensor([[[0]], [[1]]]) != image.T
        self.nearest = nearest = (torch.cdist(points * cell, (low + high) / 2) + 1e4 * elsewhere).argmin(2)
        reach = torch.cat((points - low[nearest] / cell, high[nearest] / cell - points), 2)
        reach = (reach * objects.new_empty(reach.shape).uniform_(0.6, 1.4, generator=self.generator)).clamp(0.2, 12)
        if stock.reg_max > 1:
            reach = -3 * (torch.arange(stock.reg_max) - reach[..., None]).square().clamp(max=9).flatten(2)
        self.outputs = {"boxes": reach.mT.contiguous(), "scores": self.noise(2, stock.nc, len(points)) - 1}
        self.batch = {
            "batch_idx": image[:, 0],
            "cls": torch.arange(len(objects))[:, None].float() % stock.nc,
            "bboxes": torch.cat(((low + high) / 2, high - low), 1) / self.grid.extent,
        }

    def noise(self, *shape: int) -> Tensor:
        return self.low.new_empty(shape).normal_(generator=self.generator)
