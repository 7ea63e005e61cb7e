"""Graphs with a calling convention: running, lowering, saving and loading them."""
