"""Seeded formulas made of everything that the tracer takes."""

import random

import torch

from smoothciou_kernels import kinds

LEAVES = (
    lambda p, s: p.iou,
    lambda p, s: p.union / (p.hull_w * p.hull_h),
    lambda p, s: p.dx / p.hull_w,
    lambda p, s: p.dy / p.target_h,
    lambda p, s: p.w / p.target_w,
    lambda p, s: p.target_h / p.h,
    lambda p, s: (p.dx1.abs() + p.dx2.abs() + p.dy1.abs() + p.dy2.abs()) / p.hull_h,  # a chain that aborted Blackwell
    lambda p, s: p.dx2 / p.w + s,
    lambda p, s: kinds.siou(p),
    lambda p, s: kinds.smooth_ciou(p, s) + (p.iou - kinds.formulas.inner_iou(p, 1.25)),
)


def _held(a, b, s):
    with torch.no_grad():
        factor = a.tanh()
    return factor * b


OPERATIONS = (
    lambda a, b, s: a + b,
    lambda a, b, s: 2 - a - b,
    lambda a, b, s: a * -b * 0.3,
    lambda a, b, s: a / (1 + b * b),
    lambda a, b, s: 3 / (2 + a.square()) + (1 + abs(b)).reciprocal(),
    lambda a, b, s: a.tanh() ** 3 + torch.tanh(b / 50) * 50,
    lambda a, b, s: (1 + a.abs()) ** -2 + (0.1 + b.abs()) ** 1.7,
    lambda a, b, s: (0.5 + torch.abs(a)) ** b.sigmoid() + 1.5 ** a.clamp(-2, 2),
    lambda a, b, s: a.tanh() ** (2 * s) + torch.pow(b.sigmoid(), s),  # s is 1.5, so a negative base is allowed
    lambda a, b, s: torch.exp(-a * a) + torch.log(1 + b**2),
    lambda a, b, s: torch.log1p(a.abs()) + (b.sigmoid() - 0.9).log1p(),
    lambda a, b, s: torch.sqrt(a * a + 1) + (b * b + s) ** 0.5,
    lambda a, b, s: torch.atan(a) - b.atan(),
    lambda a, b, s: torch.atan2(a + 0.013, b - 0.51),
    lambda a, b, s: torch.sigmoid(a) * s + torch.square(b.tanh()),
    lambda a, b, s: torch.minimum(a, b) + a.maximum(0.5 * b),
    lambda a, b, s: torch.max(a, torch.tensor(0.25)) + torch.relu(b),
    lambda a, b, s: a.clamp(min=0) + torch.clamp(b, max=s) + b.clamp(a - 1, a + 1),
    lambda a, b, s: torch.where((a > 0.31) & ~(b >= 0.47) | (a == b), a, 0.25),
    lambda a, b, s: a.where(a != b, b * 2) + (a <= 0.41) * b + torch.where(b < 0.37, 1.0, a),
    lambda a, b, s: a.detach() * b,
    _held,
)
SETTING = 1.5


def random_formula(seed, steps=5):
    """The operations come in turn, so that five seeds cover all."""

    def formula(pair, s=SETTING):
        rng = random.Random(seed)
        values = [leaf(pair, s) for leaf in rng.sample(LEAVES, 4)]
        for step in range(steps):
            operation = (
                OPERATIONS[(seed * steps + step) % len(OPERATIONS)] if step or seed < 5 else rng.choice(OPERATIONS)
            )
            values.append(operation(values[-1], rng.choice(values), s))
        return values[-1] + 0.1 * values[-2] + 0.1 * values[-3] + 0.1 * values[-4] + 0.1 * values[-5]

    return formula
