"""One graph for a split whose parts have been replaced or hooked, by tracing it as it is now."""

from __future__ import annotations

from array import array
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from rushlight import _native
from rushlight._capture.patches import active_recorder
from rushlight._engine.blueprint import Blueprint
from rushlight._engine.convention import Convention
from rushlight._engine.weights import hold
from rushlight._errors import UnsupportedError
from rushlight._ir.dtypes import DTYPES
from rushlight._ir.sizes import Size, from_dim, to_dim
from rushlight._trace.examples import Examples, Varying
from rushlight._trace.inlining import made_up
from rushlight._trace.trace import trace_examples
from rushlight._trace.tracer import Tracer

if TYPE_CHECKING:
    from rushlight._split.runner import SplitRunner


def retrace(
    runner: SplitRunner, weights: Mapping[str, Tensor]
) -> tuple[Blueprint, dict[str, Tensor]]:
    """The trace's examples were not kept, so these have their sizes and made-up values.

    `weights` gives their old names to those that it has.
    """
    old = runner.executable.blueprint

    def forward(*arguments: Any) -> Any:
        tracer = active_recorder()
        assert isinstance(tracer, Tracer)
        tracer.has_real_examples = False
        scalars = [
            a if isinstance(a, Tensor) else torch.full((), a, dtype=torch.int64) for a in arguments
        ]
        return runner.record_parts(tracer, scalars)

    owner = torch.nn.Module()
    hold(owner, weights, ())
    is_differentiable = any(each.differentiable for each in old.inputs)
    with torch.inference_mode(False), torch.set_grad_enabled(is_differentiable):
        examples = Examples(forward, _examples(old, runner.entrance.program), None, None)
        examples.leaves = [
            leaf._replace(name=each.name, has_values=False)
            for leaf, each in zip(examples.leaves, old.inputs, strict=False)
        ]
        try:
            new, found = trace_examples(forward, examples, owner)._contents()
        except (RuntimeError, ValueError) as error:
            raise UnsupportedError(
                "the split's replaced or hooked parts could not be traced on made-up values; "
                f"call rushlight.lower(rushlight.trace(split, example_inputs)). The cause: {error}"
            ) from error
    convention = Convention(old.convention.signature, old.convention.formals, new.convention.result)
    return replace(new, convention=convention, training=old.training), found


def _examples(blueprint: Blueprint, program: _native.Program) -> tuple[Varying, ...]:
    graph = blueprint.graph
    numbers = blueprint.convention.numbers
    ints = {n[1][0]: n[2][0] for n in graph.nodes() if n[0] == "bind" and n[1][0] in numbers}
    arguments = graph.inputs()[: blueprint.convention.argument_count]
    return tuple(
        Varying(graph.hint(ints[node]), _dim(graph, program, ints[node]))
        if node in ints
        else Varying(
            made_up(graph, DTYPES[dtype], shape).requires_grad_(each.differentiable),
            [_dim(graph, program, size) for size in shape],
        )
        for (node, dtype, shape), each in zip(arguments, blueprint.inputs, strict=False)
    )


def _dim(graph: _native.Graph, program: _native.Program, dim: int) -> Any:
    """The Dim that the size of an argument was traced with. It is linear in one symbol."""
    size = from_dim(graph, dim) + 0
    if not isinstance(size, Size):
        return None
    count = len(memoryview(graph.hints()).cast("q"))
    shift, at_one = (program.size(dim, bytearray(array("q", [n] * count))) for n in (0, 1))
    scale = at_one - shift
    name, least, most = _native.describe_size(graph, to_dim((size - shift) // scale))
    root = torch.export.Dim(name, min=least, max=most)
    return root if (scale, shift) == (1, 0) else root * scale + shift
