"""YOLO26's semantic term: BCE and Dice on a map of classes."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits


def semantic_loss(logits: Tensor, classes: Tensor, gain: float) -> Tensor:
    logits, each_class = logits.float(), torch.arange(logits.shape[1], device=logits.device)
    wanted, found = (classes[:, None] == each_class[:, None, None]).float(), logits.sigmoid()
    both, total = (found * wanted).sum((2, 3)), found.sum((2, 3)) + wanted.sum((2, 3))
    dice = 1 - (2 * both + 1) / (total + 1)
    return (binary_cross_entropy_with_logits(logits, wanted) + dice.mean()) * (gain / 2)
