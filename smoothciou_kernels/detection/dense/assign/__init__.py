"""Task-aligned assignment: which anchors learn from which object, and with what weight."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from ...._checks import check_count
from ..arguments import check_type
from ..forms import OBJECTS, Forms, Results, Sample, variant_of
from ..keypoints import Keypoints, checked_keypoints, sample_keypoints
from ..masks import Masks, checked_masks, layout_variant, sample_masks
from ..types import Assigned, Head, Labels, as_box_term

SHORTLIST_FACTOR = 3  # masks are compared for this many times `top_k` anchors of each object
CROWD = 768  # from this many labels in a batch, the kernels give each fewer threads
# These are compiled in. Any other is a number, so that a schedule of it does not compile at every step.
USUAL_EXPONENTS = {0.5: 0.5} | {exponent: exponent for exponent in range(9)}
_CIOU, _PROBIOU = as_box_term("ciou", {}), as_box_term("probiou", {})


class Assigner(NamedTuple):
    """Task-aligned assignment ranks an object's anchors by class score ** alpha * overlap ** beta.

    The overlap is the score of `kind` with its `settings`, as `box_overlap` gives it, and at least 0.
    """

    top_k: int = 10
    alpha: float = 0.5
    beta: float = 6.0
    one_to_one: bool = False  # after conflicts are resolved, an object keeps only its best anchor
    # (limit, side): in the search for anchors, a side under `limit` pixels counts as `side`.
    small_sides: tuple[float, float] | None = (16.0, 16.0)
    # (least, most): an object keeps to the levels where the root of its area is that many strides, if it can.
    level_range: tuple[float, float] | None = None
    # Replaces the kind. As in YOLO26, Masks give the mean of CIoU and the masks' IoU, and Keypoints their OKS.
    # A function gets each pair's row in Labels, image and anchor, and all (images, anchors, 4) pixel boxes.
    overlap: Masks | Keypoints | Callable[[Tensor, Tensor, Tensor, Tensor], Tensor] | None = None
    kind: Any = None  # "ciou", or for a head with angles "probiou"
    settings: Mapping[str, Any] | None = None


def ranks_by_ciou(head: Head, assigner: Assigner) -> bool:
    """Whether the assigner computes CIoU directly, as the IoU minus its penalties, and not as 1 minus the kind's loss.

    That subtraction loses digits of a small overlap, and the power `beta` would show it in the weights.
    """
    return head.angles is None and assigner.kind.kind.name == "ciou"


def _checked_range(name: str, pair: Any) -> tuple[float, float] | None:
    if pair is not None and not (hasattr(pair, "__len__") and len(pair) == 2 and 0 <= pair[0] <= pair[1] < math.inf):
        raise ValueError(f"{name} must be None or two numbers from 0 up, the smaller first, not {pair!r}")
    return None if pair is None else (float(pair[0]), float(pair[1]))


def _checked(assigner: Assigner, head: Head, labels: Labels) -> Assigner:
    """Its `kind` becomes a BoxTerm."""
    check_type("assigner", assigner, Assigner)
    top_k, alpha, beta, one_to_one, small_sides, level_range, overlap, kind, settings = assigner
    check_count("top_k", top_k)
    if not (0 <= alpha < math.inf and 0 < beta < math.inf):
        raise ValueError(f"alpha must be at least 0 and beta above 0, not {alpha} and {beta}")
    pairs = _checked_range("small_sides", small_sides), _checked_range("level_range", level_range)
    if head.angles is not None and (level_range is not None or isinstance(overlap, tuple)):
        raise ValueError("the assigner cannot use level_range, masks or keypoints with oriented boxes")
    term = own = _CIOU if head.angles is None else _PROBIOU
    if kind is not None or settings:
        term = as_box_term(own.kind if kind is None else kind, settings or {})
        term.kind.check_ranks()
    if overlap is not None and term.kind not in (own.kind, _CIOU.kind):
        raise ValueError(
            f"the assigner cannot rank by {term.kind.name}: it has masks, keypoints or an overlap function"
        )
    if isinstance(overlap, Masks):
        overlap = checked_masks(overlap, head, labels)
    elif isinstance(overlap, Keypoints):
        overlap = checked_keypoints(overlap, head, labels)
    elif not (overlap is None or callable(overlap)):
        raise TypeError(f"overlap must be Masks, Keypoints or a function, not {type(overlap).__name__}")
    term = term.on_image(math.hypot(*head.image_size))
    return Assigner(top_k, float(alpha), float(beta), bool(one_to_one), *pairs, overlap, term)


def _sample(sample: Sample, like: Head, assigner: Assigner) -> Results:
    """With few labels and with a crowd's, so that no number of them compiles later."""
    head, given = sample.head(like), assigner.overlap
    results: Results = {}
    alpha, beta = USUAL_EXPONENTS.get(assigner.alpha, 0.7), USUAL_EXPONENTS.get(assigner.beta, 2.5)
    assigner = assigner._replace(alpha=alpha, beta=beta, kind=sample.term(assigner.kind))
    for rows in (OBJECTS, CROWD):
        if isinstance(given, Masks):
            assigner = assigner._replace(overlap=sample_masks(sample, head, given))
        elif isinstance(given, Keypoints):
            assigner = assigner._replace(overlap=sample_keypoints(sample, head, given, rows))
        label, weight = sample.form.assign(head, sample.labels(head, rows), assigner, sample.backend)
        results |= {f"an anchor's label among {rows}": label, f"an anchor's weight among {rows} labels": weight}
    return results


_FORMS = Forms("the assigner", __name__, _sample)


def assignment_of(head: Head, labels: Labels, assigner: Assigner, backend: str) -> Assigned:
    """The head and the labels have been checked."""
    assigner = _checked(assigner, head, labels)
    exponents, overlap = (USUAL_EXPONENTS.get(assigner.alpha), USUAL_EXPONENTS.get(assigner.beta)), assigner.overlap
    variant: tuple[Any, ...] = (
        head.bins,
        head.strides,
        assigner.top_k,
        exponents,
        assigner[3:6],
        variant_of(assigner.kind),
    )
    outputs: tuple[Any, ...] = *head[:2], head.angles
    if isinstance(overlap, Masks):
        outputs, variant = (*outputs, *overlap[:3]), (*variant, layout_variant(overlap.prototypes))
    elif isinstance(overlap, Keypoints):
        outputs, variant = (*outputs, overlap.predicted), (*variant, overlap.columns)
    form = _FORMS.load(".reference") if callable(overlap) else _FORMS.choose(backend, outputs, variant, head, assigner)
    assignment = Assigned(*form.assign(head, labels, assigner, backend))
    assignment.positives_per_object = 1 if assigner.one_to_one else assigner.top_k
    return assignment
