"""Running an FX graph node by node, each call appearing to come from the user's line."""

from __future__ import annotations

import builtins
import functools
import operator
import re
import types
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import fx

from rushlight._backend.higher_order import FUNCTION_APPLY, REPLACEMENTS

_TORCH = f"{Path(torch.__file__).parent}/"
_FRAME = re.compile(r'File "(.+)", line (\d+), in (\S+)')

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

    __slots__ = ("_inputs", "_instructions", "_result")

    def __init__(self, inputs: Sequence[fx.Node], nodes: Iterable[fx.Node], result: Any) -> None:
        self._inputs = inputs
        self._result = result
        self._instructions = [
            _Instruction(node, _function_of(node), _caller_at(places(node)[-1]), [])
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


def placeholders(module: fx.GraphModule) -> list[fx.Node]:
    return list(module.graph.find_nodes(op="placeholder"))


def operations(module: fx.GraphModule) -> list[fx.Node]:
    return [node for node in module.graph.nodes if node.op not in ("placeholder", "output")]


def result_of(module: fx.GraphModule) -> Any:
    return module.graph.output_node().args[0]


def example(node: object) -> Any:
    """What stood for a node's value while Dynamo traced: a fake tensor or a symbolic number."""
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


class Place(NamedTuple):
    file: str = ""
    line: int = 0
    function: str = ""

    def __str__(self) -> str:
        return f"{self.function} ({Path(self.file).name}:{self.line})" if self.file else "forward"


def places(node: fx.Node) -> list[Place]:
    """The calls that led to a node, outermost first. PyTorch's own count if no others do."""
    found = [Place(f, int(line), name) for f, line, name in _FRAME.findall(node.stack_trace or "")]
    return [place for place in found if not place.file.startswith(_TORCH)] or found or [Place()]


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


def _function_of(node: fx.Node) -> Callable[..., Any]:
    target = node.target
    if not isinstance(target, str):
        return REPLACEMENTS.get(target, target)
    if node.op == "call_method":
        return lambda owner, /, *args, **kwargs: getattr(owner, target)(*args, **kwargs)
    found = operator.attrgetter(target)(node.graph.owning_module)
    if node.op == "call_module":
        return found  # type: ignore[no-any-return]
    if isinstance(found, fx.GraphModule) and all(
        user.target in REPLACEMENTS for user in node.users
    ):
        found = Interpreter(placeholders(found), _body(node, found), result_of(found))
    return lambda: found


def _body(reference: fx.Node, module: fx.GraphModule) -> list[fx.Node]:
    """Dynamo wraps a custom Function's two bodies in `no_grad`. Autograd knows better.

    It turns gradients off itself, except in a backward pass that is to be differentiated again.
    """
    nodes = operations(module)
    switches = [node for node in nodes if node.target is torch._C._set_grad_enabled]
    in_function = any(user.target is FUNCTION_APPLY for user in reference.users)
    if in_function and switches and switches[0].args == (False,) and switches[-1].args == (True,):
        return [node for node in nodes if node not in (switches[0], switches[-1])]
    return nodes
