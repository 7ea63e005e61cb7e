"""Whether one recording computes what another does, at the sizes that the other is for."""

from __future__ import annotations

import re
from collections.abc import Collection
from itertools import compress

from rushlight import _native
from rushlight._engine.blueprint import Blueprint
from rushlight._errors import Error

_ORIGINS = re.compile(r' at "(?:[^"\\]|\\.)*"')
_HINTS = re.compile(r"^(symbol .*) hint \d+", re.MULTILINE)
_DECLARATIONS = re.compile(r"(?:(?:symbol |%\d+ = input ).*\n)*")


def _outline(blueprint: Blueprint) -> tuple[object, ...]:
    return (
        blueprint.inputs,
        blueprint.outputs,
        [(host.operator, repr(host.arguments), host.results) for host in blueprint.hosts],
        repr(blueprint.convention.result.to_json()),
        blueprint.no_gradient,
    )


def _text(blueprint: Blueprint) -> str:
    return _ORIGINS.sub("", blueprint.graph.to_text(False))


def _optimised(blueprint: Blueprint, conditions: Collection[str]) -> str:
    """The graph and its gradients, as the passes leave them when these conditions hold."""
    text = _HINTS.sub(r"\1", _text(blueprint))
    required = "".join(f"require {condition}\n" for condition in conditions)
    graph = _native.parse(_DECLARATIONS.sub(lambda head: head[0] + required, text, count=1))
    inputs, outputs = (
        tuple(node[0] for node in part) for part in (graph.inputs(), graph.outputs())
    )
    sources = tuple(compress(inputs, (each.differentiable for each in blueprint.inputs)))
    ends = tuple(compress(outputs, (each.differentiable for each in blueprint.outputs)))
    gradients = graph.gradients(ends, ends, sources) if ends else ()
    results = (*outputs, *(node[0] for node in gradients if node))
    return graph.compile(inputs, results, True).to_text()


def _can_hold(blueprint: Blueprint, conditions: Collection[str]) -> bool:
    lines = _HINTS.sub(r"\1", blueprint.graph.to_text(True)).splitlines()
    symbols = [line for line in lines if line.startswith("symbol ")]
    try:
        _native.parse("\n".join([*symbols, *(f"require {each}" for each in conditions)]))
    except Error as error:
        return "make it false" not in str(error)
    return True


def serves_for(general: Blueprint, special: Blueprint, conditions: Collection[str]) -> bool:
    """As `x.expand(batch, -1)` does for `x`, under the condition `batch == 1`."""
    if _outline(general) != _outline(special):
        return False
    if _text(general) == _text(special) or not _can_hold(special, conditions):
        return True
    try:
        return _optimised(general, conditions) == _optimised(special, conditions)
    except Error:
        return False
