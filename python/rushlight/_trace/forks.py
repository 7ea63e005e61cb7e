"""Dropping the size guards that make no difference.

Code often tests a size and then does the same either way, as in `length > 1 and is_causal`. Such a
test is answered both ways, with no guard. If one graph serves for every mix of answers, it holds
whatever the true answers are.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Collection
from typing import Generic, NamedTuple, Protocol, Self, TypeVar

from rushlight._capture.patches import active_recorder
from rushlight._engine.blueprint import Blueprint
from rushlight._ir import sizes
from rushlight._ir.sizes import Size
from rushlight._trace.likeness import serves_for

# Each test that is dropped doubles the recordings that the next one takes.
_RECORDINGS_MAX = 64


class _Comparable(Protocol):
    @property
    def blueprint(self) -> Blueprint: ...

    def reads_as(self, other: Self, /) -> bool:
        """Whether the two are alike in what their blueprints do not say."""


Recorded = TypeVar("Recorded", bound=_Comparable)


class _Answers:
    def __init__(self, free: Collection[str] = (), reversed_: Collection[str] = ()) -> None:
        self._free = free
        self._reversed = reversed_
        self.guarded: dict[str, None] = {}  # in order
        self.assumed: dict[str, None] = {}  # the conditions under which these answers are true

    def __call__(self, condition: Size, is_relied_on: bool) -> bool:
        if recorder := active_recorder():
            recorder.tape.set_origin(recorder.origins.current())
        if is_relied_on:
            return condition.table.decide(condition.dim)
        text = condition.table.size_to_text(condition.dim)
        if text in self._free:
            answer = bool(sizes.hint(condition)) != (text in self._reversed)
            self.assumed[text if answer else f"!({text})"] = None
            return answer
        self.guarded[text] = None
        return condition.table.decide(condition.dim)


class _Attempt(NamedTuple, Generic[Recorded]):
    reversed: frozenset[str]
    recorded: Recorded
    answers: _Answers

    def serves_for(self, other: _Attempt[Recorded]) -> bool:
        ours, theirs = self.recorded, other.recorded
        return ours.reads_as(theirs) and serves_for(
            ours.blueprint, theirs.blueprint, other.answers.assumed
        )


def with_fewest_guards(record: Callable[[bool], Recorded]) -> Recorded:
    """`record` is told whether it is a repeat."""
    budget = _RECORDINGS_MAX

    def attempt(
        free: list[str], reversed_: frozenset[str], *, is_repeat: bool = True
    ) -> _Attempt[Recorded]:
        nonlocal budget
        budget -= is_repeat
        with sizes.decided_by(answers := _Answers(free, reversed_)):
            return _Attempt(reversed_, record(is_repeat), answers)

    def general_one(free: list[str], test: str, known: frozenset[str]) -> _Attempt[Recorded] | None:
        """`known` is the mix whose graph served for all before this test was free."""
        pair = [attempt(free, known | {test}), attempt(free, known)]
        candidates = [a for a, b in (pair[::-1], pair) if a.serves_for(b)]
        mixes = (itertools.combinations(free, count) for count in range(len(free) + 1))
        for mix in map(frozenset, itertools.chain.from_iterable(mixes)):
            if candidates and mix - {test} != known:
                other = attempt(free, mix)
                candidates = [each for each in candidates if each.serves_for(other)]
        return candidates[0] if candidates else None

    best = attempt([], frozenset(), is_repeat=False)
    free: list[str] = []
    tried: set[str] = set()
    while (test := next((t for t in best.answers.guarded if t not in tried), None)) is not None:
        tried.add(test)
        if budget < 2 ** (len(free) + 1):
            break
        with contextlib.suppress(Exception):  # a false answer may lead to any error
            if found := general_one([test, *free], test, best.reversed):
                free, best = [test, *free], found
                if " == " in test:  # a size that it pinned may have ruled out earlier answers
                    tried.clear()
    return best.recorded
