"""The backend of `torch.compile`, which finds it by its entry point.

Each graph that Dynamo captures is run as a function and recorded like any other.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._C._dynamo import eval_frame

from rushlight._autograd.parts import Rushlight
from rushlight._backend import frozen
from rushlight._backend.graph import CompiledGraph
from rushlight._backend.higher_order import CustomFunction
from rushlight._backend.interpreter import Interpreter
from rushlight._backend.nodes import operations
from rushlight._cache import Cache
from rushlight._compile import compile
from rushlight._errors import ArgumentError
from rushlight._precision.choice import choose

_OPTIONS = ("freeze", "precision", "keep_fp32", "exclude", "fullgraph")

# Each asks Inductor for more speed at the price of a longer wait. Here there is no such choice.
_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


class Backend:
    __name__ = "rushlight"

    def __init__(self) -> None:
        self.graphs: weakref.WeakKeyDictionary[CompiledGraph, None] = weakref.WeakKeyDictionary()

    def __call__(
        self,
        module: fx.GraphModule,
        _examples: Sequence[object],
        *,
        mode: str = "default",
        options: Mapping[str, Any] | None = None,
    ) -> Callable[..., Any]:
        options = dict(options or {})
        _check(mode, options)
        if not operations(module):
            return module
        graph = CompiledGraph(module, options)
        self.graphs[graph] = None
        return graph.run

    def __reduce__(self) -> str:
        return "backend"

    def caches(self) -> list[Cache]:
        return [cache for graph in list(self.graphs) for cache in graph.caches()]

    def reset(self) -> None:
        """Called by `torch.compiler.reset`."""
        self.graphs.clear()
        frozen.forget()


def _check(mode: str, options: Mapping[str, Any]) -> None:
    if mode not in _MODES:
        raise ArgumentError(f"the rushlight backend has no mode {mode!r}")
    for name in options:
        if name not in _OPTIONS:
            raise ArgumentError(
                f"the rushlight backend has no option {name!r}; it takes {', '.join(_OPTIONS)}"
            )
    precision = choose(options.get("precision"), options.get("keep_fp32", ()))
    if precision and (precision.globs or precision.classes):
        raise ArgumentError(
            "the rushlight backend's keep_fp32 takes only modules themselves, such as "
            "model.get_submodule(name), since Dynamo's graphs hold only their weights"
        )
    excluded = compile(torch.clone, **options)._options.exclude  # type: ignore[attr-defined]
    if any(isinstance(entry, type | torch.nn.Module) for entry in excluded):
        raise ArgumentError(
            "the rushlight backend can exclude only operators, since Dynamo's graphs hold no "
            "modules; use torch.compiler.disable on a module"
        )


def _hide_from_dynamo(*functions: Any) -> None:
    """Keep it from compiling these and all that they call. Unlike `disable`, this adds no call."""
    skip = eval_frame._FrameAction.SKIP
    for function in functions:
        strategy = eval_frame._FrameExecStrategy(skip, skip)
        eval_frame.set_code_exec_strategy(function.__code__, strategy)


# Autograd enters Rushlight at these, also when a compiled function calls `backward`.
_hide_from_dynamo(Rushlight.backward, CustomFunction.backward, Interpreter.__call__, Cache.call)

backend = Backend()
