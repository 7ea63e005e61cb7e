"""A blueprint, but for its graph, as the JSON of an engine file's signature."""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence
from typing import Any

from rushlight import _native
from rushlight._engine.blueprint import Blueprint, Input, Output, Role
from rushlight._engine.convention import Convention
from rushlight._errors import Error, FileError, UnsupportedError

_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RuntimeError)


def to_text(blueprint: Blueprint) -> str:
    hosts = []
    if blueprint.hosts:
        from rushlight._engine.operators import host_to_json

        hosts = list(map(host_to_json, blueprint.hosts))
    python = {
        "convention": blueprint.convention.to_json(),
        "differentiable_inputs": _differentiable(blueprint.inputs),
        "differentiable_outputs": _differentiable(blueprint.outputs),
        "no_gradient": blueprint.no_gradient,
        "training": blueprint.training,
    }
    inputs = [{"name": each.name, "role": each.role} for each in blueprint.inputs]
    outputs = [
        {"name": each.name} | ({} if each.writes is None else {"writes": each.writes})
        for each in blueprint.outputs
    ]
    return _dump({"inputs": inputs, "outputs": outputs, "hosts": hosts, "python": python})


def to_bare_text(blueprint: Blueprint) -> str:
    """One that any graph can be saved with: it says nothing of what the tensors are for."""
    names = [each.name for each in blueprint.inputs]  # which the loaded graph's messages use
    if len(set(names)) < len(names):
        names = [f"input_{n}" for n in range(len(names))]
    inputs = [{"name": name, "role": Role.ARGUMENT} for name in names]
    outputs = [{"name": f"output_{n}"} for n in range(len(blueprint.outputs))]
    hosts = [{"name": host.name} for host in blueprint.hosts]
    return _dump({"inputs": inputs, "outputs": outputs, "hosts": hosts})


def _dump(data: dict[str, Any]) -> str:
    return json.dumps(data, separators=(",", ":"), allow_nan=False)


def _differentiable(ends: Sequence[Input | Output]) -> list[int]:
    return [place for place, each in enumerate(ends) if each.differentiable]


def from_text(text: str, graph: _native.Graph) -> Blueprint:
    """The library has checked the members that C reads. The graph is replaced if out of order."""
    try:
        return _read(json.loads(text), graph)
    except Error:
        raise
    except _MALFORMED as error:
        problem = f"{error} is missing" if isinstance(error, KeyError) else error
        raise FileError(f"the signature is malformed: {problem}") from error


def _read(data: dict[str, Any], graph: _native.Graph) -> Blueprint:
    hosts = _read_hosts(data.get("hosts") or [])
    if data.get("python") is None:
        graph = _put_in_order(data, graph)
        data["python"] = _plain(data)
    python = data["python"]
    marked = set(python["differentiable_inputs"])
    inputs = tuple(
        Input(each["name"], Role(each["role"]), place in marked)
        for place, each in enumerate(data["inputs"])
    )
    marked = set(python["differentiable_outputs"])
    outputs = tuple(
        Output(each["name"], each.get("writes"), place in marked)
        for place, each in enumerate(data["outputs"])
    )
    convention = Convention.from_json(python["convention"])
    count = sum(each.role is Role.ARGUMENT for each in inputs)
    is_in_order = all(each.role is Role.ARGUMENT for each in inputs[:count])
    if not (is_in_order and convention.fits(count, len(outputs))):
        raise ValueError("its parameters and its result do not fit the graph")
    training = None if python["training"] is None else bool(python["training"])
    return Blueprint(
        graph, inputs, outputs, hosts, convention, str(python["no_gradient"]), training
    )


def _read_hosts(entries: list[dict[str, Any]]) -> tuple[Any, ...]:
    if not entries:
        return ()
    if sys.modules.get("torch") is None:
        names = ", ".join(dict.fromkeys(each["name"] for each in entries))
        raise UnsupportedError(f"the engine leaves {names} to PyTorch, which is not installed")
    from rushlight._engine.operators import host_from_json

    return tuple(map(host_from_json, entries))


def _put_in_order(data: dict[str, Any], graph: _native.Graph) -> _native.Graph:
    """A blueprint has its arguments and its results first, and a file need not."""
    inputs, outputs = data["inputs"], data["outputs"]
    taken = sorted(range(len(inputs)), key=lambda n: inputs[n]["role"] != Role.ARGUMENT)
    given = sorted(range(len(outputs)), key=lambda n: outputs[n].get("writes") is not None)
    if taken == sorted(taken) and given == sorted(given):
        return graph
    places = {old: new for new, old in enumerate(taken)}
    data["inputs"] = [inputs[n] for n in taken]
    data["outputs"] = [outputs[n] | {"writes": places.get(outputs[n].get("writes"))} for n in given]
    sources, ends = graph.inputs(), graph.outputs()
    return graph.extract(
        tuple(sources[n][0] for n in taken), tuple(ends[n][0] for n in given), True
    )


def _plain(data: dict[str, Any]) -> dict[str, Any]:
    """Python's member for a file that has none. The graph alone says where gradients flow."""
    names = [each["name"] for each in data["inputs"] if each["role"] == Role.ARGUMENT]
    count = sum(each.get("writes") is None for each in data["outputs"])
    return {
        "convention": Convention.of_tensors(names, count, single=count == 1).to_json(),
        "differentiable_inputs": range(len(names)),
        "differentiable_outputs": range(len(data["outputs"])),
        "no_gradient": "it leaves operators to PyTorch" if data.get("hosts") else "",
        "training": None,
    }
