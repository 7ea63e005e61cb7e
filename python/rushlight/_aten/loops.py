"""A `while` region with a known count of trips, for rows that must go step by step."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from rushlight._ir.sizes import Int
from rushlight._ir.values import Value


def repeat(
    step: Callable[..., Sequence[Value]], trips: Int, state: Sequence[Value], fixed: Sequence[Value]
) -> list[Value]:
    """`step` maps the trip's number, the state and the fixed values to the next state.

    Gives the last state, and then whatever else `step` returns, stacked along a new first axis.
    """
    graph, operands = state[0].graph, [*state, *fixed]
    body = graph.region()
    turn = body.input(torch.int64, ())
    results = step(turn, *(body.input(value.dtype, value.shape) for value in operands))
    body.set_outputs([body.scalar(True, torch.bool), *results])
    go = graph.scalar(True, torch.bool)
    loop = graph.emit("while", [go, *operands], (len(state), trips, trips), regions=[body])
    return [loop.emit("result", at=(index,)) for index in range(len(results))]
