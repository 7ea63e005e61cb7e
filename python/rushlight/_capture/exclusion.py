"""What the user has asked to leave to PyTorch: operators, and modules by type or by name."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

import torch

from rushlight._errors import Error

_OPERATORS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)


class ExclusionError(Error, ValueError):
    """An entry of `exclude` names nothing."""


class Exclusion:
    def __init__(self, entries: Iterable[object], root: torch.nn.Module | None) -> None:
        self.operators: set[object] = set()
        self._types: tuple[type, ...] = ()
        self._modules: list[torch.nn.Module] = []
        for entry in entries:
            found = _resolve(entry, root) if isinstance(entry, str) else entry
            if isinstance(found, _OPERATORS):
                self.operators.add(found)
            elif isinstance(found, type) and issubclass(found, torch.nn.Module):
                self._types += (found,)
            elif isinstance(found, torch.nn.Module):
                self._modules.append(found)
            else:
                raise ExclusionError(
                    "exclude takes operators such as torch.ops.aten.sin, module classes and names "
                    f"of submodules, not {entry!r}"
                )

    def has_operator(self, operator: Any) -> bool:
        return operator in self.operators or operator.overloadpacket in self.operators

    def running_module(self, outermost: FrameType | None) -> str | None:
        """The class name of an excluded module whose `forward` is running now, if there is one."""
        for module in running_modules(outermost) if self._types or self._modules else ():
            if isinstance(module, self._types) or any(module is m for m in self._modules):
                return type(module).__name__
        return None


def running_modules(outermost: FrameType | None) -> Iterator[torch.nn.Module]:
    """Those whose `forward` is running, from the innermost. One may come several times."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not outermost:
        code = frame.f_code
        if code.co_name in ("_call_impl", "forward") and code.co_argcount:
            module = frame.f_locals.get(code.co_varnames[0])
            if isinstance(module, torch.nn.Module):
                yield module
        frame = frame.f_back


def _resolve(name: str, root: torch.nn.Module | None) -> object:
    """Find "encoder.layer.0", "aten::sin" or "aten::add.Tensor"."""
    namespace, is_operator, path = name.partition("::")
    try:
        if not is_operator and root is not None:
            return root.get_submodule(name)
        found = getattr(torch.ops, namespace)
        for part in path.split("."):
            found = getattr(found, part)
    except AttributeError:
        raise ExclusionError(f"exclude: there is no operator or submodule {name!r}") from None
    return found
