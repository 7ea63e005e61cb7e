"""Dividing a trace into native parts and parts that PyTorch runs."""
