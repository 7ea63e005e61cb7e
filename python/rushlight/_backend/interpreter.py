"""Running an FX graph node by node, each call appearing to come from the user's line."""

from __future__ import annotations

import builtins
import functools
import operator
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from rushlight._backend.higher_order import REPLACEMENTS, body_of
from rushlight._backend.nodes import Place, higher_order_name, placeholders, places, result_of

# Dynamo spells a `with` block as two calls, so an exception between them would leave it open.
_CLOSERS = {
    torch.amp.autocast_mode._enter_autocast: torch.amp.autocast_mode._exit_autocast,
    torch.autograd.grad_mode._enter_inference_mode: torch.autograd.grad_mode._exit_inference_mode,
}

Caller = Callable[[Callable[..., Any], Any, Any], Any]

_call: Caller = lambda function, args, kwargs: function(*args, **kwargs)  # noqa: E731 - one line


class _Instruction(NamedTuple):
    node: fx.Node
    function: Callable[..., Any]
    caller: Caller
    last_uses: list[fx.Node]


class Interpreter:
    """Some nodes of a graph, as a function from the values of `inputs` to those of `result`."""

    __slots__ = ("__wrapped__", "_inputs", "_instructions", "_replacements", "_result")

    def __init__(
        self,
        inputs: Sequence[fx.Node],
        nodes: Iterable[fx.Node],
        result: Any,
        replacements: Mapping[str | None, Callable[..., Any]] = REPLACEMENTS,
    ) -> None:
        self._replacements = replacements  # of higher-order operators, by name
        self.__wrapped__: list[object] = []  # leads a recording to the bodies and modules it uses
        self._inputs = inputs
        self._result = result
        self._instructions = [
            _Instruction(node, self._function_of(node), _caller_at(places(node)[-1]), [])
            for node in nodes
        ]
        needed: set[fx.Node] = set()
        fx.map_arg(result, needed.add)
        for node, _, _, last_uses in reversed(self._instructions):
            last_uses.extend(each for each in (node, *node.all_input_nodes) if each not in needed)
            needed.update(last_uses)

    def __call__(self, *args: Any) -> Any:
        values = dict(zip(self._inputs, args, strict=True))
        look_up = values.__getitem__
        grad_mode = torch.is_grad_enabled()
        open_blocks: list[tuple[Callable[[Any], Any], Any]] = []
        try:
            for node, function, caller, last_uses in self._instructions:
                values[node] = caller(function, *fx.map_arg((node.args, node.kwargs), look_up))
                if node.target in _CLOSERS:
                    open_blocks.append((_CLOSERS[node.target], values[node]))
                elif open_blocks and node.target is open_blocks[-1][0]:
                    open_blocks.pop()
                for dead in last_uses:
                    del values[dead]
        except BaseException:
            for close, block in reversed(open_blocks):
                close(block)
            torch.set_grad_enabled(grad_mode)
            raise
        return fx.map_arg(self._result, look_up)

    def _function_of(self, node: fx.Node) -> Callable[..., Any]:
        target = node.target
        if target in _CHECKS:
            return _CHECKS[target]
        if not isinstance(target, str):
            return self._replacements.get(higher_order_name(node), target)
        if node.op == "call_method":
            return _method(target)
        found: Any = operator.attrgetter(target)(node.graph.owning_module)
        if isinstance(found, fx.GraphModule) and node.op == "get_attr":
            if not all(higher_order_name(user) in self._replacements for user in node.users):
                return lambda: found  # for PyTorch's own operator
            nodes = body_of(found, node)
            found = Interpreter(placeholders(found), nodes, result_of(found), self._replacements)
        self.__wrapped__.append(found)
        return found if node.op == "call_module" else lambda: found


@functools.lru_cache(maxsize=1024)
def _caller_at(place: Place) -> Caller:
    """Calls from a frame at that place, which errors, tracebacks and `explain` then name."""
    if not place.file:
        return _call
    file, line, name = place
    code = _call.__code__.replace(
        co_filename=file, co_firstlineno=line, co_name=name, co_qualname=name
    )
    return types.FunctionType(code, {"__builtins__": builtins})


def _assert(condition: object, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


def _assert_range(size: int, *, min: int | None = None, max: int | None = None) -> None:
    is_within = (min is None or size >= min) and (max is None or size <= max)
    _assert(is_within, "a size is out of its range")


def _assert_metadata(tensor: torch.Tensor, *_sizes: Any, dtype: Any = None, **_rest: Any) -> None:
    _assert(dtype in (None, tensor.dtype), "a tensor has another dtype than when it was exported")


# Spelt in Python, these checks become guards.
_CHECKS: dict[object, Callable[..., None]] = {
    torch.ops.aten._assert_scalar.default: _assert,
    torch.ops.aten._assert_tensor_metadata.default: _assert_metadata,
    torch.ops.aten.sym_constrain_range.default: _assert_range,
    torch.ops.aten.sym_constrain_range_for_size.default: _assert_range,
}


def _method(name: str) -> Callable[..., Any]:
    return lambda owner, /, *args, **kwargs: getattr(owner, name)(*args, **kwargs)
