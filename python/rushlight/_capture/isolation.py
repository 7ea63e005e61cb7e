"""Giving a branch symbolic sizes of its own, so that what it needs of them binds only its runs.

A guard on a size is checked as soon as that size is known. `x[4]` in a branch that tests the length
of `x` would so rule out the short inputs that the other branch is for. Such a branch is recorded
again, on copies of the older tensors whose sizes are symbols that the branch itself binds.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, NoReturn

import torch

from rushlight._capture.lessons import Isolation
from rushlight._capture.scopes import Scope
from rushlight._capture.signals import Restart
from rushlight._capture.tape import LIKELY_COUNT, Tape
from rushlight._capture.wrapper import Wrapper
from rushlight._errors import Error
from rushlight._ir.sizes import Int, Size, hint, is_static

if TYPE_CHECKING:
    from rushlight._capture.recorder import Recorder


@contextlib.contextmanager
def isolating(recorder: Recorder, scope: Scope, test: Int | None) -> Iterator[None]:
    """Surrounds the recording of a branch. `test` is its condition, if that is a size."""
    tape = recorder.tape
    wrappers = [w for w in tape.live_wrappers() if not is_static(w._traced.shape)]
    if not ((wrappers or tape.counts) and tape.is_closed):
        yield
        return
    level = tape.lessons.isolated.get(_key(scope), Isolation.NONE)
    guard_count = len(tape.native.guards())
    originals = recorder.aside(_isolate, tape, scope, wrappers, test, level) if level else []
    try:
        yield
    except Exception:
        if level < max(Isolation) and recorder.aside(tape.is_hypothetical):
            recorder.aside(_raise_level, tape, scope, level)
        raise
    finally:
        for wrapper, original in originals:
            _swap(wrapper, original)
    own = scope.own_symbols()
    guards = (re.findall(r"\w+", text) for text, _ in tape.native.guards()[guard_count:])
    if not level and any(map(own.isdisjoint, guards)):
        recorder.aside(_raise_level, tape, scope, level)


def _key(scope: Scope) -> tuple[str, bool | None]:
    return scope.origin, None if scope.parameters else scope.wanted


def _raise_level(tape: Tape, scope: Scope, level: Isolation) -> NoReturn:
    tape.lessons.isolated[_key(scope)] = Isolation(level + 1)
    raise Restart


def _swap(wrapper: Wrapper, other: Wrapper) -> None:
    torch._C._swap_tensor_impl(wrapper, other)
    wrapper._traced, other._traced = other._traced, wrapper._traced


def _isolate(
    tape: Tape, scope: Scope, wrappers: list[Wrapper], test: Int | None, level: Isolation
) -> list[tuple[Wrapper, Wrapper]]:
    """Returns each stand-in, with another that keeps what it was."""
    example = _Example(tape)
    if level is Isolation.LIKELY_SIZES and tape.is_hypothetical():
        example.make_likely(test, wanted=scope.wanted)
    if level is Isolation.LARGE_SIZES:
        example.make_large()
    own: dict[int, Size] = {}

    def own_size(size: Int) -> Int:
        size = size + 0  # as simple as the guards have made it
        if not isinstance(size, Size):
            return size
        if size.dim not in own:
            own[size.dim] = tape.bind(tape.scalar(size, torch.int64), example=example.of(size))
            scope.outer_sizes[own[size.dim].dim] = size
        return own[size.dim]

    scope.own_size = own_size
    originals = []
    for wrapper in wrappers:
        if wrapper._traced.padding is None:
            other = Wrapper.of(wrapper._traced.resized(tuple(map(own_size, wrapper._traced.shape))))
            _swap(wrapper, other)
            originals.append((wrapper, other))
    return originals


class _Example:
    """Values of the symbols, at which a branch is recorded."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._sizes = tape.native.compile((), (), False)
        self._symbols = tape.native.hints()
        self._values = memoryview(self._symbols).cast("q")

    def of(self, size: Size) -> int:
        try:
            return max(self._sizes.size(size.dim, self._symbols), 0)
        except Error:  # it divides by zero there
            return hint(size)

    def make_large(self) -> None:
        """For a branch whose condition does not show what it implies of the sizes."""
        counts = self._tape.counts
        least = max(LIKELY_COUNT, counts.largest_bound + 1 if counts else 0)
        for index, value in enumerate(self._values):
            self._values[index] = max(value, least)

    def make_likely(self, test: Int | None, *, wanted: bool) -> None:
        """Move to sizes for which the branch may be meant, by changing one symbol of its test."""
        values = self._values
        for index in range(len(values)) if self._tape.counts else self._tape.bound:
            values[index] = max(values[index], LIKELY_COUNT)
        if not isinstance(test, Size) or bool(self.of(test)) == wanted:
            return
        numbers = map(int, re.findall(r"\b\d+", self._sizes.size_to_text(test.dim)))
        nearby = {n + step for n in (*numbers, *values) for step in (-1, 0, 1) if n + step >= 0}
        for candidate in sorted(nearby, key=lambda n: (n < LIKELY_COUNT, n)):
            for index, before in enumerate(values):
                values[index] = candidate
                if bool(self.of(test)) == wanted:
                    return
                values[index] = before
