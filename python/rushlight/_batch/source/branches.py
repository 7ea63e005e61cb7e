"""Recording both ways of a Python branch as an `if` node."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from rushlight._batch.source.forms import Form, Forms, Tree, Unfinished
from rushlight._batch.source.heap import Items, Place
from rushlight._batch.source.numbers import Condition
from rushlight._batch.source.session import Session
from rushlight._batch.source.states import Raised, Site, State, forbid
from rushlight._capture import regions
from rushlight._capture.scopes import Scope
from rushlight._ir.values import Value

Ways = Sequence[Callable[[], Any]]

# By the place that changes, with None for the value that the way returns.
_Outcome = dict[Place | None, Form]


def branch(
    now: Session, condition: Condition, ways: Ways, site: Site, parts: Sequence[Any] = ()
) -> Any:
    """`parts` are the closures of the user's code, if the ways are not those themselves."""
    return _Branch(now, condition, now.aside(State, now, site, parts or ways)).record(ways)


class _Branch:
    def __init__(self, now: Session, condition: Condition, state: State) -> None:
        self._now, self._condition, self._state = now, condition, state
        self._scopes: list[Scope] = []
        self._outcomes: list[_Outcome] = []
        self._withins: list[Forms] = []
        self._joined: _Outcome | None = None
        self._values: list[list[Value]] = []

    def record(self, ways: Ways) -> Any:
        now, raised = self._now, None
        try:
            self._record_both(ways)
            if not now.aside(self._fit):
                now.aside(self._discard)
                self._record_both(ways)
        except Raised as signal:
            raised = signal
        if raised is None:
            return now.aside(self._enclose)
        is_true_barred = not self._scopes
        now.aside(self._discard)
        test = self._condition.value
        now.aside(lambda: forbid(now, ~test if is_true_barred else test, raised))
        return ways[is_true_barred]()

    def _record_both(self, ways: Ways) -> None:
        now, state, condition = self._now, self._state, self._condition
        for way, wanted in zip(ways, (True, False), strict=True):
            try:
                with (
                    regions.recording(now.recorder, condition.value, "", wanted=wanted) as scope,
                    state.running(scope, condition.size),
                ):
                    with state.own_ints(scope):
                        result = way()
                    now.aside(self._end_way, scope, result)
            finally:
                state.heap.restore()
            self._scopes.append(scope)

    def _end_way(self, scope: Scope, result: Any) -> None:
        state, within = self._state, Forms(self._now, scope)
        outcome: _Outcome = {None: within.of(result)}
        for place in state.changed():
            outcome[place] = left = state.describe(within, place, place.get())
            if isinstance(place, Items) and isinstance(left, Tree):
                added = left.children[len(place.before) :]
                if added:
                    within.prepare(added)
        self._outcomes.append(outcome)
        self._withins.append(within)
        if self._joined is not None:  # for the second time, with objects of its own
            self._values.append(self._fitted(within, outcome))

    def _left_in(self, outcome: _Outcome, place: Place | None) -> Form:
        if place is not None and place not in outcome:
            outcome[place] = self._state.describe(Forms(self._now), place, place.before)
        return outcome[place]

    def _fitted(self, within: Forms, outcome: _Outcome) -> list[Value]:
        assert self._joined is not None
        return [
            value
            for place, form in self._joined.items()
            for value in within.values(self._left_in(outcome, place), form)
        ]

    def _join(self) -> _Outcome:
        first, second = self._outcomes
        return {
            place: self._state.join(
                place, self._left_in(first, place), self._left_in(second, place)
            )
            for place in first | second
        }

    def _fit(self) -> bool:
        self._joined = self._join()
        try:
            self._values = list(map(self._fitted, self._withins, self._outcomes))
        except Unfinished:
            return False
        return True

    def _discard(self) -> None:
        for scope in reversed(self._scopes):
            scope.discard()
        self._scopes, self._outcomes, self._withins = [], [], []

    def _enclose(self) -> Any:
        assert self._joined is not None
        now, state = self._now, self._state
        results = iter(regions.enclose_branch(now.tape, self._scopes, self._values))
        outside, returned = Forms(now), None
        for place, form in self._joined.items():
            item = outside.build(form, results)
            if place is None:
                returned = item
            else:
                state.settle(place, item)
        state.forget_dead()
        return returned
