"""`trace`."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch

from rushlight import _errors
from rushlight._capture import modes
from rushlight._capture.environment import lock
from rushlight._capture.lessons import Lessons
from rushlight._capture.patches import is_recording
from rushlight._engine.traced import Traced
from rushlight._errors import ArgumentError, UnsupportedError
from rushlight._function import CompiledFunction
from rushlight._module import state_of
from rushlight._trace.examples import Examples
from rushlight._trace.forks import with_fewest_guards
from rushlight._trace.tracing import Recorded, owner_of, record_trace


def trace(
    model: Callable[..., Any],
    example_inputs: Any = None,
    *,
    example_kwarg_inputs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
) -> Traced:
    """Record a module, a method or a function as one graph, to run, split, lower or save.

    The result is a module with the same signature, which reads the live weights. A call that the
    graph does not cover is an error. The examples and the model are left as they were.

    Args:
        model: What to trace. Its forward hooks are traced with it.
        example_inputs: A tensor, a tuple of positional arguments, or a mapping of arguments by
            name. A `TensorSpec` may stand for any tensor.
        example_kwarg_inputs: Further arguments, by name.
        dynamic_shapes: The sizes that may vary, as `torch.export.export` takes them.

    """
    function = _original(model)
    _check_surroundings(function)
    examples = Examples(function, example_inputs, example_kwarg_inputs, dynamic_shapes)
    lessons = Lessons(dynamic=False)
    with lock:
        recorded = with_fewest_guards(
            lambda is_repeat: record_trace(function, examples, lessons, is_quiet=is_repeat)
        )
    _check_dims(recorded)
    for message in recorded.warnings:
        warnings.warn(message, _errors.Warning, stacklevel=2)
    return Traced(recorded.blueprint, recorded.weights)


def _original(model: Any) -> Callable[..., Any]:
    if not callable(model) or isinstance(model, type):
        raise ArgumentError(f"trace takes a module, a method or a function, not {model!r}")
    if state := state_of(model):
        return state.original
    return model.__wrapped__ if isinstance(model, CompiledFunction) else model  # type: ignore[no-any-return]


def _check_surroundings(function: Callable[..., Any]) -> None:
    if observer := ("another recording" if is_recording() else modes.observer()):
        raise UnsupportedError(f"nothing can be traced while {observer} is active")
    owner = owner_of(function)
    for name, parameter in owner.named_parameters() if owner else ():
        if torch.nn.parameter.is_lazy(parameter):
            raise ArgumentError(f"the lazy parameter {name} has no shape yet; call the model once")


def _check_dims(recorded: Recorded) -> None:
    for name in recorded.symbols.pinned():
        symbol = recorded.symbols.by_name[name]
        guards = recorded.blueprint.graph.guards()
        causes = [
            f"{text}, in {origin}" if origin else text
            for text, origin in guards
            if re.search(rf"\b{re.escape(name)}\b", text)
        ]
        raise ArgumentError(
            f"{symbol.where} cannot be the Dim {name!r}: the function holds for its size of "
            f"{symbol.size} alone, since it needs {'; '.join(causes[-2:]) or 'that'}"
        )
