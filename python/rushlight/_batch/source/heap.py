"""Finding what a branch or a loop's body changes among Python's objects, and undoing that.

The recorder knows those that are older than the call. The others are found from the variables.
"""

from __future__ import annotations

import gc
import itertools
import operator
from collections.abc import Iterable, Iterator
from types import CellType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import TYPE_CHECKING, Any

import torch

from rushlight._batch.source.compiling import is_part
from rushlight._batch.source.lists import Counted, Rows
from rushlight._batch.source.markers import UNBOUND, Block, Perhaps
from rushlight._capture import kinds, regions
from rushlight._capture.holders import same_items
from rushlight._capture.signals import Refusal
from rushlight._capture.symbolic import SYMBOLIC_TYPES
from rushlight._capture.wrapper import Wrapper

if TYPE_CHECKING:
    from rushlight._batch.source.session import Session
    from rushlight._capture.traced import Storage


class Variable:
    def __init__(self, cell: CellType, name: str = "") -> None:
        self.holder, self.name = cell, name
        self.is_own = False  # of the function that has the region, which checks all its reads
        self.before = self.get()

    def get(self) -> Any:
        try:
            return self.holder.cell_contents
        except ValueError:
            return UNBOUND

    def put(self, item: Any) -> None:
        if item is UNBOUND:
            del self.holder.cell_contents
        else:
            self.holder.cell_contents = item

    def is_changed(self) -> bool:
        return self.get() is not self.before


class Items:
    """The contents of a list."""

    def __init__(self, holder: list[Any]) -> None:
        self.holder = holder
        self.before = self.get()

    def get(self) -> list[Any]:
        return list(self.holder)

    def put(self, items: list[Any]) -> None:
        self.holder[:] = items

    def is_changed(self) -> bool:
        return not same_items(self.holder, self.before)


Place = Variable | Items


def _parts(item: Any) -> list[Any]:
    kind = type(item)
    if kind is FunctionType:
        return [item.__closure__, item.__defaults__, item.__kwdefaults__]
    if kind is MethodType:
        return [item.__self__, item.__func__]
    if kind in (Block, Perhaps, Rows):
        return [getattr(item, {Block: "rows", Perhaps: "item", Rows: "items"}[kind])]
    if issubclass(kind, dict):
        return [*dict.keys(item), *dict.values(item), *getattr(item, "__dict__", {}).values()]
    if issubclass(kind, (torch.Tensor, type, ModuleType, *SYMBOLIC_TYPES)):
        return []
    if str(kind.__module__).startswith("rushlight."):
        return []
    if kind is GeneratorType:
        return list(item.gi_frame.f_locals.values()) if item.gi_frame else []
    if kind.__dictoffset__:
        getattr(item, "__dict__", None)  # or making it later would look like a change
    return gc.get_referents(item)


def _hidden_state(item: Any) -> object:
    """What its parts do not show."""
    if type(item) is GeneratorType:
        return item.gi_frame and item.gi_frame.f_lasti
    if type(item) is Counted:
        return item.is_spent
    if kinds.is_array(item) or type(item) is bytearray:
        return bytes(item.tobytes() if kinds.is_array(item) else item)
    if type(item) is itertools.count:
        return repr(item)
    return operator.length_hint(item) if isinstance(item, Iterator) else None


def _walk(now: Session, roots: Iterable[Any]) -> Iterator[tuple[Any, list[Any]]]:
    """Each object that the call has made and that can be reached, with its parts."""
    older = now.recorder.reach.sources
    waiting, seen = [*roots, *regions.stored_so_far(now.recorder)], {}
    while waiting:
        item = waiting.pop()
        if id(item) not in seen and not kinds.is_plain(item) and id(item) not in older:
            seen[id(item)] = item
            waiting += (parts := _parts(item))
            yield item, parts


def _variables(now: Session) -> list[Any]:
    return [item for frame in now.frames() for item in frame.f_locals.values()]


class Heap:
    """As it is before a region, whose code is these functions."""

    def __init__(self, now: Session, functions: Iterable[Any]) -> None:
        self._now = now
        self._stored = regions.stored_so_far(now.recorder)
        self._others: list[tuple[Any, list[Any], object]] = []
        self.places: list[Place] = []
        self.named: dict[str, Variable] = {}
        functions = list(functions)
        names = {
            id(cell): name
            for function in functions
            if type(function) is FunctionType and is_part(function.__code__)
            for name, cell in zip(
                function.__code__.co_freevars, function.__closure__ or (), strict=True
            )
        }
        for item, parts in _walk(now, functions):
            if type(item) is CellType:
                self.places.append(variable := Variable(item, names.get(id(item), "")))
                self.named[variable.name] = variable
            elif type(item) is list:
                self.places.append(Items(item))
            elif type(item) not in (tuple, FunctionType, Wrapper):
                self._others.append((item, parts, _hidden_state(item)))
        self.places.sort(key=lambda place: getattr(place, "name", ""))

    def knows(self, item: object) -> bool:
        """Whether an object is older than the region."""
        known = [*(place.holder for place in self.places), *(other[0] for other in self._others)]
        return id(item) in self._now.recorder.reach.sources or any(each is item for each in known)

    def changed(self) -> list[Place]:
        what = self._other_change()
        if what:
            raise Refusal(f"it changes {what} in a branch or a loop that depends on a tensor")
        return [place for place in self.places if place.is_changed()]

    def _other_change(self) -> str | None:
        if not regions.are_same(self._stored, regions.stored_so_far(self._now.recorder)):
            return "an attribute, a global or a container that outlasts the call"
        for item, parts, state in self._others:
            if not same_items(_parts(item), parts) or _hidden_state(item) != state:
                return (
                    "a dict or an attribute" if type(item) is dict else f"a {type(item).__name__}"
                )
        return None

    def restore(self) -> None:
        for place in self.places:
            if place.is_changed():
                place.put(place.before)


def holders_of(now: Session, container: object) -> tuple[int, int]:
    """How many variables of the running functions hold it, and how many other objects."""
    frames = [frame for frame in now.frames() if not is_part(frame.f_code)]
    variables = [item for frame in frames for item in frame.f_locals.values()]
    inside = sum(
        any(part is container for part in parts)
        for item, parts in _walk(now, variables)
        if type(item) not in (CellType, Rows)
    )
    inside += any(item is container for item in regions.stored_so_far(now.recorder))
    return sum(item is container for item in variables), inside


def is_watched(now: Session, iterator: object) -> bool:
    """Whether the function could tell that an iterator has been taken further than it asked."""
    waiting = [iterator]
    while waiting:
        item = waiting.pop()
        if type(item) is GeneratorType and item.gi_frame:
            if not kinds.is_library(item.gi_frame.f_globals.get("__name__")):
                return True
        elif type(item) is tuple or isinstance(item, Iterator):
            waiting += gc.get_referents(item)
        if isinstance(item, Iterator) and any(holders_of(now, item)):
            return True
    return False


def check_readers(now: Session, items: list[Any]) -> None:
    """Before a list comes to hold a block, which only rewritten code knows how to read."""
    need = "a list's length depends on a tensor"
    if holders_of(now, items)[1]:
        raise Refusal(f"{need}, and it is kept in a container or an attribute, not a variable")
    for frame in list(now.frames()):
        if any(item is items for item in frame.f_locals.values()):
            now.rewrites.ensure(now, frame, need)


def check_write(now: Session, storage: Storage) -> None:
    """A region's result is a new tensor, where eager may give the very one that it was given."""
    memories = now.memories.get(storage)
    if memories is None:
        return
    twins = {s for s, m in now.memories.items() if s is not storage and not m.isdisjoint(memories)}
    if twins and (
        any(twin.input for twin in twins)
        or any(
            type(item) is Wrapper and item._traced.storage in twins
            for item, _ in _walk(now, _variables(now))
        )
    ):
        raise Refusal(ALIASED)


ALIASED = (
    "it writes in place to a tensor that, after a branch or a loop, is also another for some "
    "examples; clone it first, or write `a = a + b` for `a += b`"
)
