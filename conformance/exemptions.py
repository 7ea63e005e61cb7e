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
    mask: Callable[[Outcome, Case, Call], Outcome]
    applies: Callable[[Case, Call, Outcome], bool] = _always


def _blank(items: list[Any]) -> list[Any]:
    return [torch.zeros_like(x) if isinstance(x, torch.Tensor) else x for x in items]


def _without_results(outcome: Outcome, _case: Case, _call: Call) -> Outcome:
    return dataclasses.replace(outcome, results=_blank(outcome.results))


def _without_values(outcome: Outcome, _case: Case, _call: Call) -> Outcome:
    return dataclasses.replace(
        outcome,
        results=_blank(outcome.results),
        arguments=_blank(outcome.arguments),
        gradients=_blank(outcome.gradients),
    )


def _lacks_derivative(_case: Case, _call: Call, eager: Outcome) -> bool:
    return "derivative for" in str(eager.error) and "is not implemented" in str(eager.error)


def _without_backward(outcome: Outcome, _case: Case, _call: Call) -> Outcome:
    return dataclasses.replace(outcome, error=None, gradients=[])


# The position of `dim` among the arguments of each entry that orders a tensor along it.
_ORDERINGS = {
    "argsort": 1,
    "kthvalue": 2,
    "median": 1,
    "msort": 1,
    "nanmedian": 1,
    "sort": 1,
    "topk": 2,
}


def _has_open_ties(_case: Case, call: Call, _eager: Outcome) -> bool:
    x = call.args[0].detach()
    return not call.kwargs.get("stable") and x.unique().numel() < x.numel()


def _without_order_of_ties(outcome: Outcome, case: Case, call: Call) -> Outcome:
    x = call.args[0].detach()
    dim = (*call.args[_ORDERINGS[case.job.entry] :], call.kwargs.get("dim", -1))[0]
    results = list(outcome.results)
    if case.job.entry == "argsort" or len(results) == 2:
        indices = results[-1] if results[-1].dim() == x.dim() else results[-1].unsqueeze(dim)
        counts = torch.zeros(x.shape, dtype=torch.int64).scatter(dim, indices, 1, reduce="add")
        results[-1:] = torch.zeros_like(results[-1]), x.gather(dim, indices), counts.max()
    groups = x.unique(return_inverse=True)[1].flatten()
    gradients = [
        groups.bincount(each.flatten().double()).to(each.dtype) if each is not None else None
        for each in outcome.gradients
    ]
    return dataclasses.replace(outcome, results=results, gradients=gradients)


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
    Exemption(
        "order of ties",
        " ".join(_ORDERINGS),
        "Unless a sort is stable, PyTorch does not say which of two equal elements comes first.",
        "the elements that the indices name, each once; gradients summed over equal elements",
        _without_order_of_ties,
        _has_open_ties,
    ),
    Exemption(
        "a derivative that PyTorch lacks",
        "floor_divide",
        "Eager's `backward` raises. `compile` gives zeros, as both do for `div` that rounds down.",
        "the forward pass",
        _without_backward,
        _lacks_derivative,
    ),
)


def exemptions_for(case: Case, call: Call, eager: Outcome) -> list[Exemption]:
    return [
        exemption
        for exemption in EXEMPTIONS
        if (not exemption.entries or case.job.entry in exemption.entries.split())
        and exemption.applies(case, call, eager)
    ]
