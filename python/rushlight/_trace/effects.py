"""What a traced function does besides computing, which its trace will not do again."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from rushlight._capture import kinds
from rushlight._capture.holders import ABSENT
from rushlight._capture.signals import Refusal

if TYPE_CHECKING:
    from rushlight._trace.tracer import Tracer

# More changes than this are counted and not named.
_NAMED_MAX = 5


def _is_latch(name: Any, old: Any, new: Any) -> bool:
    """A private note that something has been set up, which is undone along with that."""
    is_first = old is ABSENT or old is None or old is False
    return is_first and str(name).startswith("_") and kinds.is_plain(new)


def _changes(tracer: Tracer) -> Iterator[str]:
    reach = tracer.reach
    for sealed in reach.sealed:
        if sealed.changed():
            if not sealed.is_guarded:  # a generator, whose draw would become a constant
                raise Refusal(f"it {sealed.what}")
            yield sealed.what
    yield from (f"sets {path}" for path in reach.set_variables().values())
    touched, containers = reach.touched()
    for fields in touched:
        for name, new in fields.changes().items():
            is_prepared = (id(fields.target.value), name) in tracer.hooks.prepared
            if not (is_prepared or _is_latch(name, fields.before.get(name, ABSENT), new)):
                yield f"sets {fields.owner if name == 'cell_contents' else f'{fields.owner}{name}'}"
    for contents in containers:
        if contents.changes() is None:
            continue
        owner, _, table = contents.target.path.rpartition(".")
        if table == "_buffers" and (names := contents.assigned_keys()):
            yield from (f"sets the buffer {owner}.{name} (copy_ would be kept)" for name in names)
        else:
            yield f"changes {contents.target.path}"


def warn_of_effects(tracer: Tracer) -> None:
    """Before the changes are undone."""
    changes = list(dict.fromkeys(_changes(tracer)))
    if len(changes) > _NAMED_MAX:
        changes[_NAMED_MAX:] = [f"makes {len(changes) - _NAMED_MAX} more changes"]
    if changes:
        tracer.warn(f"a side effect is left out of the trace: the function {', '.join(changes)}")
    for found in tracer.inputs.by_id.values():
        if found.tensor._backward_hooks and found.node is not None:
            what = f"a backward hook of {found.source.path}"
            tracer.warn(f"{what} is left out of an engine")
