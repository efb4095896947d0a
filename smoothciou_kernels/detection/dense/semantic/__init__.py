"""YOLO26's semantic term, on a map of classes."""

import torch
from torch import Tensor

from ....core.backends.layout import readable
from ..arguments import as_floats, check_output, check_type, checked_gains
from ..forms import CLASSES, IMAGES, Forms, Results, Sample


def _sample(sample: Sample, like: Tensor) -> Results:
    logits = sample.output(4 * sample.noise(IMAGES, CLASSES, 20, 28) - 2, like)
    classes = sample.placed(((CLASSES + 1) * sample.noise(IMAGES, 20, 28) - 1).floor())
    return sample.with_gradients(sample.form.semantic_loss(logits, classes, 750.0), logit=logits)


_FORMS = Forms("the semantic loss", __name__, _sample)


@torch.compiler.disable
def semantic_loss(logits: Tensor, classes: Tensor, *, gain: float = 1.0, backend: str = "auto") -> Tensor:
    """YOLO26's semantic term: the mean of BCE and of the Dice loss of each image and class.

    Args:
        logits: (images, classes, rows, columns).
        classes: (images, rows, columns), each pixel's class, or -1 where there is no object.
        gain, backend: as in `mask_loss`.

    Returns:
        A float32 scalar.
    """
    check_output("logits", logits, ("images", "classes", "rows", "columns"))
    check_type("classes", classes, Tensor)
    if classes.shape != (shape := (logits.shape[0], *logits.shape[2:])):
        raise ValueError(f"classes must have shape {shape}, like the logits, not {tuple(classes.shape)}")
    classes = as_floats("classes", classes.detach(), 3, logits.device)
    form = _FORMS.choose(backend, (logits,), (), logits)
    return form.semantic_loss(readable(logits), classes, *checked_gains((gain,), 1))
