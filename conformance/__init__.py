"""Runs PyTorch's own operator tests, the OpInfo database, through Rushlight."""
