"""What `trace` gives."""

from __future__ import annotations

from rushlight._engine.module import NativeModule


class Traced(NativeModule):
    """A traced function, which runs natively on the live weights of the model that it came from."""
