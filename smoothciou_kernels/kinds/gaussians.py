"""Distances between two boxes taken as Gaussians, for the kinds probiou, gwd, kld, kfiou and nwd.

The covariances are multiples of [[w ** 2, skew], [skew, h ** 2]] and of diag(W ** 2, H ** 2), whose determinants are
the squared areas. The textbook forms subtract nearly equal numbers and then take a root, which in float32 leaves three
digits near a perfect box. Here every distance is a sum of terms that are at least 0, and nothing is divided by a
determinant.
"""

import torch
from torch import Tensor

from .pair import Pair

FARTHEST = 1e9  # in standard deviations. Beyond it a box is not pulled, so that no square overflows.


def _squared(x: Tensor) -> Tensor:
    return torch.where(x.abs() < FARTHEST, x, FARTHEST) ** 2


def _excess_area(pair: Pair) -> Tensor:
    """w * h - area, which is 0 unless the prediction is turned."""
    return pair.skew * (pair.skew / (pair.w * pair.h + pair.area))


def turn_in_wasserstein(pair: Pair) -> Tensor:
    """What a turn adds to the squared Wasserstein distance, with half a side as the standard deviation."""
    matched = pair.w * pair.target_w + pair.h * pair.target_h
    target_share, excess = pair.target_w * pair.target_h / matched, _excess_area(pair)
    return target_share * excess / (1 + (1 - 2 * target_share * (excess / matched)).sqrt())


def _divergence_of_side(ratio: Tensor, change: Tensor) -> Tensor:
    """(ratio ** 2 - 1) / 2 - log(ratio). `change` is ratio - 1, with more precision near 0."""
    is_near = (ratio - 1).abs() < 0.1
    change = torch.where(is_near, change, 0.0)
    z = change / (2 + change)  # log(ratio) is 2 * atanh(z)
    near = change * (change / 2 + z) - z**3 * (2 / 3 + z**2 * (2 / 5 + z**2 * (2 / 7 + z**2 * (2 / 9))))
    return torch.where(is_near, near, (_squared(ratio) - 1) / 2 - torch.log(ratio))


def kullback_leibler(pair: Pair) -> Tensor:
    """KL(target || prediction), with half a side as the standard deviation."""
    w, W, H = pair.w, pair.target_w, pair.target_h
    lean, height = pair.skew / w / w, pair.area / w  # the prediction as a sheared box
    centres = 2 * (_squared(pair.dx / w) + _squared((pair.dy - lean * pair.dx) / height))
    across = _divergence_of_side(W / w, (pair.dx1 - pair.dx2) / w)
    down = _divergence_of_side(H / height, (pair.dy1 - pair.dy2 + _excess_area(pair) / w) / height)
    return centres + across + down + _squared(lean * W / height) / 2


def joint_area(pair: Pair) -> Tensor:
    """The root of the determinant of both covariances' sum, in the unit of an area."""
    parts = pair.area, pair.target_w * pair.target_h, pair.w * pair.target_h, pair.h * pair.target_w
    scale = (parts[0] + parts[1] + parts[2] + parts[3]).detach()  # against overflow
    first, second, third, fourth = [(part / scale) ** 2 for part in parts]
    return scale * (first + second + third + fourth).sqrt()


def squared_hellinger(pair: Pair) -> Tensor:
    """1 - exp(-Bhattacharyya distance), with side ** 2 / 12 as the variance."""
    w, h, W, H = pair.w, pair.h, pair.target_w, pair.target_h
    more_w, more_h, excess, joint = pair.dx2 - pair.dx1, pair.dy2 - pair.dy1, _excess_area(pair), joint_area(pair)
    # How well the shapes agree, from 0 to 1. `mismatch` is 1 - agreement ** 2.
    agreement = 2 * pair.area.sqrt() * (W * H).sqrt() / joint
    more_area = torch.where(excess < pair.area, more_w * h + W * more_h - excess, pair.area - W * H)
    mismatch = (more_area / joint) ** 2 + ((more_w * H - W * more_h) / joint) ** 2
    mismatch = mismatch + 2 * (W * H / joint) * (excess / joint)
    width = (w**2 + W**2).sqrt()
    lean, height = pair.skew / width / width, joint / width
    centres = 3 * (_squared(pair.dx / width) + _squared((pair.dy - lean * pair.dx) / height))
    tanh = torch.tanh(centres / 2)  # 2 tanh / (1 + tanh) is 1 - exp(-centres), also precise near 0
    return mismatch / (1 + agreement) + agreement * (2 * tanh / (1 + tanh))
