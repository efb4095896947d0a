"""The criterion in PyTorch: the oracle for the Triton kernels, and what runs where they cannot."""

from .assignment import assign
from .terms import losses

__all__ = ["assign", "losses"]
