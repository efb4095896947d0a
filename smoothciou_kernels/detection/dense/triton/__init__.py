"""The criterion as Triton kernels: seven launches forward and backward, and no host sync."""

from .assignment import assign
from .autograd import losses

__all__ = ["assign", "losses"]
