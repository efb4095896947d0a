"""What the patches for transformers' DETRs and for the original repositories share."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._checks import checked_number
from ..core.box_term import BoxTerm
from ..core.kind_check import check_kind
from ..core.roles import query_terms
from ..detection.queries.matcher import Overlap
from ..detection.queries.outputs import in_pixels
from .attach import Attachment, Patch
from .scanner import Scan


class SetLossPatch(Patch):
    replaces_giou: bool
    matcher: BoxTerm | None  # None keeps GIoU
    trusts_source = False
    input_size: Sequence[int] | None = None

    def __init__(self, model: Any, stock: Any) -> None:
        while type(stock) is partial and not (stock.args or stock.keywords):  # as a pickle of a patched model has it
            stock = stock.func
        super().__init__(model, stock)

    @classmethod
    def apply_kinds(
        cls, model: Any, method: str, kinds: tuple[Any, Any, Any], backend: str, trust: bool, mean: Any = None
    ) -> Any:
        """`kinds` has the user's `kind`, `match_with` and settings."""
        term, matcher = query_terms(*kinds)
        chosen = [] if kinds[0] is None else [term.kind.name]
        if matcher:
            check_kind(matcher)
            chosen.append(f"match_with={matcher.kind.name}")
        patch = cls.apply(model, method, term, backend, " and ".join(chosen) or None, mean, trusts_source=trust)
        patch.replaces_giou, patch.matcher, patch.trusts_source = kinds[0] is not None, matcher, trust
        return patch

    def source_edits(self, scan: Callable[[], Scan], trusts_source: bool) -> list[str]:
        edits, found = self.edits("loss", scan), self._scans["loss"]
        if found and found.unknown and not found.replaced and not trusts_source:
            return [*edits, "if you have not edited that code, pass trust_source=True"]
        return list(found.replaced) if found and trusts_source else edits

    def overlaps(self, size: Callable[[], Any], logits: Tensor) -> tuple[Overlap, Overlap]:
        """This step's box loss and matching score. `size` gives that of the images."""
        if not self.chosen:
            return Overlap(), Overlap()
        scheduled = [name for term in (self.term, self.matcher) if term for name in term.scheduled]
        if scheduled and self.model.training and "progress" not in vars(self):
            raise RuntimeError(
                f"{scheduled[0]} has a schedule, but the patch does not know how far training has come. Call "
                "set_progress before each step, or give transformers' Trainer callbacks=[ScheduleCallback()]. "
                "They are in the same package as patch."
            )
        if self.term.running_mean is not None:
            self.term = self.term.with_mean(self.term.running_mean.to(logits.device))
        chosen = in_pixels(Overlap().term, size(), logits, self.model.training and torch.is_grad_enabled())
        terms = self.term if self.replaces_giou else None, self.matcher
        box, match = (chosen._replace(term=self.for_step(t, self.input_size)) if t else Overlap() for t in terms)
        return box, match


def set_progress(patched: nn.Module, progress: float) -> None:
    """Moves each scheduled setting to its value for this point of training. Call it in your own training loop.

    Args:
        patched: a patched model or criterion, or a module that wraps one.
        progress: 0 in the first step, and 1 in the last.
    """
    progress = checked_number("progress", progress, 0, 1)
    attached = (value.ours for part in patched.modules() for value in vars(part).values() if type(value) is Attachment)
    if not (patches := [patch for patch in attached if isinstance(patch, SetLossPatch)]):
        raise ValueError(f"this {type(patched).__name__} is not patched, so it has no schedule. Call patch first.")
    for patch in patches:
        patch.progress = progress
