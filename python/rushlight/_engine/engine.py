"""What `lower` and `load` give."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping

import torch

from rushlight._capture.containers import HOOK_TABLES
from rushlight._engine import files
from rushlight._engine.executable import Executable
from rushlight._engine.module import NativeModule
from rushlight._engine.weights import Weights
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


def _is_hooked(module: torch.nn.Module) -> bool:
    entries = vars(module)
    is_wrapped = entries.get("forward") is not entries.get("_runner")
    return is_wrapped or any(entries[table] for table in HOOK_TABLES)


def warn_of_hooks(root: torch.nn.Module, copy: str) -> None:
    hooked = [
        f"'{name}'" if name else "this module"
        for name, module in root.named_modules()
        if _is_hooked(module) and not isinstance(module, Weights)
    ]
    if hooked:
        warn(
            f"the hooks of {', '.join(hooked)} are left out of {copy}; to keep their arithmetic, "
            "pass the hooked module to rushlight.trace"
        )
