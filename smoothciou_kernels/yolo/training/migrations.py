"""Reads what earlier releases stored about a run or a search, in today's terms."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..._files import version_and_content
from ...core.box_term import BoxTerm
from ...core.roles import ASSIGN
from ...kinds import Kind
from ..options import ASSIGNER_NUMBERS, LossSettings, option_name

_SMOOTH_SETTINGS = ("lambda_dist", "eps_shape", "diagonal")
_VERSION_1_NAMES = ("kind", *_SMOOTH_SETTINGS, "backend", "scope")
# Longer than it takes to copy two small files, and shorter than any run.
_COPYING_SECONDS = 0.1


def loss_of_0_1(file: Path, checkpoint: Path, newest_version: int) -> dict[str, Any] | None:
    """Release 0.1.0 kept a run's loss only in `file`. None if that says nothing about this checkpoint."""
    if checkpoint.resolve().parent.name != "weights" or not file.exists():
        return None
    version, stored = version_and_content(file, 1, newest_version)
    # Releases that write version 2 also put the record into each checkpoint, so this one is another trainer's.
    if version != 1 or _trained_over(file, checkpoint):
        return None
    if set(stored) != set(_VERSION_1_NAMES):
        raise ValueError(f"{file} must hold exactly {', '.join(_VERSION_1_NAMES)}, not {', '.join(stored)}")
    # It stored Smooth CIoU's settings for every kind, although the other kinds ignored them.
    unused = () if stored["kind"] == "smooth_ciou" else _SMOOTH_SETTINGS
    try:
        return LossSettings(**{name: value for name, value in stored.items() if name not in unused}).options()
    except (TypeError, ValueError) as error:
        raise ValueError(f"{file}: {error}") from error


def _trained_over(file: Path, checkpoint: Path) -> bool:
    """Whether another trainer started in the folder after `file` was written, and then saved the checkpoint."""
    arguments = file.with_name("args.yaml")
    if not arguments.exists():
        return False
    return file.stat().st_mtime + _COPYING_SECONDS < arguments.stat().st_mtime < checkpoint.stat().st_mtime


def fingerprint(term: BoxTerm) -> list[float]:
    """What a user's function gives on some fixed boxes. Release 0.2.0 recorded this in place of an identity."""
    with torch.inference_mode(False), torch.enable_grad():
        # Near and far pairs of many shapes, from a sequence that no release of torch can change.
        spread = (torch.arange(1, 129, dtype=torch.float64, device="cpu").square() * 0.618034 % 1).view(2, 16, 4)
        target = 4 + 60 * spread[0]
        error = torch.logspace(-2, 0.5, 16, dtype=torch.float64, device="cpu")[:, None] * (2 * spread[1] - 1)
        pred = (target * error.exp()).requires_grad_()
        losses = term(pred, target, "cxcywh", "none", "reference")
        (gradient,) = torch.autograd.grad(losses.sum(), pred)
    return torch.cat((losses.detach().view(4, 4).sum(1), gradient.abs().sum(0))).tolist()


def has_fingerprint(settings: LossSettings, stored: list[float]) -> bool:
    found = [value for term in settings.own_terms() for value in fingerprint(term)]
    return len(found) == len(stored) and np.allclose(found, stored, 1e-6, 0, equal_nan=True)


def with_ranking_names(loss: dict[str, Any], ranking: Kind | None) -> dict[str, Any]:
    """Release 0.3.0 stored a ranking function's own `beta` as `assign_beta`, which is the assigner's exponent."""
    names = {ASSIGN.prefix + name: option_name(ASSIGN, name) for name in (ranking.defaults if ranking else ())}
    renamed = {old: new for old, new in names.items() if old in ASSIGNER_NUMBERS and new not in loss}
    return {renamed.get(name, name): value for name, value in loss.items()}
