"""Deciding which calls PyTorch makes, and dividing the graph around them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from rushlight import _native
from rushlight._capture.hosts import Host, Operand
from rushlight._capture.origins import within
from rushlight._capture.trees import leaves
from rushlight._engine import structure
from rushlight._engine.blueprint import Blueprint
from rushlight._errors import Error, UnsupportedError, warn
from rushlight._split.choice import Choice
from rushlight._split.interpreter import PORTABLE
from rushlight._split.log import GIVES_A_VALUE
from rushlight._split.sites import Site, Sites, Unseen, walk

# What says nothing about which side computes a call.
_LIGHT = frozenset((*PORTABLE, "input", "constant", "result", "host"))
_RANDOM = frozenset(("uniform", "normal"))


@dataclass(slots=True)
class Call:
    """A call that runs whole on one side."""

    site: Site
    reason: str = ""  # why PyTorch makes it, if so
    is_asked: bool = True  # by the user, and not for the sake of a part's size

    @property
    def is_delegated(self) -> bool:
        return bool(self.reason) and self.site.host is None


class Piece(NamedTuple):
    graph: _native.Graph
    on_host: bool
    sources: tuple[int, ...]


class Plan:
    """Slots number the trace's inputs, and then the outputs of each piece in turn."""

    graph: _native.Graph  # of the outputs that Python reads
    pieces: list[Piece]
    slots: dict[int, int]  # by the place of each such output
    homes: tuple[int, ...]  # by node of `graph`

    def __init__(
        self, blueprint: Blueprint, sites: Sites, exclude: Iterable[object], min_block_size: int
    ) -> None:
        self._blueprint, self._sites = blueprint, sites
        self._choice = Choice(exclude, sites)
        self._operators = [node[0] for node in sites.graph.nodes()]
        gradients = [each for each in sites.unseen if each.is_gradient and each.first < each.end]
        self._last_gradient = gradients[-1] if gradients else None
        self.outputs = _outputs_in_use(blueprint)
        self.calls = [call for site in sites.calls for call in self._choose(site, "")]
        self._divide()
        while self._open_leaks() or self._leave_small_pieces(min_block_size):
            self._divide()
        self._warn_of_gaps()

    def _is_light(self, site: Site) -> bool:
        """Whether it only shows a tensor in another way, or checks a value: either side can."""
        is_passive = site.is_view or site.obstacle == GIVES_A_VALUE
        return is_passive and _LIGHT.issuperset(self._operators[site.first : site.end])

    def _choose(self, site: Site, inherited: str) -> list[Call]:
        if site.host is not None:
            return [Call(site, self._blueprint.hosts[site.host].reason)]
        named = self._choice.by_operator(site)
        reason = named or inherited or self._choice.by_module(site)
        is_needless = not named and (self._is_light(site) or site.obstacle == GIVES_A_VALUE)
        if reason and not is_needless and not site.obstacle:
            return [Call(site, reason)]
        parts = [call for part in site.parts for call in self._choose(part, reason)]
        if any(call.reason for call in parts):
            return parts
        if named or (reason and not is_needless and not site.is_view):
            raise _refusal(site, reason, site.obstacle)
        return [Call(site)]

    def delegate(self, outputs: Iterable[int]) -> tuple[_native.Graph, tuple[int, ...]]:
        """The graph of these outputs, with a host node for each call that PyTorch makes."""
        graph = self._sites.graph
        sites = [call.site for call in self.calls if call.is_delegated]
        calls = tuple(
            (s.first, s.end, host, s.name, s.origin or None, s.operands, s.results)
            for host, s in enumerate(sites, len(self._blueprint.hosts))
        )
        marks = tuple(
            node
            for site in (call.site for call in self.calls)
            if site.host is not None and site.is_tracked and not site.is_enclosed
            for node in range(site.first, site.end)
            if self._operators[node] == "detach"
        )
        inputs, ends = ([node[0] for node in nodes] for nodes in (graph.inputs(), graph.outputs()))
        try:
            return graph.delegate(tuple(inputs), tuple(ends[i] for i in outputs), calls, marks)
        except Error as error:
            raise UnsupportedError(
                f"a call cannot be left to PyTorch, since its result does not show a size that is "
                f"needed later: {error}"
            ) from None

    def _divide(self) -> None:
        self._hosts: list[Host] = list(self._blueprint.hosts)
        self._tracked: set[int] = set()  # the hosts that autograd is to record
        for call in self.calls:
            host = len(self._hosts) if call.is_delegated else call.site.host
            if call.is_delegated:
                self._hosts.append(call.site.as_host(call.reason))
            if host is not None and call.site.is_tracked and not call.site.is_enclosed:
                self._tracked.add(host)
        self.graph, self._places = self.delegate(self.outputs)
        self._new_operators = [node[0] for node in self.graph.nodes()]
        self._native = [
            call
            for call in self.calls
            if not (call.reason or call.site.is_enclosed or self._is_light(call.site))
        ]
        spans = tuple((span.start, span.stop) for span in map(self._span, self._native))
        pure = bytes(map(_is_pure, self._hosts))
        pieces, slots, self.homes = self.graph.partition(spans, pure, PORTABLE)
        self.pieces = [Piece(*piece) for piece in pieces]
        self.slots = dict(zip(self.outputs, slots, strict=True))

    def _span(self, call: Call) -> range:
        """Its native nodes. A call that had none may have put a host node just before them."""
        first, end = self._places[call.site.first], self._places[call.site.end]
        while first < end and self._new_operators[first] in ("host", "result"):
            first += 1
        return range(first, end)

    def _leaks(self, call: Call) -> set[str]:
        """What is still computed natively of a call that PyTorch makes.

        A gradient, or a write through a view, may read more than the call's results.
        """
        return {self._new_operators[node] for node in self._span(call)} - _LIGHT

    def _open_leaks(self) -> bool:
        """Leave such a composite's own calls to PyTorch, in its place."""
        calls: list[Call] = []
        is_changed = False
        for call in self.calls:
            if call.is_delegated and call.site.parts and self._leaks(call):
                parts = [c for part in call.site.parts for c in self._choose(part, call.reason)]
                calls += [replace(part, is_asked=call.is_asked) for part in parts]
                is_changed = True
            else:
                calls.append(call)
        self.calls = calls
        return is_changed

    def _leave_small_pieces(self, least: int) -> bool:
        if least == 1:
            return False
        members: dict[int, list[Call]] = defaultdict(list)
        is_claimed = [operator in _LIGHT for operator in self._new_operators]
        for call in self._native:
            span = self._span(call)
            if homes := [self.homes[node] for node in span if self.homes[node] >= 0]:
                members[homes[0]].append(call)
            if self._can_leave(call.site):
                is_claimed[span.start : span.stop] = [True] * len(span)
        stuck = {home for home, is_so in zip(self.homes, is_claimed, strict=True) if not is_so}
        leaving: set[int] = set()
        for home, calls in members.items():
            if home not in stuck and sum(not call.site.is_view for call in calls) < least:
                leaving.update(id(call) for call in calls if self._can_leave(call.site))
        reason = f"in a block of fewer than {least} operators"
        for call in self.calls:
            if id(call) in leaving:
                call.reason, call.is_asked = reason, False
        return bool(leaving)

    def _can_leave(self, site: Site) -> bool:
        """A gradient may read what a call computed on the way, so those before one stay."""
        return not site.obstacle and not self._gradient_after(site)

    def _gradient_after(self, site: Site) -> Unseen | None:
        last = self._last_gradient
        return last if last and site.is_tracked and site.end <= last.first else None

    def _warn_of_gaps(self) -> None:
        gaps: dict[str, None] = {}
        for call in self.calls:
            site, leaks = call.site, self._leaks(call) if call.is_delegated else set()
            if leaks & _RANDOM:
                raise _refusal(site, call.reason, "a gradient reads its random draws")
            if call.is_delegated and (gradient := self._gradient_after(site)):
                gaps[f"{gradient.what}, stays native, though PyTorch runs {site.name}"] = None
            elif leaks and call.is_asked:
                what = f"{site.name}{within(site.origin)}"
                gaps[f"some of {what}, is also computed natively, for a later call"] = None
        for unseen in self._sites.unseen:
            if reason := self._choice.by_module(unseen):
                gaps[f"{unseen.what}, stays native, though it is {reason}"] = None
            elif self._choice.has_operators and not unseen.is_gradient:
                gaps[f"no operator can be excluded inside {unseen.what}"] = None
        for gap in gaps:
            warn(f"exclude: {gap}")

    def rows(self) -> list[tuple[str, tuple[torch.dtype, ...], str]]:
        """Each call's operator, dtypes and reason. An inlined graph shows only its host nodes."""
        rows = [(call.site.name, call.site.dtypes, call.reason) for call in self.calls]
        claimed = {site.host for site in walk(self._sites.calls)}
        for index, host in enumerate(self._blueprint.hosts):
            if index not in claimed:
                operands = [leaf for leaf in leaves(host.arguments) if isinstance(leaf, Operand)]
                dtypes = dict.fromkeys(operand.packing.dtype for operand in operands)
                rows.append((host.name, tuple(dtypes), host.reason))
        return rows

    def no_gradient(self) -> str:
        """Why the parts give no gradient, though PyTorch differentiates the calls that it makes."""
        if not self._blueprint.no_gradient:
            return ""
        closed = {
            barrier
            for call in self.calls
            if call.reason and not call.site.is_enclosed
            for barrier in call.site.barriers
        }
        left = (why for index, why in enumerate(self._sites.barriers) if index not in closed)
        return next((f"the graph lacks the gradient of {why}" for why in left), "")

    def whole(self) -> Blueprint:
        """One graph for all of it, in which host nodes give no gradient."""
        graph, _ = self.delegate(range(len(self._blueprint.outputs)))
        hosts, tracked = self.take_hosts(graph)
        reason = self.no_gradient() or lacking_gradient(hosts, tracked)
        return replace(self._blueprint, graph=graph, hosts=hosts, no_gradient=reason)

    def take_hosts(self, graph: _native.Graph) -> tuple[tuple[Host, ...], frozenset[int]]:
        """Number a new graph's host nodes from 0. Gives their hosts, and those autograd records."""
        used = graph.number_hosts()
        tracked = frozenset(new for new, old in enumerate(used) if old in self._tracked)
        return tuple(self._hosts[old] for old in used), tracked


def lacking_gradient(hosts: Sequence[Host], tracked: Collection[int]) -> str:
    """Why a native run of these hosts has no gradient, if that matters."""
    if not tracked:
        return ""
    return f"the graph lacks the gradient of {hosts[min(tracked)].name}, which is left to PyTorch"


def _outputs_in_use(blueprint: Blueprint) -> list[int]:
    """Python takes a result that aliases an argument or another result from that."""
    read: set[int] = set()
    for leaf in structure.leaves(blueprint.convention.result):
        read |= leaf.outputs_read() if isinstance(leaf, structure.Alias) else {leaf.index}
    return [i for i, out in enumerate(blueprint.outputs) if i in read or out.writes is not None]


def _is_pure(host: Host) -> bool:
    """An operator from outside PyTorch may do anything, and one with no result has an effect."""
    is_random = torch.Tag.nondeterministic_seeded in getattr(host.operator, "tags", ())
    gives_tensors = bool(host.results) and host.results != [None]
    return host.name.startswith("aten::") and gives_tensors and not is_random


def _refusal(site: Site, reason: str, obstacle: str) -> UnsupportedError:
    call = f"{site.name}{within(site.origin)}"
    return UnsupportedError(f"{call}, cannot be left to PyTorch ({reason}): {obstacle}")
