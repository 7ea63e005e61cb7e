"""Which call of an ATen operator made which nodes of a trace."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from rushlight import _native
from rushlight._capture.hosts import Host


@dataclass(slots=True)
class Site:
    """One call. Its nodes are those from `first` up to `end`."""

    name: str  # such as "aten::add"
    overload: str
    origin: str
    modules: tuple[int, ...]  # those that were running, the outermost first
    dtypes: tuple[torch.dtype, ...] = ()
    first: int = 0
    end: int = 0
    parts: list[Site] = field(default_factory=list)  # the calls that a composite made
    host: int | None = None  # the host node that it became, for want of a native form
    barriers: range = range(0)  # the gaps in the gradient that would close if PyTorch ran it
    is_view: bool = False
    is_tracked: bool = False  # by autograd
    is_enclosed: bool = False  # in a branch or a loop

    # How PyTorch would make the call, in the terms of a Host, or else why it cannot.
    obstacle: str = ""
    operands: tuple[int, ...] = ()
    results: tuple[int, ...] = ()
    arguments: tuple[Any, Any] = ((), {})
    written: tuple[int, ...] = ()
    outcome: tuple[object, ...] = ()
    example: tuple[Any, ...] = ()  # by operand: a tensor's shape, or a number

    @property
    def operator(self) -> Any:
        namespace, _, name = self.name.partition("::")
        return getattr(getattr(getattr(torch.ops, namespace), name), self.overload)

    def as_host(self, reason: str) -> Host:
        results = list(self.outcome)
        return Host(
            self.name, self.operator, self.arguments, self.written, results, reason, self.origin
        )


def walk(sites: list[Site]) -> Iterator[Site]:
    for site in sites:
        yield site
        yield from walk(site.parts)


def class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


@dataclass(slots=True)
class ModuleRecord:
    """A module of the model, or one that ran. It holds names, since not every class pickles."""

    names: list[str]  # in the traced module, where a shared one has several
    classes: tuple[str, ...]  # its own, and then its bases
    has_run: bool = False
    reference: weakref.ref[torch.nn.Module] | None = None

    @property
    def label(self) -> str:
        return self.names[0] if self.names and self.names[0] else self.classes[0].split(".")[-1]

    def __reduce__(self) -> tuple[Any, ...]:
        return ModuleRecord, (self.names, self.classes, self.has_run)


class Unseen(NamedTuple):
    """Nodes that were added all at once, with no call of an operator."""

    what: str  # such as "a gradient, in f (model.py:3)"
    modules: tuple[int, ...]
    first: int
    end: int
    is_gradient: bool


@dataclass(frozen=True)
class Sites:
    """It never changes, so copies share it."""

    # The trace's own graph. Further outputs keep the operands and results of each call.
    graph: _native.Graph
    calls: list[Site]
    modules: list[ModuleRecord]
    barriers: list[str]  # why a gradient cannot pass somewhere
    unseen: list[Unseen]

    def __deepcopy__(self, memo: dict[int, Any]) -> Sites:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        rest = self.calls, self.modules, self.barriers, self.unseen
        return _restore, (self.graph.to_text(False), *rest)


def _restore(text: str, *rest: Any) -> Sites:
    return Sites(_native.parse(text), *rest)
