"""Native graphs as nodes of PyTorch's autograd."""

from rushlight._autograd.segment import Operand, Result, Segment

__all__ = ["Operand", "Result", "Segment"]
