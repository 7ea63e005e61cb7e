"""The CTC loss: a sum over all alignments of labels with frames, as a `while` region over time."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch

from rushlight._aten.factories import assume
from rushlight._aten.gradients import differentiated_as, gradient_of, untracked
from rushlight._aten.indexing import as_positions, flat
from rushlight._aten.loops import repeat
from rushlight._aten.losses import MEAN, reduced
from rushlight._aten.table import Rows, require
from rushlight._capture.tape import Tape
from rushlight._capture.traced import Traced
from rushlight._ir.sizes import Int, known_equal, product
from rushlight._ir.values import Value, concat

rows = Rows()

Lengths: TypeAlias = Value | Sequence[Int]


def _as_column(tape: Tape, lengths: Lengths, batch: Int) -> Value:
    if not isinstance(lengths, Value):
        lengths = concat([tape.iota(1, length) for length in lengths], 0)
    return as_positions(lengths).reshape((batch, 1))


def _padded_labels(tape: Tape, targets: Value, lengths: Value, blank: int) -> Value:
    """A row for each example, from padded rows or from labels laid end to end."""
    targets, batch = as_positions(targets), lengths.shape[0]
    if targets.rank == 1:
        ends = lengths.emit("cumsum", at=(0,))
        is_whole = ends.select(0, batch - 1).equals(targets.shape[0])
        assume(tape, is_whole & (lengths >= 0), "the lengths of targets add up to their count")
        longest = lengths.reduce("amax", [0]).reshape(())
        width = targets.shape[0] if known_equal(batch, 1) else tape.bind(longest)
        targets = targets.take((ends - lengths + tape.iota(width)).map("min", targets.shape[0] - 1))
    else:
        require(targets.rank == 2 and targets.shape[0] == batch)
        fits = (lengths >= 0) & (lengths <= targets.shape[1])
        assume(tape, fits, "the lengths of targets fit their rows")
    return (tape.iota(targets.shape[1]) < lengths).where(targets, blank)


def _earlier(x: Value, places: int, filling: float) -> Value:
    """For each state, what the one so many places before it has."""
    return x.emit("pad", x.like(filling), at=(0, 0, places, 0)).slice(1, 0, x.shape[1])


def _log_sum(*logs: Value) -> Value:
    """Its gradient is zero, and not NaN, where every term is impossible."""
    peak = functools.reduce(lambda a, b: a.map("max", b), logs).detach()
    is_impossible = peak.equals(-math.inf)
    peak = is_impossible.where(0, peak)
    total = functools.reduce(Value.__add__, ((each - peak).map("exp") for each in logs))
    return is_impossible.where(-math.inf, is_impossible.where(1, total).map("log") + peak)


def _reach(emissions: Value, may_skip: Value, frames: Value) -> list[Value]:
    """The log-probability of each state after an example's last frame, and after every frame."""

    def step(time: Value, before: Value, emitted: Value, skips: Value, ends: Value) -> list[Value]:
        skipping = skips.where(_earlier(before, 2, -math.inf), -math.inf)
        arrived = _log_sum(before, _earlier(before, 1, -math.inf), skipping) + emitted.take(time)
        return [(time < ends).where(arrived, before)] * 2

    start = frames.graph.iota(may_skip.shape[1]).equals(0).where(emissions.like(0), -math.inf)
    fixed = [emissions, may_skip, frames]
    return repeat(step, emissions.shape[0], [start.expand(may_skip.shape)], fixed)


@rows("_ctc_loss _ctc_loss.Tensor", takes_tape=True)
def ctc_loss(
    tape: Tape,
    logs: Value,
    targets: Value,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    zero_infinity: bool = False,
) -> tuple[Value, Traced]:
    """The states are an example's labels, with a blank before, between and after them."""
    require(logs.dtype in (torch.float32, torch.float64) and logs.rank == 3)
    steps, batch, classes = logs.shape
    require(product(logs.shape) != 0 and 0 <= blank < classes)
    frames, lengths = (_as_column(tape, each, batch) for each in (input_lengths, target_lengths))
    assume(tape, (frames >= 0) & (frames <= steps), "the lengths of inputs fit their frames")
    labels = _padded_labels(tape, targets, lengths, blank)
    count = 2 * labels.shape[1] + 1
    states = labels.like(blank).expand((batch, count)).emit("update", labels, at=(1, 1, 2))

    is_heard = tape.positions(logs.shape, 0) < frames
    emissions = logs.emit("gather", states.expand((steps, batch, count)), at=(2,))
    may_skip = states.map("ne", _earlier(states, 2, blank))
    last, each_frame = _reach(is_heard.where(emissions, 0), may_skip, frames)
    final = (2 * lengths).clamp(0, count - 1)
    endings = (x.emit("gather", final, at=(1,)) for x in (last, _earlier(last, 1, -math.inf)))
    losses = -_log_sum(*endings)

    def model() -> Value:
        """Eager adds each probability to the slope, which a log_softmax before it cancels."""
        is_hopeless = losses.equals(math.inf)
        counted = (is_heard & ~(is_hopeless & zero_infinity)).where(logs, -math.inf)
        factor = (is_hopeless | logs.equals(-math.inf)).where(math.nan, logs.like(1))
        return flat(losses) + flat((counted.map("exp") * factor).reduce("sum", [0, 2]))

    return differentiated_as(flat(losses), model), untracked(tape, each_frame.transpose(0, 1))


@rows("ctc_loss.IntList", takes_tape=True)
def reduced_ctc_loss(
    tape: Tape,
    logs: Value,
    targets: Value,
    frames: Sequence[Int],
    lengths: Sequence[Int],
    blank: int = 0,
    reduction: int = MEAN,
    zero_infinity: bool = False,
) -> Value:
    """PyTorch's own parts would write the lengths straight into a tensor's memory."""
    batch = logs if logs.rank == 3 else logs.unsqueeze(1)
    losses = ctc_loss(tape, batch, targets, frames, lengths, blank, zero_infinity)[0]
    losses = losses.equals(math.inf).where(0, losses) if zero_infinity else losses
    if reduction == MEAN:
        losses /= flat(_as_column(tape, lengths, len(lengths))).map("max", 1).cast(losses.dtype)
    return reduced(losses.reshape(logs.shape[1:-1]), reduction, len(lengths))


@rows("_ctc_loss_backward _ctc_loss_backward.Tensor", takes_tape=True)
def ctc_loss_backward(tape: Tape, dy: Value, logs: Value, *arguments: Any) -> Value:
    targets, frames, lengths, _losses, _each_frame, *options = arguments
    return gradient_of(lambda x: ctc_loss(tape, x, targets, frames, lengths, *options)[0], logs, dy)
