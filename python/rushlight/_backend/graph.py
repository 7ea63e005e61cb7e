"""One of Dynamo's graphs as a compiled function, and the way from its arguments to that one's."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from rushlight._backend import frozen, numbers
from rushlight._backend.higher_order import obstacle
from rushlight._backend.interpreter import Interpreter
from rushlight._backend.nodes import example, operations, placeholders, places, result_of
from rushlight._cache import Cache
from rushlight._capture.patches import is_recording
from rushlight._capture.signals import Refusal
from rushlight._compile import cache_of, compile


class _Variant(NamedTuple):
    """The graph, compiled with some of its inputs frozen. Positions are those of its values."""

    function: Callable[..., Any]
    passed: Sequence[int]
    buffers: Mapping[int, torch.Tensor]  # the frozen ones


class CompiledGraph:
    """A call's *values* are Dynamo's arguments, then the floats that are computed from those."""

    def __init__(self, module: fx.GraphModule, options: Mapping[str, Any]) -> None:
        self._options = options
        inputs, nodes, result = placeholders(module), operations(module), result_of(module)
        self.name = str(places(nodes[0])[0])
        self._refusal = obstacle(module)

        arithmetic = numbers.find_float_arithmetic(inputs, nodes)
        outside = set(arithmetic)
        uses = {n: [user for user in n.users if user not in outside] for n in inputs + arithmetic}
        floats = [node for node in arithmetic if uses[node]]
        self._compute_floats = Interpreter(inputs, arithmetic, floats) if floats else None
        self._nodes = inputs + floats
        position = {node: index for index, node in enumerate(self._nodes)}

        axes = numbers.find_axes(inputs)
        self._sizes = {position[n]: (position[tensor], axis) for n, (tensor, axis) in axes.items()}
        needed = {position[node] for node in self._nodes if uses[node]}
        needed |= {self._sizes[index][0] for index in needed & self._sizes.keys()}
        self._sizes = {index: where for index, where in self._sizes.items() if index in needed}
        needed -= self._sizes.keys()
        self._integers = [i for i in needed if isinstance(self._example(i), torch.SymInt)]
        self._packers: dict[int, Callable[[Any], Any]] = dict.fromkeys(
            self._integers, numbers.carry
        )
        for node in floats:
            if dtype := numbers.tensor_dtype(node, uses[node]):
                self._packers[position[node]] = numbers.Float(dtype)

        self._parameters, self._buffers = (
            [position[node] for node in frozen.find_weights(inputs, result, table)]
            for table in ("_parameters", "_buffers")
        )
        weights = self._parameters + self._buffers
        self._needed = sorted(needed.difference(weights)) + weights

        self._has_one_result = len(result) == 1  # which, bare, comes by the quickest path
        inside = [node for node in nodes if node not in outside]
        self._body = Interpreter(self._nodes, inside, result[0] if self._has_one_result else result)
        self._live = None if options.get("freeze") else self._compile({}, {})

    def run(self, *args: Any) -> Any:
        values = [*args, *self._compute_floats(*args)] if self._compute_floats else list(args)
        for index, pack in self._packers.items():
            values[index] = pack(values[index])
        function, passed, _ = self._live or self._frozen_variant(values)
        result = function(*[values[index] for index in passed])
        return (result,) if self._has_one_result else result

    def caches(self) -> list[Cache]:
        variants = [self._live] if self._live else frozen.every_variant(self)
        return [cache_of(variant.function) for variant in variants]

    def _example(self, index: int) -> Any:
        return example(self._nodes[index])

    def _frozen_variant(self, values: Sequence[Any]) -> _Variant:
        weights = frozen.weights_of([values[index] for index in self._parameters])
        variant: _Variant | None = weights.variants.get(self)
        if variant and all(values[index] is buffer for index, buffer in variant.buffers.items()):
            return variant
        # A buffer that has been replaced is state and no weight, so it stays live.
        before = variant.buffers if variant else {index: values[index] for index in self._buffers}
        buffers = {index: buffer for index, buffer in before.items() if values[index] is buffer}
        aliases = {
            index: weights.alias(values[index], is_buffer=index in buffers)
            for index in (*self._parameters, *buffers)
        }
        variant = weights.variants[self] = self._compile(aliases, buffers)
        cache_of(variant.function).subject.snapshot = weights.snapshot
        return variant

    def _compile(
        self, weights: Mapping[int, torch.Tensor], buffers: Mapping[int, torch.Tensor]
    ) -> _Variant:
        passed = [index for index in self._needed if index not in weights]
        # The recording follows a partial's arguments, and so finds the weights and the bodies.
        function = functools.partial(_Recorded(self, passed), self._body, weights)
        function.__qualname__ = self.name  # type: ignore[attr-defined]
        compiled = compile(function, **self._options)
        self._foretell_sizes(cache_of(compiled), passed)
        return _Variant(compiled, passed, buffers)

    def _foretell_sizes(self, cache: Cache, passed: Sequence[int]) -> None:
        """Make symbolic from the first call what is so to Dynamo, by showing it impossible."""
        learn = functools.partial(cache.subject.lessons.varying, argument=True)
        for slot, index in enumerate(passed):
            tensor = self._example(index)
            if index in self._integers:
                learn(f"args[{slot}][1]", (-1, 0))
            elif isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided:
                layout = (*tensor.shape, *tensor.stride())
                learn(f"args[{slot}]", [n if isinstance(n, int) else -1 for n in layout])


class _Recorded:
    """The function that is compiled. It has no `__dict__`, so a recording looks no further."""

    __slots__ = ("_graph", "_passed")

    def __init__(self, graph: CompiledGraph, passed: Sequence[int]) -> None:
        self._graph = graph
        self._passed = passed

    def __call__(self, body: Interpreter, weights: Mapping[int, torch.Tensor], *args: Any) -> Any:
        graph = self._graph
        if graph._refusal and is_recording():
            raise Refusal(graph._refusal)
        values: dict[int, Any] = {**weights, **dict(zip(self._passed, args, strict=True))}
        for index in graph._integers:
            values[index] = numbers.carried(values[index])
        for index, (tensor, axis) in graph._sizes.items():
            values[index] = values[tensor].shape[axis]
        return body(*map(values.get, range(len(graph._nodes))))
