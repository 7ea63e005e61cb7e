"""Dropping the size guards that make no difference.

Code often tests a size and then does the same either way, as in `length > 1 and is_causal`. Such a
test is answered both ways, with no guard. If every mix of answers gives the very same graph, that
graph holds whatever the true answers are.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Collection

from rushlight._capture.patches import active_recorder
from rushlight._errors import Error
from rushlight._ir import sizes
from rushlight._ir.sizes import Size
from rushlight._trace.tracing import Recorded

# Each test that is dropped doubles the recordings that the next one takes.
_RECORDINGS_MAX = 64

_ORIGINS = re.compile(r' at "(?:[^"\\]|\\.)*"')


class _Answers:
    def __init__(self, free: Collection[str] = (), reversed_: Collection[str] = ()) -> None:
        self._free = free
        self._reversed = reversed_
        self.guarded: dict[str, None] = {}  # in order

    def __call__(self, condition: Size, is_relied_on: bool) -> bool:
        if recorder := active_recorder():
            recorder.tape.set_origin(recorder.origins.current())
        if is_relied_on:
            return condition.table.decide(condition.dim)
        text = condition.table.size_to_text(condition.dim)
        if text in self._free:
            return bool(sizes.hint(condition)) != (text in self._reversed)
        self.guarded[text] = None
        return condition.table.decide(condition.dim)


def _outline(recorded: Recorded) -> tuple[object, ...]:
    blueprint = recorded.blueprint
    return (
        _ORIGINS.sub("", blueprint.graph.to_text(False)),
        blueprint.inputs,
        blueprint.outputs,
        [(host.operator, repr(host.arguments), host.results) for host in blueprint.hosts],
        repr(blueprint.convention.result.to_json()),
        blueprint.no_gradient,
    )


def with_fewest_guards(record: Callable[[bool], Recorded]) -> Recorded:
    """`record` is told whether it is a repeat."""

    def attempt(answers: _Answers, *, is_repeat: bool = True) -> Recorded:
        with sizes.decided_by(answers):
            return record(is_repeat)

    answers = _Answers()
    best = attempt(answers, is_repeat=False)
    free: list[str] = []
    tried: set[str] = set()
    budget = _RECORDINGS_MAX
    while (test := next((t for t in answers.guarded if t not in tried), None)) is not None:
        tried.add(test)
        wider = [test, *free]
        if budget < 2 ** len(wider):
            break
        mixes = [mix for n in range(1, len(wider) + 1) for mix in itertools.combinations(wider, n)]
        try:
            budget -= 1
            wanted = _outline(attempt(_Answers(wider, mixes[0])))
            for mix in (*mixes[1:], ())[::-1]:
                budget -= 1
                other = _Answers(wider, mix)
                found = attempt(other)
                if _outline(found) != wanted:
                    raise Error("the answers differ")
                if not mix:
                    natural = found, other
        except Exception:  # noqa: BLE001 - a false answer may lead to any error
            continue
        free, (best, answers) = wider, natural
    return best
