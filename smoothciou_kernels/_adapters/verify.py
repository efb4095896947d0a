"""Compares our loss with a model's own on a sample batch, before the model trains with ours."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.backends.interface import FailedError
from ..core.backends.verify import exact_matrix_products, require_close

_TOLERANCE = 1e-4  # times the largest value of each result
# Runs a loss on the sample batch. It returns the loss's terms by name, and the predictions that they depend on.
Trial = Callable[[], tuple[Mapping[str, Tensor], Sequence[Tensor]]]


def uniform_source(device: Any = "cpu", dtype: torch.dtype = torch.float32) -> Callable[..., Tensor]:
    """Gives `uniform(low, high, *shape)`. It is seeded, and leaves the user's random state alone."""
    generator = torch.Generator().manual_seed(0)
    return lambda low, high, *shape: (
        torch.empty(shape, dtype=dtype, device="cpu").uniform_(low, high, generator=generator).to(device)
    )


def cut_off(values: Any, leaves: dict[int, Tensor], convert: Callable[[Tensor], Tensor] = lambda same: same) -> Any:
    """Nested tensors, with each float one detached and converted. `leaves` gets those, under the old ones' ids."""
    if isinstance(values, Mapping):
        return {name: cut_off(part, leaves, convert) for name, part in values.items()}
    if type(values) in (list, tuple):
        return type(values)(cut_off(part, leaves, convert) for part in values)
    if isinstance(values, Tensor) and values.is_floating_point():
        return leaves.setdefault(id(values), convert(values.detach()).requires_grad_(values.requires_grad))
    return values


def results_of(trial: Trial, device: torch.device) -> dict[str, Tensor]:
    """The terms and their gradients. The caller may be validating, or under autocast, so both are switched off."""
    no_autocast = torch.autocast(device.type, enabled=False)
    with torch.inference_mode(False), torch.enable_grad(), no_autocast, exact_matrix_products():
        terms, predictions = trial()
        total = torch.stack([term.sum() for term in terms.values()]).sum()
        grads = torch.autograd.grad(total, predictions, materialize_grads=True)
    return {name: term.detach() for name, term in terms.items()} | {f"gradient {n}": g for n, g in enumerate(grads)}


def mismatch(found: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> str | None:
    """How two sets of results differ, or None if they agree."""
    if found.keys() != expected.keys():
        return f"only one has {', '.join(sorted(found.keys() ^ expected.keys()))}"
    try:
        for name, values in expected.items():
            if not values.isfinite().all():
                return f"{name} is not finite"
            require_close(name, found[name], values, relative=0, of_largest=_TOLERANCE)
    except FailedError as error:
        return str(error)
    return None


def compare(ours: Trial, stock: Trial, device: torch.device) -> str | None:
    """Runs both, and returns their `mismatch`."""
    with device:
        try:
            expected = results_of(stock, device)
        except Exception as error:  # a user's loss, or that of a later release, may take other arguments
            return f"it raised {error!r}"
        return mismatch(results_of(ours, device), expected)
