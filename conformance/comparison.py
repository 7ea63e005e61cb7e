"""Whether an outcome is eager's."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.testing._comparison import default_tolerances

from conformance.trees import tensors_in
from conformance.ways import PARTS, Outcome

# Where rounding hides the answer, an element may lie this many times as far from the float64 result
# as eager's worst element does. Eager may be right by luck, so it is also tried on nearby inputs.
ERROR_MULTIPLE = 4
NEIGHBOURS = 16

# Eager's outcome, and the same in float64.
Rounding = tuple[Outcome, Outcome]


def difference(ours: Outcome, eager: Outcome, rounding: Callable[[int], Rounding]) -> str | None:
    """The first way in which ours differs. `rounding` is of the call at 0, then of neighbours."""
    if eager.error or ours.error:
        return _error_difference(ours.error, eager.error)
    for trait in ("structure", "aliases", "requires_grad"):
        if getattr(ours, trait) != getattr(eager, trait):
            return f"{trait}: {getattr(ours, trait)}, but eager has {getattr(eager, trait)}"

    def pick(part: str, index: int, number: int) -> list[torch.Tensor]:
        items = (getattr(outcome, part)[index : index + 1] for outcome in rounding(number))
        return [_comparable(tensor).double() for tensor in tensors_in(list(items))]

    for part in PARTS:
        pairs = zip(getattr(ours, part), getattr(eager, part), strict=True)
        for index, (actual, expected) in enumerate(pairs):
            if found := _leaf_difference(actual, expected, functools.partial(pick, part, index)):
                return f"{part}[{index}]: {found}"
    return None


def _error_difference(ours: Exception | None, eager: Exception | None) -> str | None:
    if eager is not None and isinstance(ours, type(eager)):
        return None
    return f"{_summary(ours)}, but in eager {_summary(eager)}"


def _summary(error: Exception | None) -> str:
    return f"{type(error).__name__} ({' '.join(str(error).split())[:160]})" if error else "no error"


def _leaf_difference(
    actual: Any, expected: Any, rounding: Callable[[int], list[torch.Tensor]]
) -> str | None:
    if not (isinstance(actual, torch.Tensor) and isinstance(expected, torch.Tensor)):
        is_same = type(actual) is type(expected) and repr(actual) == repr(expected)
        return None if is_same else f"{_brief(actual)}, but eager has {_brief(expected)}"
    for trait in ("dtype", "shape", "layout", "device"):
        if getattr(actual, trait) != getattr(expected, trait):
            return f"{trait} {getattr(actual, trait)}, but eager has {getattr(expected, trait)}"
    if expected.is_meta or _is_plainly_equal(actual, expected):
        return None
    rtol, atol = default_tolerances(expected.dtype)
    actual, expected = _comparable(actual), _comparable(expected)
    if not expected.is_floating_point():
        wrong = actual != expected
        return _describe(actual, expected, wrong) if wrong.any() else None
    wrong = ~torch.isclose(actual, expected, rtol, atol, equal_nan=True)
    reference = None
    for number in range(1 + NEIGHBOURS):
        if not wrong.any():
            break
        pair = rounding(number)
        if [tensor.shape for tensor in pair] != [expected.shape] * 2:
            continue
        reference = reference if number else pair[1]
        if reference is not None:
            error = (pair[0] - pair[1]).nan_to_num(0, 0, 0).abs().max().item()
            is_near = torch.isclose(actual, reference, rtol, atol + ERROR_MULTIPLE * error)
            is_undefined = actual.isnan() & reference.isnan()
            wrong &= ~((is_near | is_undefined) & expected.isfinite())
    return _describe(actual, expected, wrong, reference) if wrong.any() else None


def _is_plainly_equal(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    is_plain = expected.layout == torch.strided and not expected.is_complex()
    return is_plain and torch.equal(actual, expected)


def _comparable(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.to_dense()
    if tensor.is_complex():
        return torch.view_as_real(tensor.to(torch.complex128).resolve_conj())
    return tensor.double() if tensor.is_floating_point() else tensor


def _brief(leaf: Any) -> str:
    return "a tensor" if isinstance(leaf, torch.Tensor) else repr(leaf)


def _describe(
    actual: torch.Tensor,
    expected: torch.Tensor,
    wrong: torch.Tensor,
    reference: torch.Tensor | None = None,
) -> str:
    index = tuple(wrong.nonzero()[0].tolist())
    exact = "" if reference is None else f", and float64 {reference[index].item():.9g}"
    return (
        f"{int(wrong.sum())} of {wrong.numel()} differ; at {list(index)} it has "
        f"{actual[index].item():.9g}, eager {expected[index].item():.9g}{exact}"
    )
