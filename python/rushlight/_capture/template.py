"""Rebuilding a call's Python results and effects from the outputs of its graph."""

from __future__ import annotations

import copy
import types
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from rushlight import _native
from rushlight._capture import kinds
from rushlight._capture.fallback import packed
from rushlight._capture.holders import ABSENT, Access, container_base, items_of, read_slots, refill
from rushlight._capture.inputs import Input
from rushlight._capture.recorder import Recorder
from rushlight._capture.signals import Refusal
from rushlight._capture.symbolic import SYMBOLIC_TYPES, Real, from_torch
from rushlight._capture.traced import Storage, Traced
from rushlight._capture.wrapper import Wrapper
from rushlight._ir.sizes import Size
from rushlight._ir.values import Value, dims

_UNCHANGING = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType)


class Frame:
    """One call's materials."""

    __slots__ = ("made", "match", "outputs", "size")

    def __init__(self, match: _native.Match, size: Callable[[int], int]) -> None:
        self.match = match
        self.size = size
        self.outputs: list[torch.Tensor] = []
        self.made: dict[int, Any] = {}  # so that an object which appears twice is made once


Build: TypeAlias = Callable[[Frame], Any]


def _constant(value: object) -> Build:
    return lambda _: value


def _register(index: int) -> Build:
    return lambda frame: frame.match[index]


def _once(key: int, build: Build) -> Build:
    def build_once(frame: Frame) -> Any:
        if key not in frame.made:
            frame.made[key] = build(frame)
        return frame.made[key]

    return build_once


class Template:
    """Describes objects of the recorded call, as functions that make their like in a later one.

    Those functions outlive the recording, and so must hold nothing of it.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._builds: dict[int, Build] = {}
        self._kept: list[object] = []  # so that no id is used twice
        # Tensors are settled last, once it is known which of them share a storage.
        self._tensors: defaultdict[Storage, list[tuple[Traced, list[Build]]]] = defaultdict(list)
        self.outputs: list[Value] = []
        self.effects: list[Build] = []
        self.is_first_output = False  # whether the whole result is the graph's output as it comes

    def describe_call(self, result: object) -> Build:
        """Describe the result, and gather the outputs and the effects."""
        build = self._describe(result)
        self._describe_changes()
        self._describe_writes()
        for storage, tensors in self._tensors.items():
            self._settle(storage, tensors)
        if type(result) is Wrapper and not self.effects and _stands_alone(result._traced):
            self.is_first_output = packed(result._traced)[1].is_plain and not result.attributes()
        return build

    def _describe(self, value: Any) -> Build:
        if value is ABSENT or kinds.is_plain(value):
            return _constant(value)
        if id(value) not in self._builds:
            self._kept.append(value)
            source = self._recorder.reach.sources.get(id(value))
            self._builds[id(value)] = (
                _register(source.register) if source else self._describe_new(value)
            )
        return self._builds[id(value)]

    def _describe_new(self, value: Any) -> Build:
        kind = type(value)
        if isinstance(value, torch.Tensor):
            return self._describe_tensor(value)
        if isinstance(value, SYMBOLIC_TYPES):
            number = from_torch(value)
            if isinstance(number, Size):
                dim = number.dim
                return lambda frame: frame.size(dim)
            return _constant(float(number) if isinstance(number, Real) else number)
        if isinstance(value, tuple):
            items = [self._describe(item) for item in value]
            return _once(
                id(value), lambda frame: kinds.rebuild_tuple(kind, [b(frame) for b in items])
            )
        if kind is slice:
            parts = self._describe((value.start, value.stop, value.step))
            return lambda frame: slice(*parts(frame))
        if kind is types.FunctionType and value.__closure__:
            raise Refusal("it returns or stores a closure")
        if isinstance(value, _UNCHANGING) or kinds.is_opaque(kind) or kind is object:
            return _constant(value)
        if kinds.is_array(value) and not value.dtype.hasobject:
            array = value.copy()
            return _once(id(value), lambda _: copy.copy(array))
        if not kinds.is_transparent(kind):
            raise Refusal(f"it returns or stores a {kind.__name__}, which cannot be made again")
        return self._describe_instance(value)

    def _describe_instance(self, value: Any) -> Build:
        """An empty object is made first and then filled, so that it may hold itself."""
        kind, key = type(value), id(value)
        blank = _blank_maker(value)
        items: list[Build] = []
        attributes: list[tuple[str, Build]] = []
        slots: list[tuple[str, Build]] = []

        def build(frame: Frame) -> Any:
            if key in frame.made:
                return frame.made[key]
            made = frame.made[key] = blank()
            if items:
                refill(made, [item(frame) for item in items])
            if attributes:
                entries = object.__getattribute__(made, "__dict__")
                entries.update([(name, item(frame)) for name, item in attributes])
            for name, item in slots:
                object.__setattr__(made, name, item(frame))
            return made

        self._builds[key] = build
        if isinstance(value, kinds.CONTAINERS):
            items += map(self._describe, items_of(value))
        if kind.__dictoffset__:
            entries = object.__getattribute__(value, "__dict__")
            attributes += [(name, self._describe(item)) for name, item in entries.items()]
        filled = read_slots(value, kinds.slot_names(kind))
        slots += [(name, self._describe(item)) for name, item in filled.items()]
        return build

    def _describe_tensor(self, tensor: torch.Tensor) -> Build:
        if type(tensor) is not Wrapper:
            self._recorder.reach.visit(
                source := self._recorder.reach.checks.constant("a captured tensor", tensor),
                replaceable=False,
            )
            return _register(source.register)
        attributes = tensor.attributes()
        if tensor.requires_grad or not all(map(kinds.is_plain, attributes.values())):
            raise Refusal("it returns or stores a tensor that holds objects or needs a gradient")
        traced = self._recorder.trace(tensor)
        settled: list[Build] = []
        self._tensors[traced.storage].append((traced, settled))

        def build(frame: Frame) -> Any:
            made: torch.Tensor = settled[0](frame)
            if attributes:
                made.__dict__.update(attributes)
            return made

        return _once(id(tensor), build)

    def _output(self, traced: Traced) -> Build:
        value, packing = packed(traced)
        index = len(self.outputs)
        self.outputs.append(value)
        if packing.is_plain:
            return lambda frame: frame.outputs[index]
        return lambda frame: packing.unpack(frame.outputs[index])

    def _settle(self, storage: Storage, tensors: Sequence[tuple[Traced, list[Build]]]) -> None:
        storage.settle_doubts()
        first, settled = tensors[0]
        if len(tensors) == 1 and _stands_alone(first):
            settled.append(self._output(first))
            return
        if storage.input is not None:
            base = _register(storage.input.source.register)
        else:
            whole = Traced.new(storage.tape, storage.value, storage.order)
            base = _once(id(storage), self._output(whole))
        for traced, settled in tensors:
            settled.append(
                _view_of(base, dims(traced.shape), dims(traced.strides), dims([traced.offset]))
            )

    def _describe_writes(self) -> None:
        written = [found for found in self._recorder.inputs.by_id.values() if found.written]
        self.effects[:0] = [_commit(found, self._output(found.traced)) for found in written]

    def _describe_changes(self) -> None:
        reach, inputs = self._recorder.reach, self._recorder.inputs
        for sealed in reach.sealed:
            if sealed.changed():
                raise Refusal(f"it {sealed.what}")
        for fields in list(reach.fields):
            for key, value in fields.changes().items():
                self.effects.append(
                    _put(fields.access, fields.target.register, key, self._describe(value))
                )
        for contents in list(reach.contents):
            if (items := contents.changes()) is not None:
                for gone in {id(item) for item in contents.before} - {id(item) for item in items}:
                    if gone in inputs.by_id:
                        inputs.by_id[gone].thaw()
                self.effects.append(
                    _refill(contents.target.register, list(map(self._describe, items)))
                )


def _stands_alone(traced: Traced) -> bool:
    """Whether a tensor, if it is its storage's only result, needs nothing else of that storage."""
    return traced.storage.input is None and traced.is_dense(traced.order)


def _blank_maker(value: Any) -> Callable[[], Any]:
    kind = type(value)
    if not isinstance(value, kinds.CONTAINERS):
        base = types.SimpleNamespace if isinstance(value, types.SimpleNamespace) else object
        return lambda: base.__new__(kind)
    base = defaultdict if isinstance(value, defaultdict) else container_base(value)
    settings = {
        defaultdict: (getattr(value, "default_factory", None),),
        deque: ((), getattr(value, "maxlen", None)),
    }.get(base, ())

    def blank() -> Any:
        made = base.__new__(kind)
        base.__init__(made, *settings)
        return made

    return blank


def _view_of(
    base: Build, shape: Sequence[int], strides: Sequence[int], offset: Sequence[int]
) -> Build:
    def build(frame: Frame) -> torch.Tensor:
        tensor: torch.Tensor = base(frame)
        size = frame.size
        start = tensor.storage_offset() + size(offset[0])
        return tensor.detach().as_strided(list(map(size, shape)), list(map(size, strides)), start)

    return build


def _commit(found: Input, new: Build) -> Build:
    register = found.source.register
    return lambda frame: frame.match[register].detach().copy_(new(frame))  # type: ignore[attr-defined]


def _put(access: Access, register: int, key: str, value: Build) -> Build:
    return lambda frame: access.put(frame.match[register], key, value(frame))


def _refill(register: int, items: Sequence[Build]) -> Build:
    return lambda frame: refill(frame.match[register], [item(frame) for item in items])
