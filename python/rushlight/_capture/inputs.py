"""The tensors that exist before the call: arguments, weights, and any others that it reaches."""

from __future__ import annotations

from typing import Any

import torch

from rushlight import _native
from rushlight._capture import strides as layouts
from rushlight._capture.guards import Checks, Source
from rushlight._capture.holders import items_of, same_items
from rushlight._capture.signals import Refusal, Restart
from rushlight._capture.snapshot import Snapshot
from rushlight._capture.tape import Tape
from rushlight._capture.traced import Storage, Traced
from rushlight._capture.wrapper import Wrapper
from rushlight._ir.dtypes import CODES
from rushlight._ir.sizes import Shape, is_static
from rushlight._ir.values import Value, dims


def obstacle(tensor: torch.Tensor) -> str | None:
    """What keeps a graph from standing in for operators on this tensor, whatever its dtype."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return f"a {type(tensor).__name__}"
    if not tensor.is_cpu:
        return f"a tensor on the device {tensor.device}"
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        return "a sparse, nested or quantised tensor"
    if not torch._C._has_storage(tensor) or torch._is_functional_tensor(tensor):
        return "a tensor without storage"
    if tensor.dim() >= _native.RANK_MAX:
        return f"a tensor of {tensor.dim()} axes"
    return None


def is_native(tensor: torch.Tensor) -> bool:
    """Whether native code can read the tensor where it lies."""
    return obstacle(tensor) is None and tensor.dtype in CODES and not tensor.is_neg()


def _outline(tensor: torch.Tensor) -> tuple[object, ...]:
    """The guard on a tensor that native code does not read."""
    if obstacle(tensor):
        shape = None if tensor.is_nested else tensor.shape
        return obstacle(tensor), tensor.dtype, shape
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.is_neg()


class Input:
    def __init__(
        self, source: Source, tape: Tape, snapshot: Snapshot | None, *, varies: bool
    ) -> None:
        self.source = source
        self.tensor: torch.Tensor = source.value
        self.requires_grad = self.tensor.requires_grad
        self.native = is_native(self.tensor)
        self.snapshot = snapshot if self.native else None  # set if it is frozen
        self.wrapper: Wrapper | None = None
        self.node: Value | None = None
        self.written = False
        self.attributes = dict(vars(self.tensor))
        self.shape, self.strides = self._layout(tape, varies=varies and self.native)
        storage = Storage(tape, None, layouts.order_of(self.shape, self.strides))
        storage.input = self
        self.traced = Traced(storage, self.tensor.dtype, self.shape, self.strides)

    def _layout(self, tape: Tape, *, varies: bool) -> tuple[Shape, Shape]:
        sizes, steps = tuple(self.tensor.shape), self.tensor.stride()
        if not varies:
            return sizes, steps
        varying = tape.lessons.varying(
            self.source.path, sizes + steps, argument=self.source.is_argument
        )
        if not any(varying) or 0 in sizes:
            return sizes, steps
        shape = tuple(tape.symbol(n, 1) if varying[axis] else n for axis, n in enumerate(sizes))
        order = layouts.order_of(sizes, steps)
        if layouts.is_dense(sizes, steps, order):
            return shape, layouts.dense_strides(shape, order)
        return shape, tuple(
            tape.symbol(step, 0) if varying[axis] and step > 1 else step
            for axis, step in enumerate(steps, len(sizes))
        )

    def read(self) -> Value:
        tape = self.traced.tape
        if not self.native:
            raise Refusal(
                f"native code cannot read {self.source.path}, of dtype {self.tensor.dtype}"
            )
        if self.snapshot is not None:
            return tape.constant(self.snapshot.blob(self.tensor))
        self.node = tape.input(self.tensor.dtype, self.shape, self.source.path)
        tape.given[self.node.id] = self.tensor
        return self.node

    def prepare_write(self) -> None:
        self.thaw()
        if not self.native or any(
            size > 1 and step == 0
            for size, step in zip(self.tensor.shape, self.tensor.stride(), strict=True)
        ):
            raise Refusal(
                f"it writes to {self.source.path}, which is expanded or of an unusual dtype"
            )
        self.written = True

    def thaw(self) -> None:
        """Start again with this weight live, if it is frozen: the function changes it."""
        if self.snapshot is not None:
            self.traced.tape.lessons.changed_weights.add(self.source.path)
            raise Restart

    def describe(self, program: _native.Program) -> str:
        sizes = ", ".join(map(program.size_to_text, dims(self.shape)))
        return f"{self.source.path}: {str(self.tensor.dtype).removeprefix('torch.')}[{sizes}]"

    def pin(self) -> None:
        """Guard on exact sizes, because Python may have seen those of the real tensor."""
        for size in self.shape + self.strides:
            int(size)


class Inputs:
    def __init__(self, checks: Checks, tape: Tape, snapshot: Snapshot | None) -> None:
        self._checks = checks
        self._tape = tape
        self._snapshot = snapshot
        self.by_id: dict[int, Input] = {}
        self.unusable: dict[int, Source] = {}

    def meet(self, source: Source, replaceable: bool) -> Any:
        """Take in a tensor that the call can reach. Returns what the function should see.

        Arguments are replaced, so that code which goes around PyTorch's dispatcher to their data
        fails instead of leaving one call's values in the graph. So is a tensor whose sizes vary.
        """
        tensor = source.value
        if obstacle(tensor):
            self.unusable[id(tensor)] = source
            return tensor
        replaceable &= type(tensor) is torch.Tensor
        found = self.by_id.get(id(tensor))
        if found is None:
            is_weight = source.is_weight or isinstance(tensor, torch.nn.Parameter)
            frozen = (
                self._snapshot is not None
                and is_weight
                and not source.is_argument
                and source.path not in self._tape.lessons.changed_weights
            )
            snapshot = self._snapshot if frozen else None
            found = Input(source, self._tape, snapshot, varies=replaceable and not frozen)
            self.by_id[id(tensor)] = found
            if replaceable and (source.is_argument or not is_static(found.shape + found.strides)):
                found.wrapper = Wrapper.of(found.traced, requires_grad=found.requires_grad)
                vars(found.wrapper).update(found.attributes)
        if not replaceable:
            found.pin()
        return tensor if found.wrapper is None or not replaceable else found.wrapper

    def check_unchanged(self) -> None:
        written = [found.tensor for found in self.by_id.values() if found.written]
        for found in self.by_id.values():
            if any(torch._C._is_alias_of(found.tensor, other) for other in written):  # type: ignore[attr-defined]
                found.thaw()
            seen = found.tensor if found.wrapper is None else found.wrapper
            if seen.requires_grad != found.requires_grad:
                raise Refusal(f"it changes whether {found.source.path} requires a gradient")
            now = found.attributes if found.wrapper is None else found.wrapper.attributes()
            if not same_items(items_of(now), items_of(found.attributes)):
                raise Refusal(f"it sets an attribute of the tensor {found.source.path}")

    def restore(self) -> None:
        for found in self.by_id.values():
            if found.tensor.requires_grad != found.requires_grad:
                found.tensor.requires_grad = found.requires_grad
            found.wrapper = None

    def in_slot_order(self) -> list[Input]:
        """The live tensors that native code can read: first those that are the graph's inputs."""
        live = [found for found in self.by_id.values() if found.native and found.snapshot is None]
        return sorted(live, key=lambda found: found.node is None)

    def guard(self, *, gradients: bool, shapes: bool) -> None:
        checks = self._checks
        outlined = [found.source for found in self.by_id.values() if not found.native]
        for source in (*outlined, *self.unusable.values()):
            outline = _outline if shapes else obstacle
            found = checks.call(source, outline)
            checks.test("equal", found, found.value)
        for weight in self.by_id.values():
            if weight.snapshot is not None:
                checks.test("is", weight.source, weight.tensor)
            elif gradients:
                path = f"{weight.source.path}.requires_grad"
                flag = checks.load("attribute", weight.source, path, None, "requires_grad")
                checks.test("is", flag, weight.requires_grad)
        slots = self.in_slot_order()
        for slot, live in enumerate(slots):
            checks.test("tensor", live.source, CODES[live.tensor.dtype], slot)
            if live.source.is_argument:
                negated = checks.load(
                    "call", live.source, live.source.path, False, torch.Tensor.is_neg
                )
                checks.test("is", negated, False)
        for slot, live in enumerate(slots if shapes else ()):
            checks.test("shape", live.source, dims(live.shape + live.strides), slot)
