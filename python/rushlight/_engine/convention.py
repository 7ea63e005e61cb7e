"""How a call's arguments become a graph's inputs, and its outputs the call's result."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Mapping, Sequence
from inspect import Parameter, Signature
from typing import Any, NamedTuple, TypeAlias

from rushlight._engine import constants, structure
from rushlight._engine.classes import Class
from rushlight._engine.structure import Container, Number, Structure, Tensor
from rushlight._errors import ArgumentError

_KINDS = {kind.name.lower(): kind for kind in inspect._ParameterKind}
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)

# Ways of mixing positions and keywords that are remembered.
_ROUTES_MAX = 64

# For each argument of a call: its position or keyword, what it must be like, and its name.
_Route: TypeAlias = list[tuple[int | str, Structure, str]]


class Formal(NamedTuple):
    """What a parameter was when the function was traced, and its default; None for neither."""

    given: Structure | None
    default: Structure | None


def bind(signature: Signature, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The given arguments by parameter, with an error that lists the parameters."""
    try:
        return signature.bind(*args, **kwargs).arguments
    except TypeError as error:
        names = [p.name for p in signature.parameters.values() if p.kind not in _VARIADIC]
        takes_any = any(p.kind is Parameter.VAR_KEYWORD for p in signature.parameters.values())
        unknown = [key for key in kwargs if key not in names and not takes_any]
        problem = f"there is no parameter {', '.join(map(repr, unknown))}" if unknown else error
        raise ArgumentError(f"{problem}; the parameters are {', '.join(names) or 'none'}") from None


class Convention:
    """It never changes, so copies share it."""

    def __init__(self, signature: Signature, formals: dict[str, Formal], result: Structure) -> None:
        self.signature = signature
        self.formals = formals
        self.result = result
        given = [formal.given for formal in formals.values() if formal.given]
        leaves = [leaf for part in given for leaf in structure.leaves(part)]
        self.argument_count = len(leaves)
        # The places of the arguments that are ints.
        self.numbers = [leaf.index for leaf in leaves if isinstance(leaf, Number)]
        self._routes: dict[tuple[Any, ...], _Route] = {}

    @staticmethod
    def of_tensors(names: Sequence[str], output_count: int, *, single: bool) -> Convention:
        """Tensors in, by position or by name, and a tensor or else a tuple of them out."""
        outputs: list[Structure] = [Tensor(index) for index in range(output_count)]
        result = outputs[0] if single else Container(Class.of(tuple), outputs)
        try:
            signature = Signature([Parameter(n, Parameter.POSITIONAL_OR_KEYWORD) for n in names])
        except ValueError:  # not all are identifiers, or some are repeated
            return Convention.of_tensors(
                [f"input_{index}" for index in range(len(names))], output_count, single=single
            )
        formals = {name: Formal(Tensor(index), None) for index, name in enumerate(names)}
        return Convention(signature, formals, result)

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """The graph's first inputs. Their dtypes and sizes are not checked."""
        try:
            return self._flatten(args, kwargs)
        except ArgumentError as error:
            if len(args) != 1 or not self._is_keywords(args[0]):
                raise
            raise ArgumentError(f"{error}; to pass a mapping's items by name, write **") from None

    def _is_keywords(self, value: Any) -> bool:
        """Whether it is a mapping of arguments, as `trace` takes and a call does not."""
        return isinstance(value, Mapping) and any(
            name in value for name, formal in self.formals.items() if formal.given
        )

    def _flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        route = self._routes.get((len(args), *kwargs))
        if route is None:
            route = self._find_route(len(args), list(kwargs))
        flat: list[Any] = [None] * self.argument_count
        for place, expected, name in route:
            expected.flatten(kwargs[place] if isinstance(place, str) else args[place], name, flat)
        for index in self.numbers:
            flat[index] = _scalar(flat[index], flat)
        return flat

    def build(self, outputs: Sequence[Any], arguments: Sequence[Any]) -> Any:
        return self.result.build(outputs, arguments)

    def _find_route(self, count: int, keywords: list[str]) -> _Route:
        places = bind(self.signature, range(count), {key: key for key in keywords})
        route: _Route = []
        for name, parameter in self.signature.parameters.items():
            formal = self.formals[name]
            if parameter.kind is Parameter.VAR_POSITIONAL:
                route += _route_positions(name, formal.given, places.get(name, ()))
            elif parameter.kind is Parameter.VAR_KEYWORD:
                route += _route_keywords(formal.given, places.get(name, {}))
            elif name in places:
                route.append((places[name], formal.given or _Omitted(formal.default), name))  # type: ignore[arg-type]
            elif formal.given is not None:
                _check_default(name, formal.given, parameter.default)
        if len(self._routes) < _ROUTES_MAX:
            self._routes[(count, *keywords)] = route
        return route

    def to_json(self) -> dict[str, Any]:
        parameters = []
        for name, parameter in self.signature.parameters.items():
            data = {"name": name, "kind": parameter.kind.name.lower()}
            parts = self.formals[name]._asdict().items()
            data |= {key: part.to_json() for key, part in parts if part is not None}
            parameters.append(data | _encode_annotation(parameter.annotation))
        returned = _encode_annotation(self.signature.return_annotation)
        return {"parameters": parameters, "result": self.result.to_json()} | returned

    @staticmethod
    def from_json(data: dict[str, Any]) -> Convention:
        """Malformed data raises LookupError, TypeError, ValueError or AttributeError."""
        parameters, formals = [], {}
        for entry in data["parameters"]:
            parts = (structure.from_json(entry[k]) if k in entry else None for k in Formal._fields)
            formal = formals[entry["name"]] = Formal(*parts)
            default = formal.default.build((), ()) if formal.default else Parameter.empty
            annotation = _decode_annotation(entry)
            kind = _KINDS[entry["kind"]]
            parameters.append(
                Parameter(entry["name"], kind, default=default, annotation=annotation)
            )
        signature = Signature(parameters, return_annotation=_decode_annotation(data))
        return Convention(signature, formals, structure.from_json(data["result"]))

    def fits(self, argument_count: int, output_count: int) -> bool:
        """Whether it fills exactly that many inputs, and reads no more than that many outputs."""
        given = [formal.given for formal in self.formals.values() if formal.given]
        filled = sorted(leaf.index for part in given for leaf in structure.leaves(part))
        return filled == list(range(argument_count)) and all(
            0 <= leaf.index < (argument_count if getattr(leaf, "is_argument", 0) else output_count)
            for leaf in structure.leaves(self.result)
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Convention:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Convention.from_json, (self.to_json(),)


class _Omitted(NamedTuple):
    """An argument that the examples left out, and which may only be given its default."""

    default: Structure | None

    def flatten(self, value: Any, path: str, flat: list[Any]) -> None:
        assert self.default is not None
        try:
            self.default.flatten(value, path, flat)
        except ArgumentError:
            raise ArgumentError(
                f"argument '{path}' was left at its default, {self.default.build((), ())!r}, when "
                "the function was traced; trace again with it among the examples"
            ) from None


def _check_default(name: str, given: Structure, default: Any) -> None:
    try:
        if structure.leaves(given):
            raise ArgumentError
        given.flatten(default, name, [])
    except ArgumentError:
        raise ArgumentError(
            f"argument '{name}' is missing: it was given when the function was traced"
        ) from None


def _route_positions(name: str, given: Structure | None, places: Sequence[int]) -> _Route:
    items = given.items if isinstance(given, Container) else []
    if len(places) != len(items):
        raise ArgumentError(
            f"*{name} has {len(places)} arguments, but had {len(items)} when it was traced"
        )
    return [(place, items[index], f"{name}.{index}") for index, place in enumerate(places)]


def _route_keywords(given: Structure | None, places: Mapping[str, str]) -> _Route:
    items = dict(zip(given.keys, given.items, strict=True)) if isinstance(given, Container) else {}
    for key in [*places, *items]:
        if key not in items:
            raise ArgumentError(f"argument '{key}' was not given when the function was traced")
        if key not in places:
            raise ArgumentError(
                f"argument '{key}' is missing: it was given when the function was traced"
            )
    return [(key, item, key) for key, item in items.items()]


def _scalar(number: int, flat: list[Any]) -> Any:
    """A tensor, unless the other arguments are arrays or there is no PyTorch."""
    torch = sys.modules.get("torch")
    if torch and not any(type(other).__module__ == "numpy" for other in flat):
        return torch.full((), number, dtype=torch.int64)
    import numpy as np

    return np.array(number, dtype=np.int64)


def _encode_annotation(annotation: Any) -> dict[str, Any]:
    if annotation is Parameter.empty:
        return {}
    data = constants.encode(annotation)
    is_opaque = constants.is_opaque(data)
    return {"annotation": {"opaque": inspect.formatannotation(annotation)} if is_opaque else data}


def _decode_annotation(data: dict[str, Any]) -> Any:
    return constants.decode(data["annotation"]) if "annotation" in data else Parameter.empty
