"""Reading Dynamo's graphs, and what it has noted on their nodes."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import fx

_TORCH = f"{Path(torch.__file__).parent}/"
_FRAME = re.compile(r'File "(.+)", line (\d+), in (\S+)')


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


def higher_order_name(node: fx.Node) -> str | None:
    target = node.target
    return target.name() if isinstance(target, torch._ops.HigherOrderOperator) else None
