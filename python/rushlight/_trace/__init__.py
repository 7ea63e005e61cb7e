"""Tracing: one closed graph from one example of each argument."""
