"""How a function of ours sits on someone's model without entering its checkpoints."""

import copy
import logging
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

# Takes any arguments, does nothing, and unpickles with the standard library alone.
_NOTHING = partial(logging.getLogger().log, logging.NOTSET, "")


class Attachment:
    """Calls `ours`. A deep copy of the model keeps it, and a pickle holds `stock` in its place."""

    def __init__(self, ours: Callable[..., Any], stock: Callable[..., Any] = _NOTHING) -> None:
        self.ours, self.stock = ours, stock
        self.warning_when_pickled: str | None = None

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self.ours(*arguments, **options)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Attachment":
        twin = memo[id(self)] = Attachment(_NOTHING)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        if self.warning_when_pickled:
            warnings.warn(self.warning_when_pickled, stacklevel=2)
        return partial, (self.stock,)
