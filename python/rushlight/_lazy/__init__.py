"""Lazy tensors: a subclass whose operators are recorded in C, under PyTorch's own autograd."""
