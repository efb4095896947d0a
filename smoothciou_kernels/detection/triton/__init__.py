"""The criterion as Triton kernels: seven launches forward and backward, and no host sync."""

from .assignment import assign
from .terms import gradients, losses

__all__ = ["assign", "gradients", "losses"]
