"""One cached way to answer a call, and running it."""

from __future__ import annotations

import functools
from typing import Any

from torch import get_num_threads

from rushlight import _native
from rushlight._capture.hosts import Journal, run_host
from rushlight._capture.recording import Recording
from rushlight._capture.template import Frame
from rushlight._counters import counts

# A kernel's label, origin, calls, seconds and floating-point operations.
ProfileRow = tuple[str, str | None, int, float, float]

# Kernels are timed in an entry's first calls, and after that in ever fewer.
_FIRST_TIMED_CALLS = 8


class Halfway:
    """The outcome of a run in which a guard inside the graph failed."""

    __slots__ = ("guard",)

    def __init__(self, guard: int) -> None:
        self.guard = guard  # its id, or -1 for one on sizes


class Failure:
    """The outcome of a run in which a kernel or a host node raised, before any effect was made."""

    __slots__ = ("error",)

    def __init__(self, error: Exception) -> None:
        self.error = error


class Entry:
    __slots__ = ("_next_timed", "match", "number", "profile", "recording", "timed_calls")

    def __init__(self, recording: Recording, number: int) -> None:
        self.recording = recording
        self.match = recording.guards.match
        self.number = number
        self.profile: list[ProfileRow] = []
        self.timed_calls = 0
        self._next_timed = 0

    @property
    def calls(self) -> int:
        return self.recording.program.runs()

    def aim(self, shortcut: _native.Shortcut) -> None:
        """Let the next calls skip Python, if all that they need is the program's one output."""
        recording = self.recording
        if recording.result or recording.hosts or recording.guard_origins or recording.leaks:
            shortcut.aim()
        else:
            shortcut.aim(recording.guards.native, recording.program, self._next_timed)

    def run(self, match: _native.Match, journal: Journal) -> Any:
        """The function's result, once its effects are made, or else a Halfway or a Failure."""
        recording = self.recording
        symbols = match.symbols()
        frame = Frame(match, lambda dim: recording.program.size(dim, symbols))
        tensors = match.take(recording.registers[: recording.input_count])
        host = None
        if recording.hosts:
            host = functools.partial(run_host, recording.hosts, frame, journal)
        rows: list[ProfileRow] | None = None if self.calls < self._next_timed else []
        try:
            outputs = recording.program.run(tensors, symbols, get_num_threads(), host, rows)
        except MemoryError:
            raise
        except Exception as error:  # noqa: BLE001 - the caller decides what it means
            return Failure(error)
        if isinstance(outputs, int):
            return Halfway(outputs)
        if rows is not None:
            self._keep_profile(rows)
        counts["runs"] += 1
        if recording.result is None:
            return outputs[0]
        frame.outputs = outputs
        for effect in recording.effects:
            effect(frame)
        return recording.result(frame)

    def _keep_profile(self, rows: list[ProfileRow]) -> None:
        """Keep each kernel's best time, for as long as the sizes stay the same."""
        self._next_timed = self.calls if self.calls < _FIRST_TIMED_CALLS else 2 * self.calls
        if [row[:3] for row in rows] == [row[:3] for row in self.profile]:
            self.profile = list(map(min, rows, self.profile))
            self.timed_calls += 1
        else:
            self.profile, self.timed_calls = rows, 1
