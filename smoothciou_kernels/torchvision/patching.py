"""`patch` for FCOS and RetinaNet. It does not import torchvision."""

from typing import Any, TypeVar

import torch

from ..core.box_term import BoxTerm

Model = TypeVar("Model", bound=torch.nn.Module)


def patch(model: Model, kind: Any = None, *, backend: str = "auto", **settings: Any) -> Model:
    """Gives one model a faster loss, and optionally another box loss. Then train it as before.

    Args:
        model: torchvision's FCOS or RetinaNet.
        kind: the box loss, as in `box_loss`. None keeps the model's own IoU loss and numbers.
        backend: as in `box_loss`.
        settings: the kind's settings.

    Returns:
        The same model. Its inputs and outputs keep their names and shapes.

    >>> from torchvision.models.detection import fcos_resnet50_fpn
    >>> model = patch(fcos_resnet50_fpn(weights_backbone=None, num_classes=3, min_size=64), kind="siou")
    >>> list(model([torch.rand(3, 64, 64)], [{"boxes": torch.tensor([[8.0, 8, 40, 50]]), "labels": torch.tensor([1])}]))
    ['classification', 'bbox_regression', 'bbox_ctrness']
    """
    from .compute_loss import ComputeLoss, box_head, own_kind  # slow to import, and the three functions do not need it

    box_head(model)
    term = BoxTerm.checked(own_kind(model) if kind is None else kind, settings)
    ComputeLoss.apply(model, "compute_loss", term, backend, None if kind is None else term.kind.name)
    return model
