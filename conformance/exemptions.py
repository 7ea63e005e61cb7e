"""Every exception to the comparison with eager, and its reason. The manual shows this table."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from conformance.cases import Call, Case
from conformance.ways import Outcome


def _always(_case: Case, _call: Call, _eager: Outcome) -> bool:
    return True


@dataclass(frozen=True)
class Exemption:
    name: str
    entries: str  # separated by spaces; none stands for all
    reason: str
    instead: str  # what is still compared
    # Takes out of an outcome what is not specified. Eager's and ours both go through it.
    mask: Callable[[Outcome, Call], Outcome]
    applies: Callable[[Case, Call, Outcome], bool] = _always


def _blank(items: list[Any]) -> list[Any]:
    return [torch.zeros_like(x) if isinstance(x, torch.Tensor) else x for x in items]


def _without_results(outcome: Outcome, _call: Call) -> Outcome:
    return dataclasses.replace(outcome, results=_blank(outcome.results))


def _without_values(outcome: Outcome, _call: Call) -> Outcome:
    return dataclasses.replace(
        outcome,
        results=_blank(outcome.results),
        arguments=_blank(outcome.arguments),
        gradients=_blank(outcome.gradients),
    )


EXEMPTIONS = (
    Exemption(
        "uninitialised memory",
        "empty empty_like empty_permuted empty_strided new_empty new_empty_strided",
        "The values are whatever the memory held.",
        "all but the result's values",
        _without_results,
    ),
    Exemption(
        "random draws",
        "",
        "Where eager moves its generator, Rushlight draws other numbers.",
        "all but the values, which must repeat under the same seed",
        _without_values,
        lambda _case, _call, eager: eager.draws,
    ),
)


def exemptions_for(case: Case, call: Call, eager: Outcome) -> list[Exemption]:
    return [
        exemption
        for exemption in EXEMPTIONS
        if (not exemption.entries or case.job.entry in exemption.entries.split())
        and exemption.applies(case, call, eager)
    ]
