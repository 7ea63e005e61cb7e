"""Every exception to the comparison with eager, and its reason. The manual shows this table."""

from __future__ import annotations

import dataclasses
import fnmatch
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from conformance.cases import Call, Case
from conformance.ways import PARTS, Outcome

_HUGE = 1e6


def _always(_case: Case, _call: Call, _eager: Outcome) -> bool:
    return True


def _unmasked(outcome: Outcome, _case: Case, _call: Call) -> Outcome:
    return outcome


@dataclass(frozen=True)
class Exemption:
    name: str
    entries: str  # names or patterns, separated by spaces
    reason: str
    instead: str  # what is still compared
    # Takes out of an outcome what is not specified. Eager's and ours both go through it.
    mask: Callable[[Outcome, Case, Call], Outcome] = _unmasked
    applies: Callable[[Case, Call, Outcome], bool] = _always
    # Where eager raises, ours may instead give what this function gives in eager.
    alternative: Callable[..., Any] | None = None


def _blank(items: list[Any]) -> list[Any]:
    return [torch.zeros_like(x) if isinstance(x, torch.Tensor) else x for x in items]


def _without_results(outcome: Outcome, _case: Case, _call: Call) -> Outcome:
    return dataclasses.replace(outcome, results=_blank(outcome.results))


def _with_each_part(outcome: Outcome, change: Callable[[list[Any]], list[Any]]) -> Outcome:
    parts: dict[str, Any] = {part: change(getattr(outcome, part)) for part in PARTS}
    return dataclasses.replace(outcome, **parts)


def _without_values(outcome: Outcome, _case: Case, _call: Call) -> Outcome:
    return _with_each_part(outcome, _blank)


def _is_not_implemented(_case: Case, _call: Call, eager: Outcome) -> bool:
    return "not implemented" in str(eager.error)


def _max_pool_by_indices(*args: Any, **kwargs: Any) -> torch.Tensor:
    return torch.nn.functional.max_pool1d_with_indices(*args, **kwargs)[0]


def _poles(call: Call) -> torch.Tensor:
    x: torch.Tensor = call.args[0].detach().double()
    return (x < 0) & (x == x.floor())


def _bounded_at_poles(outcome: Outcome, _case: Case, call: Call) -> Outcome:
    def bound(items: list[Any]) -> list[Any]:
        return [x.where(~_poles(call), x.clamp(-_HUGE, _HUGE).to(x.dtype)) for x in items]

    return _with_each_part(outcome, bound)


# The position of `dim` among the arguments of each entry that orders a tensor along it.
_ORDERINGS = {
    "argsort": 1,
    "kthvalue": 2,
    "median": 1,
    "mode": 1,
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
        "*",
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
        "poles of trigamma",
        "digamma polygamma.* special.polygamma.*",
        "At a negative integer it is infinite. Eager divides by the rounding error of `sin(pi x)`.",
        "at those elements, values up to a million, and the sign beyond that",
        _bounded_at_poles,
        lambda _case, call, _eager: bool(_poles(call).any()),
    ),
    Exemption(
        "a derivative that PyTorch lacks",
        "floor_divide",
        "Eager's `backward` raises. To find that out, `compile` would have to leave the forward "
        "pass to PyTorch in every model that rounds a quotient down.",
        'everything, with `div(rounding_mode="floor")`',
        applies=_is_not_implemented,
        alternative=functools.partial(torch.div, rounding_mode="floor"),
    ),
    Exemption(
        "a kernel that PyTorch chooses by a tensor's class",
        "nn.functional.max_pool1d",
        "Eager rejects integers, but sends any subclass, such as a lazy tensor, to the form with "
        "indices, which takes them.",
        "everything, with that form",
        applies=_is_not_implemented,
        alternative=_max_pool_by_indices,
    ),
)


def exemptions_for(case: Case, call: Call, eager: Outcome) -> list[Exemption]:
    return [
        exemption
        for exemption in EXEMPTIONS
        if any(fnmatch.fnmatchcase(case.job.entry, name) for name in exemption.entries.split())
        and exemption.applies(case, call, eager)
    ]
