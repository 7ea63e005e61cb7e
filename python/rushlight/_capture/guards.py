"""Sources, which say how a later call finds an object, and the checks that it makes on each.

The checks run in C. A load fills the next register from its subject's:

    constant   the check's object            probe      object()
    item       subject[object], of a dict    call       object(subject)
    index      subject[number]               attribute  the attribute that object names
    namespace  subject.__dict__

A test passes if:

    is, equal  the subject is, or equals and has the type of, the object
    type       its type is the object        length     and it has `number` items
    keys       a dict has these keys         lacks      a dict has gained none of some names
    same       it is register `number`       distinct   no earlier `distinct` saw it
    tensor     it is a CPU tensor of dtype `object`, which goes to slot `number`
    shape      that slot has these sizes and strides, which binds the symbols among them
    holds      the condition on sizes `number` is true
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from rushlight import _native

SIZE_CHECKS = ("shape", "holds")

_PROBLEMS = {
    "item": "is gone",
    "attribute": "is gone",
    "type": "has another type",
    "length": "has another type or length",
    "keys": "has other keys",
    "lacks": "has a new attribute",
    "same": "is no longer the same object as another",
    "distinct": "is now the same object as another",
    "tensor": "has another dtype or device",
    "shape": "has another shape or other strides",
}


class Source:
    """An object that the call can reach, and the register in which the guards hold it."""

    __slots__ = ("is_argument", "is_weight", "path", "register", "value")

    def __init__(self, register: int, path: str, value: Any, *, is_argument: bool) -> None:
        self.register = register
        self.path = path
        self.value = value
        self.is_argument = is_argument
        self.is_weight = False  # registered in a module, as a parameter or a buffer


class Miss(NamedTuple):
    """Why a list of checks failed."""

    kind: str
    path: str

    @property
    def is_of_sizes(self) -> bool:
        return self.kind in SIZE_CHECKS

    def __str__(self) -> str:
        if self.kind == "holds":
            return f"the sizes no longer satisfy {self.path}"
        return f"{self.path} {_PROBLEMS.get(self.kind, 'has changed')}"


class Checks:
    """A list of checks under construction."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args = Source(0, "args", args, is_argument=True)
        self.kwargs = Source(1, "kwargs", kwargs, is_argument=True)
        self._registers = 3
        self._checks: list[tuple[str, int, int, object]] = []
        self._paths: list[str] = []

    def load(
        self, kind: str, parent: Source | None, path: str, value: Any, how: object, number: int = 0
    ) -> Source:
        self._checks.append((kind, parent.register if parent else 0, number, how))
        self._paths.append(path)
        self._registers += 1
        is_argument = parent is not None and parent.is_argument
        return Source(self._registers - 1, path, value, is_argument=is_argument)

    def constant(self, path: str, value: Any) -> Source:
        return self.load("constant", None, path, value, value)

    def call(self, source: Source, function: Callable[[Any], Any]) -> Source:
        return self.load("call", source, source.path, function(source.value), function)

    def attribute(self, source: Source, name: str) -> Source:
        value = object.__getattribute__(source.value, name)
        return self.load("attribute", source, f"{source.path}.{name}", value, name)

    def expect(self, path: str, probe: Callable[[], object]) -> None:
        """Guard that a function of no arguments gives what it gives now."""
        found = self.load("probe", None, path, probe(), probe)
        self.test("equal", found, found.value)

    def test(self, kind: str, source: Source, expected: object = None, number: int = 0) -> None:
        self._checks.append((kind, source.register, number, expected))
        self._paths.append(source.path)

    def finish(self, program: _native.Program | None) -> Guards:
        checks, paths = self._checks, self._paths
        if program is None:
            return Guards(_native.Guards(tuple((*c, 0, 1, False) for c in checks)), checks, paths)
        for condition in program.size_guards():
            checks.append(("holds", 0, condition, None))
            paths.append(program.size_to_text(condition))
        return Guards(_native.Guards(tuple((*c, 0, 1, False) for c in checks), program), checks, paths)


class Guards:
    __slots__ = ("_kinds", "_paths", "match", "native")

    def __init__(
        self, native: _native.Guards, checks: list[tuple[str, int, int, object]], paths: list[str]
    ) -> None:
        self.native = native
        self.match = native.match
        self._kinds = [check[0] for check in checks]
        self._paths = paths

    def miss(self, failed: int) -> Miss:
        return Miss(self._kinds[failed], self._paths[failed])
