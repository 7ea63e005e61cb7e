"""What `trace` gives."""

from __future__ import annotations

from collections.abc import Mapping

from rushlight._engine.engine import warn_of_hooks
from rushlight._engine.files import File
from rushlight._engine.lowering import freeze
from rushlight._engine.module import NativeModule
from rushlight._split.sites import Sites


class Traced(NativeModule):
    """A traced function, which runs natively on the live weights of the model that it came from."""

    _sites: Sites  # which `split` reads

    def save(self, path: File, *, metadata: Mapping[str, str] | None = None) -> None:
        """Write an engine file, as `rushlight.lower(self).save` does."""
        warn_of_hooks(self, "the file")
        freeze(*self._contents()).save(path, metadata=metadata)
