"""Checks one job's cases against eager, in each way, and notes what was left to PyTorch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import rushlight
from conformance.cases import Call, Case, Job, cases_of, is_supported, takes_dense_float32
from conformance.comparison import Rounding, difference
from conformance.exemptions import exemptions_for
from conformance.trees import tensors_in
from conformance.ways import EAGER, WAYS, Outcome, nudged, observe


@dataclass(frozen=True)
class Settings:
    ways: tuple[str, ...]
    seed: int = 0
    limit: int | None = None  # of samples in each job


@dataclass
class Tally:
    """What one job gave in one way."""

    entry: str
    dtype: str
    mode: str
    way: str
    samples: int = 0
    valid: int = 0  # those of a supported dtype, on which eager raises nothing
    native: int = 0  # the valid ones that left nothing to PyTorch
    dense_float32: int = 0  # the valid ones that take such tensors
    left: list[str] = field(default_factory=list)  # the counters that valid ones moved
    exempt: dict[str, int] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)


class _Expectation:
    """What eager makes of one call."""

    def __init__(self, case: Case, call: Call) -> None:
        self.case, self.call = case, call
        self.eager = observe(EAGER, case.function, case, call)
        self.exemptions = exemptions_for(case, call, self.eager)
        self._roundings: dict[int, Rounding] = {}
        self._alternative: _Expectation | None = None
        for exemption in self.exemptions:
            if exemption.alternative and exemption.alternative is not case.function:
                self._alternative = _Expectation(
                    replace(case, function=exemption.alternative), call
                )

    def difference(self, ours: Outcome) -> str | None:
        if self._alternative and not ours.error:
            return self._alternative.difference(ours)
        return difference(self._mask(ours), self._mask(self.eager), self._rounding)

    def _rounding(self, number: int) -> Rounding:
        if number not in self._roundings:
            case, call = self.case, nudged(self.call, number) if number else self.call
            eager = observe(EAGER, case.function, case, call)
            exact = observe(EAGER, case.function, case, call, in_double=True)
            self._roundings[number] = self._mask(eager), self._mask(exact)
        return self._roundings[number]

    def _mask(self, outcome: Outcome) -> Outcome:
        for exemption in self.exemptions:
            outcome = exemption.mask(outcome, self.case, self.call) if outcome.results else outcome
        return outcome


def check_job(job: Job, settings: Settings, begin: Callable[[int, str], str | None]) -> list[Tally]:
    """`begin` is told each sample and way first, and says if it has ended a process before."""
    tallies = [Tally(*job, way) for way in settings.ways]
    for case in cases_of(job, settings.seed, settings.limit):
        expectations: list[_Expectation] = []
        for tally in tallies:
            if WAYS[tally.way].needs_tensors and not tensors_in(tuple(case.calls[0])):
                continue
            tally.samples += 1
            failure = begin(case.index, tally.way)
            if not failure:
                expectations = expectations or [_Expectation(case, call) for call in case.calls]
                rushlight.reset_counters()
                failure = _check(case, tally.way, expectations)
                _count(tally, expectations)
            if failure:
                tally.failures.append(f"#{case.index} ({case.describe()}): {failure}")
    return tallies


def _check(case: Case, way_name: str, expectations: list[_Expectation]) -> str | None:
    way = WAYS[way_name]
    function = way.prepare(case.function)
    for number, expected in enumerate(expectations, 1):
        ours = observe(way, function, case, expected.call)
        if found := expected.difference(ours):
            return f"call {number}, {found}"
    if expected.eager.draws and not ours.error:
        again = observe(way, function, case, expected.call)
        if found := difference(again, ours, lambda _: (Outcome(), Outcome())):
            return f"under the same seed again, {found}"
    return None


def _count(tally: Tally, expectations: list[_Expectation]) -> None:
    case = expectations[0].case
    for name in {exemption.name for each in expectations for exemption in each.exemptions}:
        tally.exempt[name] = tally.exempt.get(name, 0) + 1
    if any(each.eager.error for each in expectations) or not is_supported(case.job):
        return
    left = {name for name in rushlight.counters() if "::" in name or name == "eager_calls"}
    tally.valid += 1
    tally.native += not left
    tally.dense_float32 += takes_dense_float32(case.calls[0])
    tally.left = sorted({*tally.left, *left})
