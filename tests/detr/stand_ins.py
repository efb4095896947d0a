"""Classes with the names and attributes of the original criteria. They compute nothing, so any result is ours."""

import inspect

from torch import nn

from smoothciou_kernels._adapters.scanner import Library, function_digest, methods

from .cases import CLASSES, SHIPPED

STOCK = {"stock": 1}


def box_iou():
    return STOCK


class HungarianMatcher(nn.Module):
    def __init__(self):
        super().__init__()
        self.cost_class, self.cost_bbox, self.cost_giou = 2, 5, 2
        self.use_focal_loss, self.alpha, self.gamma = True, 0.25, 2.0

    def forward(self):
        return box_iou()


class Criterion(nn.Module):
    def __init__(self, settings):
        super().__init__()
        self.matcher, self.num_classes, self.gamma, self.reg_max = HungarianMatcher(), CLASSES, 2.0, 32
        self.share_matched_indices = False
        vars(self).update(settings)

    def loss_labels_vfl(self):
        return box_iou()

    def loss_labels_mal(self):
        return box_iou()

    def loss_labels_bce(self):
        return box_iou()

    def forward(self, outputs, targets, **more):
        return self.loss_labels_vfl()


class DFINECriterion(Criterion):
    pass


class DEIMCriterion(Criterion):
    pass


class RTDETRCriterionv2(Criterion):
    pass


class RTDETRCriterion(Criterion):
    pass


class SetCriterion(Criterion):
    pass


def library():
    """One that knows this file's code, as `REPOSITORIES` knows the originals'."""
    functions = [box_iou, *(vars(cls)[name] for cls, name in methods(Criterion, HungarianMatcher))]
    return Library(None, {function_digest(inspect.getsource(function)) for function in functions})


def stand_in(config, **changes):
    name, settings, _ = SHIPPED[config]
    return globals()[name](settings | changes)
