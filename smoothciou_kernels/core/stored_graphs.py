"""Opens graphs that were stored with the ops' first schema, by turning each such op into today's."""

from typing import Any

import torch

from . import ops

_ARGUMENTS = (
    "Tensor pred, Tensor target, Tensor? weight, Tensor? mask, Tensor? lambda_dist, Tensor? eps_shape, "
    "Tensor? avg_factor, str kind, str box_format, str diagonal, str reduction, str backend"
)


def _migrated(*arguments: Any) -> tuple[Any, ...]:
    pred, target, weight, mask, lambda_dist, eps_shape, avg_factor, kind, box_format, diagonal, *rest = arguments
    if kind != "smooth_ciou":
        return (pred, target, weight, mask, None, avg_factor, kind, box_format, *rest)
    settings = torch.stack([value.to(pred.device, torch.float64) for value in (lambda_dist, eps_shape)])
    return (pred, target, weight, mask, settings, avg_factor, f"{kind}_{diagonal}", box_format, *rest)


def register() -> None:
    ops.LIBRARY.define(f"box_loss({_ARGUMENTS}) -> (Tensor, Tensor)")
    ops.LIBRARY.define(f"run({_ARGUMENTS}, {ops.RUN_ARGUMENTS}) -> {ops.RUN_RESULTS}")
    ops.LIBRARY.impl("box_loss", lambda *call: ops.box_loss(*_migrated(*call)), "CompositeImplicitAutograd")
    ops.LIBRARY.impl("run", lambda *call: ops.run(*_migrated(*call)), "CompositeImplicitAutograd")
