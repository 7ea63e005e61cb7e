"""What a traced function returns, as outputs of its graph and a structure around them."""

from __future__ import annotations

from collections import UserDict
from typing import TYPE_CHECKING, Any

import torch

from rushlight._capture import traced
from rushlight._capture.holders import items_of
from rushlight._capture.signals import Refusal
from rushlight._capture.symbolic import SYMBOLIC_TYPES, Real, from_torch
from rushlight._capture.traced import Storage, Traced
from rushlight._engine import constants
from rushlight._engine.blueprint import Output
from rushlight._engine.classes import Class
from rushlight._engine.structure import Alias, Constant, Container, Number, Structure, Tensor
from rushlight._ir.sizes import Int, Shape, Size, hint, known_equal, larger, smaller
from rushlight._ir.values import Value
from rushlight._trace.objects import is_record, unique

if TYPE_CHECKING:
    from rushlight._trace.tracer import Tracer


class Results:
    """Each place of a tensor has an output, for C. Python gets the aliases that eager gives."""

    def __init__(self, tracer: Tracer, arguments: dict[Storage, int]) -> None:
        self._tracer = tracer
        self._names: set[str] = set()
        self._open: list[int] = []
        self._seen: dict[int, Structure] = {}  # by the id of a Traced
        self._bases = {storage: (True, index) for storage, index in arguments.items()}
        self.outputs: list[Output] = []
        self.values: list[Value] = []

    def add(
        self, name: str, value: Value, *, writes: int | None = None, differentiable: bool = False
    ) -> int:
        self.outputs.append(Output(unique(name, self._names), writes, differentiable))
        self.values.append(value)
        return len(self.values) - 1

    def describe(self, value: Any, path: str = "", *, is_attribute: bool = False) -> Structure:
        name = path or "output"
        if isinstance(value, torch.Tensor):
            return self._describe_tensor(self._tracer.trace(value), name, is_attribute)
        if isinstance(value, SYMBOLIC_TYPES):
            number, tape = from_torch(value), self._tracer.tape
            if isinstance(number, Size):
                return Number(self.add(name, tape.scalar(number, torch.int64)))
            if isinstance(number, Real):
                return Number(self.add(name, number.value(tape)))
            return Constant.of(number)
        if isinstance(value, tuple | list | dict) or is_record(value):
            if id(value) in self._open:
                raise Refusal(f"its result contains itself, at {name}")
            self._open.append(id(value))
            described = self._describe_container(value, path)
            self._open.pop()
            return described
        if constants.is_opaque(constants.encode(value)) and not isinstance(value, torch.nn.Module):
            raise Refusal(f"its result holds a {type(value).__name__}, at {name}")
        return Constant.of(value)

    def _describe_container(self, value: Any, path: str) -> Container:
        container = Container(Class.of(type(value)))
        parts: list[tuple[Any, Any]] = []
        if isinstance(value, dict):
            both = items_of(value)
            container.keys = both[::2]
            parts = list(zip(both[::2], both[1::2], strict=True))
            if not all(not constants.is_opaque(constants.encode(k)) for k in container.keys):
                raise Refusal(f"its result has keys that are no plain values, at {path}")
        elif isinstance(value, tuple | list):
            fields = Class.fields_of(type(value))
            parts = list(zip(fields, value, strict=False) if fields else enumerate(value))
            path = path if fields else path or "output"
        prefix = f"{path}." if path else ""
        container.items = [self.describe(part, f"{prefix}{key}") for key, part in parts]
        for key, part in Class.attributes_of(value).items():
            inner = path if isinstance(value, UserDict) and key == "data" else f"{prefix}{key}"
            container.attributes[key] = self.describe(part, inner, is_attribute=bool(parts))
        return container

    def _describe_tensor(self, tensor: Traced, name: str, is_attribute: bool) -> Structure:
        if is_attribute and id(tensor) in self._seen:
            return self._seen[id(tensor)]
        if tensor.foreign or tensor.padding is not None:
            kind = "a nested tensor" if tensor.padding is not None else f"a {tensor.dtype} tensor"
            raise Refusal(f"its result holds {kind}, at {name}")
        tensor.storage.settle_doubts()
        index = self.add(name, tensor.value, differentiable=tensor.needs_grad)
        if id(tensor) not in self._seen:
            base = self._bases.get(tensor.storage)
            steps = _steps(tensor) if base else None
            self._seen[id(tensor)] = (
                Alias(*base, steps) if base and steps is not None else Tensor(index)
            )
            if not tensor.steps:
                self._bases.setdefault(tensor.storage, (False, index))
        return self._seen[id(tensor)]


def _steps(view: Traced) -> list[list[Any]] | None:
    """How to take the view from its base whatever the sizes are, if that can be said."""
    steps: list[list[Any]] = []
    value = view.storage.value
    for step in view.steps:
        before, value = value.shape, step.read(value)
        found: list[Any]
        if isinstance(step, traced.Permute):
            found = ["permute", list(step.axes)]
        elif isinstance(step, traced.Slice):
            found = ["slice", step.axis, *_bounds(step, before[step.axis]), step.step]
        elif isinstance(step, traced.Reshape | traced.Expand):
            sizes = [_relative(size, before) for size in step.shape]
            if isinstance(step, traced.Reshape) and sizes.count(...) == 1:
                sizes[sizes.index(...)] = -1
            found = ["reshape" if isinstance(step, traced.Reshape) else "expand", sizes]
        else:
            found = [...] if isinstance(step, traced.Pick) else ["detach"]
        if ... in found or any(... in part for part in found if isinstance(part, list)):
            return None
        steps.append(found)
    return steps


def _relative(size: Int, shape: Shape) -> Any:
    if isinstance(size, int):
        return size
    return next(([axis] for axis, other in enumerate(shape) if known_equal(size, other)), ...)


def _bounds(step: traced.Slice, size: Int) -> list[Any]:
    def position(place: Int, at_end: Any) -> Any:
        """Python clamps a position to the axis, from either end."""
        ahead, back = hint(place), hint(size) - hint(place)
        if known_equal(place, ahead) or known_equal(place, smaller(ahead, size)):
            return ahead
        if known_equal(place, size - back) or known_equal(place, larger(size - back, 0)):
            return -back if back > 0 else at_end
        return ...

    stop = step.start + step.length * step.step
    return [position(step.start, ...), position(stop, None)]
