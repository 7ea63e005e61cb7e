"""Python values that are no tensors, as JSON. Reading one imports nothing and runs no code."""

from __future__ import annotations

import enum
import reprlib
import sys
import types
from typing import Any

_TORCH_KINDS = ("dtype", "layout", "memory_format")
_NAMED = (type, types.FunctionType, types.BuiltinFunctionType)


class Unavailable:
    """Stands for a value that the file could not hold, or that this process does not have."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return self._text


def name_of(named: Any) -> str:
    return f"{named.__module__}:{named.__qualname__}"


def find(name: str) -> Any:
    """What `name_of` named, if its module has been imported, or else None."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


def encode(value: Any) -> Any:
    """Equal constants give equal data, unless it is "opaque"."""
    kind = type(value)
    if value is None or kind in (bool, str) or (kind is int and abs(value) <= 1 << 53):
        return value
    if kind is int:
        return {"int": hex(value)}
    if kind is float:
        return {"float": repr(value)}
    if kind is complex:
        return {"complex": repr(value)}
    if kind is bytes:
        return {"bytes": value.hex()}
    if kind is tuple or kind in (slice, range):
        parts = value if kind is tuple else (value.start, value.stop, value.step)
        encoded = list(map(encode, parts))
        if not any(map(is_opaque, encoded)):
            return {kind.__name__: encoded}
    return _encode_named(value) or {"opaque": reprlib.repr(value)}


def _encode_named(value: Any) -> dict[str, Any] | None:
    kind = type(value)
    if value is ...:
        return {"ellipsis": None}
    if kind.__module__ == "torch" and kind.__name__ in _TORCH_KINDS:
        return {"torch": str(value).removeprefix("torch.")}
    if name_of(kind) == "torch:device":
        return {"device": str(value)}
    if kind.__module__ == "numpy" and isinstance(value, find("numpy:generic")):
        return {"numpy": [kind.__name__, encode(value.item())]}
    if isinstance(value, enum.Enum):
        return {"enum": [name_of(kind), value.name]}
    if isinstance(value, _NAMED) and "<" not in value.__qualname__:
        return {"named": name_of(value)}
    return None


def is_opaque(data: Any) -> bool:
    return isinstance(data, dict) and "opaque" in data


def decode(data: Any) -> Any:
    if not isinstance(data, dict):
        return data
    ((tag, content),) = data.items()
    match tag:
        case "int":
            return int(content, 16)
        case "float":
            return float(content)
        case "complex":
            return complex(content)
        case "bytes":
            return bytes.fromhex(content)
        case "tuple":
            return tuple(map(decode, content))
        case "slice" | "range":
            return (slice if tag == "slice" else range)(*map(decode, content))
        case "ellipsis":
            return ...
    found = _decode_named(tag, content)
    return Unavailable(str(content)) if found is None else found


def _decode_named(tag: str, content: Any) -> Any:
    match tag:
        case "torch":
            found = find(f"torch:{content}")
            return found if type(found).__name__ in _TORCH_KINDS else None
        case "device":
            device = find("torch:device")
            return device and device(content)
        case "numpy":
            kind, generic = find(f"numpy:{content[0]}"), find("numpy:generic")
            is_scalar = isinstance(kind, type) and issubclass(kind, generic)
            return kind(decode(content[1])) if is_scalar else None
        case "enum":
            kind = find(content[0])
            return kind.__members__.get(content[1]) if isinstance(kind, enum.EnumType) else None
        case "named":
            found = find(content)
            return found if isinstance(found, _NAMED) else None
    return None
