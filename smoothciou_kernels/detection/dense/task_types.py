"""What the losses of segment and pose models take, beside the types of the detection criterion."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

KEYPOINT_EPS = 1e-9
OBJECT_SHARE = 0.53  # the part of its box that an object is taken to fill, when anchors are ranked by keypoints
LARGEST_ERROR = 100.0  # a flow gets no error of more than this many spreads
SHORTLIST_FACTOR = 3  # masks are compared for this many times `top_k` anchors of each object


class Masks(NamedTuple):
    """A segment head's outputs, and the true masks. An anchor's mask is its coefficients times the prototypes."""

    coefficients: Tensor  # (images, prototypes, anchors)
    prototypes: Tensor  # (images, prototypes, rows, columns), of any size
    truth: Tensor  # of any size and dtype. Both it and the prototypes cover the whole image.
    # True: `truth` is (images, height, width), and holds 1 + an object's place among the labels of its image.
    # False: it is (objects, height, width), and holds 1 on the object and 0 elsewhere.
    overlap: bool = True


class Keypoints(NamedTuple):
    """A pose head's outputs, and the true keypoints. A keypoint lies `scale * output + shift` cells from its anchor."""

    predicted: Tensor  # (images, keypoints * columns, anchors). The columns are x, y and optionally a visibility logit.
    truth: Tensor  # (objects, keypoints, 2 or 3): x and y as fractions of the image, and optionally 0 for "not visible"
    sigmas: Tensor  # (keypoints,): how far each may be off, as in COCO's keypoint similarity (OKS)
    scale: float = 2.0  # YOLO26 has 1.0
    shift: float = -0.5  # YOLO26 has 0.0


class Flow(NamedTuple):
    """What YOLO26's third keypoint loss needs: residual log-likelihood estimation (RLE), arXiv:2107.11291."""

    spreads: Tensor  # (images, keypoints * 2, anchors): the logit of each keypoint's expected error in x and y
    weights: Tensor  # (keypoints,)
    log_prob: Callable[[Tensor], Tensor]  # from (n, 2) errors to (n,) log-densities, each row by itself
    # The assigner's `top_k`, or 1 for `one_to_one`. It bounds the rows, so they need not be counted on the GPU.
    positives_per_object: int = 10
