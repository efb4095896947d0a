import os
import subprocess
import sys

import pytest
import torch

from bench import boxes
from smoothciou_kernels import box_loss
from smoothciou_kernels.kinds import definition

from .rigs.builds import ROOT

VALUE_TOLERANCE = 5e-6
GRADIENT_TOLERANCE = 1e-5  # times the pair's shortest side
# Values for the settings that have no default, and for those whose default leaves a term idle.
SETTINGS = {"running_mean": 0.375, "image_diagonal": 905.0, "scale": 0.7, "low": 0.11}
FORMULAS = {
    name: {
        "kind": formula.kind.name,
        **{setting: value for setting, value in SETTINGS.items() if setting in formula.kind.numbers},
        **dict(zip(formula.kind.choices, formula.choices, strict=True)),
    }
    for name, formula in definition.FORMULAS.items()
}
FORMULAS["smooth_ciou_enclosing"] |= {"lambda_dist": 2.0, "eps_shape": 0.3}
TARGETS = ("sm_75", "sm_80", "sm_90", "sm_100", "sm_120", "gfx942")  # what the Triton kernels are compiled for
every_formula = pytest.mark.parametrize("formula", FORMULAS.values(), ids=FORMULAS)


def pairs(rows, box_format="xyxy", seed=0, device="cpu"):
    """float32 pairs in pixels, from nearly identical to far apart."""
    generator = torch.Generator().manual_seed(seed)
    target = boxes.targets(None, generator)[torch.arange(rows) % 4096]
    spread = torch.tensor([0.2, 0.002, 0.03, 0.6, 1.2])[torch.arange(rows) % 5, None]
    pred = boxes.scattered(target, generator, spread)
    return boxes.as_format(pred, box_format).to(device), boxes.as_format(target, box_format).to(device)


def shortest_side(pred, target, box_format="xyxy"):
    sides = [b[..., 2:] - b[..., :2] if box_format == "xyxy" else b[..., 2:] for b in (pred.double(), target.double())]
    return torch.minimum(*sides).amin(-1, keepdim=True).detach().cpu()


def differentiate(loss_of, pred, target, upstream=None):
    """The loss and both gradients, on the CPU."""
    pred, target = pred.detach().requires_grad_(), target.detach().requires_grad_()
    loss = loss_of(pred, target)
    grads = torch.autograd.grad(loss, (pred, target), torch.ones_like(loss) if upstream is None else upstream.to(loss))
    return loss.detach().cpu(), *(grad.cpu() for grad in grads)


def oracle(pred, target, upstream=None, box_format="xyxy", **options):
    options = {name: value.cpu() if torch.is_tensor(value) else value for name, value in options.items()}

    def loss_of(p, t):
        return box_loss(p, t, box_format=box_format, backend="reference", **options)

    return differentiate(loss_of, pred.cpu().double(), target.cpu().double(), upstream)


def assert_within(found, expected, tolerance):
    assert found.shape == expected.shape
    excess = (found.detach().cpu().double() - expected.detach().cpu().double()).abs() / tolerance
    assert (excess <= 1).all(), f"{excess.max():.3g} times the tolerance"


def assert_matches(found, expected, side, value_tolerance=VALUE_TOLERANCE, gradient_tolerance=GRADIENT_TOLERANCE):
    """A half-precision gradient may also be off by its one rounding."""
    assert_within(found[0], expected[0], value_tolerance)
    for grad, true_grad in zip(found[1:], expected[1:], strict=True):
        limits = torch.finfo(grad.dtype)
        rounding = limits.eps / 2 * true_grad.abs().clamp(min=limits.tiny) if limits.bits == 16 else 0
        assert_within(grad, true_grad, gradient_tolerance / side + rounding)


def run_python(*arguments, cwd=ROOT, env=None, succeeds=True, python=sys.executable):
    """Returns all that it printed."""
    command = [python, *map(str, arguments)]
    result = subprocess.run(
        command, cwd=cwd, env=os.environ | (env or {}), text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    assert (result.returncode == 0) == succeeds, result.stdout[-6000:]
    return result.stdout
