"""What `lower` and `load` give."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping

import torch

from rushlight._capture.containers import HOOK_TABLES
from rushlight._engine import files
from rushlight._engine.executable import Executable
from rushlight._engine.module import NativeModule
from rushlight._errors import warn


class Engine(NativeModule):
    """A compiled function over a snapshot of its weights. Those that it writes to are buffers."""

    metadata: dict[str, str]

    def __init__(
        self,
        executable: Executable,
        states: Mapping[str, torch.Tensor],
        metadata: Mapping[str, str],
    ) -> None:
        super().__init__(executable, states)
        vars(self)["metadata"] = dict(metadata)

    def save(self, path: files.File, *, metadata: Mapping[str, str] | None = None) -> None:
        """Write an engine file. A path then holds either the whole of it or what it held before.

        Args:
            path: A path, or a binary file that is open for writing.
            metadata: The user's own entries. By default, those of `self.metadata`.

        """
        warn_of_hooks(self, "the file")
        files.save(self._runner, path, self.metadata if metadata is None else metadata)


@contextlib.contextmanager
def making_states() -> Iterator[None]:
    """They must be ordinary tensors on the CPU, whatever modes the caller is in."""
    with torch.inference_mode(mode=False), torch._C.DisableTorchFunction():
        yield


def warn_of_hooks(module: NativeModule, copy: str) -> None:
    """Those on the parts of a split are traced through, and need no warning."""
    entries = vars(module)
    if entries.get("forward") is not module._runner or any(entries[name] for name in HOOK_TABLES):
        warn(
            f"the hooks of this module are left out of {copy}; to keep their arithmetic, pass the "
            "hooked module to rushlight.trace"
        )
