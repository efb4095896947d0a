"""The losses as formulas of a pair of boxes, which a user's own kind may call. See docs/own-kinds.md."""

from .formulas import *  # noqa: F403  (so that a new kind is named in one place)
from .pair import Pair as Pair
from .registry import REQUIRED as REQUIRED
from .registry import Kind as Kind
from .registry import resolve as resolve
