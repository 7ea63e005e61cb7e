"""Tracing a `torch.export.ExportedProgram`, by running its graph on stand-ins."""

from __future__ import annotations

import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from rushlight._backend.interpreter import Interpreter
from rushlight._backend.nodes import higher_order_name, operations, placeholders, places, result_of
from rushlight._capture.inputs import obstacle
from rushlight._engine.spec import TensorSpec
from rushlight._engine.traced import Traced
from rushlight._errors import UnsupportedError
from rushlight._trace.examples import Examples, Varying
from rushlight._trace.objects import unique
from rushlight._trace.shapes import likely_size
from rushlight._trace.trace import trace_examples


def _by_name(name: str) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        return getattr(torch.ops.higher_order, name)(*args)

    return call


def _with_grad_mode(enabled: bool, body: Callable[..., Any], *args: Any) -> Any:
    with torch.set_grad_enabled(enabled):
        return body(*args)


def _with_autocast(
    device: str, dtype: Any, enabled: bool, _caches: Any, body: Callable[..., Any], *args: Any
) -> Any:
    with torch.autocast(device, dtype, enabled):
        return body(*args)


_HIGHER_ORDER: dict[str | None, Callable[..., Any]] = {
    "cond": _by_name("cond"),
    "while_loop": _by_name("while_loop"),
    "invoke_subgraph": lambda body, _identifier, *args: body(*args),
    "wrap_with_set_grad_enabled": _with_grad_mode,
    "wrap_with_autocast": _with_autocast,
}


def trace_exported(program: torch.export.ExportedProgram) -> Traced:
    module = _module_of(program)
    _check_operators(module)
    signature, tree = inspect.signature(module.forward), program.call_spec.in_spec
    inputs = placeholders(module)
    body = Interpreter(inputs, operations(module), result_of(module), _HIGHER_ORDER)
    args, kwargs = tree.unflatten(_examples(program, inputs))

    def forward(*given: Any, **named: Any) -> Any:
        outputs = body(*tree.flatten_up_to((given, named)))
        return pytree.tree_unflatten(outputs, program.call_spec.out_spec)

    forward.__signature__ = signature  # type: ignore[attr-defined]
    return trace_examples(forward, Examples(forward, args, kwargs, None), module)


def _module_of(program: torch.export.ExportedProgram) -> Any:
    """The program as a module that checks its guards with plain Python."""
    module: Any = program.module()
    if guards := getattr(module, "_guards_fn", None):
        inner = guards.forward
        while inner.__closure__:  # these wrappers would switch Dynamo on
            held = [cell.cell_contents for cell in inner.__closure__]
            inner = next(each for each in held if isinstance(each, types.FunctionType))
        code = inner.__code__.replace(co_qualname="the guards", co_filename="ExportedProgram")
        guards.forward = types.FunctionType(code, inner.__globals__)
    return module


def _check_operators(module: fx.GraphModule) -> None:
    for body in module.modules():
        for node in operations(body) if isinstance(body, fx.GraphModule) else ():
            if (name := higher_order_name(node)) and name not in _HIGHER_ORDER:
                raise UnsupportedError(
                    f"the program uses the higher-order operator {name}, in {places(node)[-1]}"
                )


def _examples(program: torch.export.ExportedProgram, inputs: list[fx.Node]) -> list[Any]:
    dims = _Dims(program.range_constraints)
    given = program.example_inputs
    values: list[Any] = (
        program.call_spec.in_spec.flatten_up_to(given) if given else [None] * len(inputs)
    )
    examples: list[Any] = []
    for node, value in zip(inputs, values, strict=True):
        fake = node.meta.get("val")
        if isinstance(fake, torch.SymInt):
            size = dims.of(fake, str(node.target))
            number = value if type(value) is int else likely_size(size)
            examples.append(size if isinstance(size, int) else Varying(number, size))
        elif isinstance(fake, torch.Tensor):
            shape = tuple(dims.of(n, f"{node.target}_{axis}") for axis, n in enumerate(fake.shape))
            is_real = isinstance(value, torch.Tensor) and obstacle(value) is None
            examples.append(Varying(value, shape) if is_real else TensorSpec(shape, fake.dtype))
        else:
            examples.append(fake)
    return examples


class _Dims:
    """The program's symbols, each named for the first axis that has it."""

    def __init__(self, ranges: dict[Any, Any]) -> None:
        self._ranges = ranges
        self._dims: dict[Any, Any] = {}
        self._names: set[str] = set()

    def of(self, size: int | torch.SymInt, name: str) -> Any:
        if isinstance(size, int):
            return size
        expression = size.node.expr
        if not expression.free_symbols:
            return int(expression)
        symbol, *others = expression.free_symbols
        shift, rest = expression.as_coeff_Add()
        scale, root = rest.as_coeff_Mul()
        if others or root != symbol or not (scale.is_Integer and shift.is_Integer):
            return torch.export.Dim.AUTO  # the operators that need the relation then check it
        if symbol not in self._dims:
            self._dims[symbol] = self._new(symbol, name, int(scale), int(shift))
        dim = self._dims[symbol]
        return dim if expression == symbol else dim * int(scale) + int(shift)

    def _new(self, symbol: Any, name: str, scale: int, shift: int) -> Any:
        span = self._ranges.get(symbol)
        least = int(span.lower) if span is not None and span.lower.is_Integer else 0
        most = int(span.upper) if span is not None and span.upper.is_Integer else None
        if least == most:
            return least
        # Export writes 2 for any lower bound below it, and then accepts smaller sizes too.
        least = max(1 if least == 2 else least, -(shift // scale), 0)
        return torch.export.Dim(unique(name, self._names), min=least, max=most)
