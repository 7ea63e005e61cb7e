"""What a traced function does besides computing, which its trace will not do again."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from rushlight._capture import kinds
from rushlight._capture.holders import ABSENT, Fields, items_of
from rushlight._capture.signals import Refusal

if TYPE_CHECKING:
    from rushlight._trace.tracer import Tracer

# More changes than this are counted and not named.
_NAMED_MAX = 5


class Effect(NamedTuple):
    what: str  # such as "sets self.count"
    read: Callable[[], list[Any]] = list  # the objects that it replaces, as they are at the time


def _is_latch(name: Any, old: Any, new: Any) -> bool:
    """A private note that something has been set up, which is undone along with that."""
    is_first = old is ABSENT or old is None or old is False
    return is_first and str(name).startswith("_") and kinds.is_plain(new)


def _read_field(fields: Fields, name: str) -> list[Any]:
    return [fields.read().get(name, ABSENT)]


def changes(tracer: Tracer) -> Iterator[Effect]:
    reach = tracer.reach
    for sealed in reach.sealed:
        if sealed.changed():
            if not sealed.is_guarded:  # a generator, whose draw would become a constant
                raise Refusal(f"it {sealed.what}")
            yield Effect(sealed.what)
    yield from (Effect(f"sets {path}") for path in reach.set_variables().values())
    touched, containers = reach.touched()
    for fields in touched:
        for name, new in fields.changes().items():
            is_prepared = (id(fields.target.value), name) in tracer.hooks.prepared
            if not (is_prepared or _is_latch(name, fields.before.get(name, ABSENT), new)):
                path = fields.owner if name == "cell_contents" else f"{fields.owner}{name}"
                yield Effect(f"sets {path}", functools.partial(_read_field, fields, name))
    for contents in containers:
        if contents.changes() is None:
            continue
        read = functools.partial(items_of, contents.target.value)
        owner, _, table = contents.target.path.rpartition(".")
        if table == "_buffers" and (names := contents.assigned_keys()):
            for name in names:
                yield Effect(f"sets the buffer {owner}.{name} (copy_ would be kept)", read)
        else:
            yield Effect(f"changes {contents.target.path}", read)


def warn_of_effects(tracer: Tracer) -> None:
    """Before the changes are undone."""
    made = list(dict.fromkeys(effect.what for effect in changes(tracer)))
    if len(made) > _NAMED_MAX:
        made[_NAMED_MAX:] = [f"makes {len(made) - _NAMED_MAX} more changes"]
    if made:
        tracer.warn(f"a side effect is left out of the trace: the function {', '.join(made)}")
    for found in tracer.inputs.by_id.values():
        if found.tensor._backward_hooks and found.node is not None:
            what = f"a backward hook of {found.source.path}"
            tracer.warn(f"{what} is left out of an engine")
