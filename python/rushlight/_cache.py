"""The graphs of one compiled function, and the choice between running, recording and PyTorch."""

from __future__ import annotations

import itertools
import sys
import threading
import warnings
from collections import Counter, deque
from typing import Any

import torch

from rushlight import _errors
from rushlight._capture import modes
from rushlight._capture.guards import Miss
from rushlight._capture.hosts import Journal
from rushlight._capture.inputs import is_native
from rushlight._capture.kinds import is_library
from rushlight._capture.patches import is_recording
from rushlight._capture.recording import Recording, Refused, Subject, record
from rushlight._counters import counts
from rushlight._eager import call_eagerly
from rushlight._entry import Entry, Halfway

# Graphs that a function keeps. The one that has gone unused for longest makes room.
MAX_GRAPHS = 32

# Recordings for one cause, other than sizes, after which that cause leaves calls to PyTorch.
MAX_RECOMPILES = 8

_LEAK = "it keeps a tensor where the recording cannot see it"

# Recording patches parts of PyTorch, so there is one at a time.
_recording = threading.RLock()


class _Attempts:
    """What the cached graphs had to say about a call that none has answered yet."""

    __slots__ = ("halfway", "journal", "misses")

    def __init__(self) -> None:
        self.misses: list[tuple[Entry, int]] = []
        self.halfway: list[tuple[Entry, int]] = []
        self.journal = Journal()


class Cache:
    def __init__(self, subject: Subject, *, fullgraph: bool) -> None:
        self.subject = subject
        self.fullgraph = fullgraph
        # Both are replaced and never changed, so that threads may read them without a lock.
        self.entries: tuple[Entry, ...] = ()  # the most recently used first
        self._refusals: tuple[Refused, ...] = ()
        self._strikes: Counter[str] = Counter()
        self._warned: set[str] = set()
        self.compiles = 0
        self.causes: deque[tuple[int, str]] = deque(maxlen=MAX_GRAPHS)  # by the graph's number
        self.eager_calls: Counter[str] = Counter()

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        attempts = None
        entries = self.entries
        for entry in entries:
            match = entry.match(args, kwargs)
            recording = entry.recording
            if isinstance(match, int):
                attempts = attempts or _Attempts()
                attempts.misses.append((entry, match))
                continue
            if recording.written and match.overlaps(recording.written):
                return self._eager(
                    "it writes to a tensor that shares memory with another", args, kwargs, attempts
                )
            if recording.hosts:
                attempts = attempts or _Attempts()
            try:
                result = entry.run(match, attempts and attempts.journal)
            except (_errors.OutOfRangeError, _errors.DivisionByZeroError) as error:
                return self._fail(error, args, kwargs, attempts)
            if type(result) is not Halfway:
                if entry is not entries[0]:
                    self.entries = (entry, *(other for other in self.entries if other is not entry))
                return result
            attempts = attempts or _Attempts()
            attempts.halfway.append((entry, result.guard))
        return self._miss(args, kwargs, attempts or _Attempts(), entries)

    def _miss(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        attempts: _Attempts,
        tried: tuple[Entry, ...],
    ) -> Any:
        if is_recording() or torch.compiler.is_compiling():
            return self.subject.function(*args, **kwargs)  # it becomes part of the caller's graph
        if observer := modes.observer():
            return self._eager(f"{observer} is active", args, kwargs, attempts)
        refusals = []
        for refused in self._refusals:
            failed = refused.guards.match(args, kwargs)
            if not isinstance(failed, int):
                return self._eager(refused.reason, args, kwargs, attempts)
            refusals.append(refused.guards.miss(failed))
        if tried:
            counts["guard_misses"] += 1

        cause, reason = self._diagnose(attempts, refusals)
        if reason:
            return self._eager(reason, args, kwargs, attempts)
        with _recording:
            stale = not attempts.journal.entries and any(e not in tried for e in self.entries)
            outcome = None if stale else self._record(args, kwargs, attempts.journal)
            entry = self._admit(outcome, cause) if isinstance(outcome, Recording) else None
        if isinstance(outcome, Refused):
            return self._refuse(outcome, cause, args, kwargs, attempts)
        if entry is None:  # another thread has compiled a graph meanwhile
            return self.call(*args, **kwargs)
        return self._first_run(entry, args, kwargs, attempts)

    def _diagnose(self, attempts: _Attempts, refusals: list[Miss]) -> tuple[str | Miss, str]:
        """Why no graph fits, and why there should be no new one, if that is so."""
        if attempts.halfway:
            entry, guard = attempts.halfway[0]
            if guard < 0:
                self.subject.lessons.varying_hosts = True
                cause = "a size or a number that depends on tensors' values has changed"
            else:
                cause = f"a value that Python reads has changed, in {entry.recording.guard_origins[guard]}"
            if len(attempts.halfway) < MAX_RECOMPILES:
                return cause, ""
            reason = f"{cause}, {MAX_RECOMPILES} times"
            hopeless = [other for other, _ in attempts.halfway]
            self.entries = tuple(other for other in self.entries if other not in hopeless)
            self._remember(Refused(entry.recording.guards, reason))
            return cause, reason
        if self._strikes[_LEAK] >= MAX_RECOMPILES:
            return _LEAK, _LEAK
        misses = [entry.recording.guards.miss(failed) for entry, failed in attempts.misses]
        if not (misses or refusals):
            return "", ""
        miss = max(misses + refusals, key=lambda found: found.is_of_sizes)  # else the latest
        if self._strikes[miss.path] >= MAX_RECOMPILES and not miss.is_of_sizes:
            return miss, f"{miss}, {MAX_RECOMPILES} times"
        return miss, ""

    def _record(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], journal: Journal
    ) -> Recording | Refused:
        module, snapshot = self.subject.module, self.subject.snapshot
        if snapshot is None:
            return record(self.subject, args, kwargs, journal)
        try:
            if module is not None:
                snapshot.include(
                    filter(is_native, itertools.chain(module.parameters(), module.buffers()))
                )
            return record(self.subject, args, kwargs, journal)
        finally:
            snapshot.settle()

    def _strike(self, cause: str | Miss) -> None:
        if isinstance(cause, Miss) and not cause.is_of_sizes:
            self._strikes[cause.path] += 1

    def _admit(self, recording: Recording, cause: str | Miss) -> Entry:
        for host in recording.hosts:
            if host.reason:
                where = f", in {host.origin}" if host.origin else ""
                self._report(f"{host.name} is left to PyTorch: {host.reason}{where}", key=host.name)
        self._strike(cause)
        self.compiles += 1
        counts["compiles"] += 1
        entry = Entry(recording, self.compiles)
        if cause:
            self.causes.append((entry.number, str(cause)))
        if recording.leaks:
            self._strikes[_LEAK] += 1
        else:
            self.entries = (entry, *self.entries[: MAX_GRAPHS - 1])
        return entry

    def _first_run(
        self, entry: Entry, args: tuple[Any, ...], kwargs: dict[str, Any], attempts: _Attempts
    ) -> Any:
        """Run a new graph as any later call will, on what its recording left in the journal."""
        match, written = entry.match(args, kwargs), entry.recording.written
        if isinstance(match, int):
            reason = f"{entry.recording.guards.miss(match)} since the call was recorded"
        elif written and match.overlaps(written):
            reason = "it writes to a tensor that shares memory with another"
        else:
            try:
                result = entry.run(match, attempts.journal)
            except (_errors.OutOfRangeError, _errors.DivisionByZeroError) as error:
                return self._fail(error, args, kwargs, attempts)
            if type(result) is not Halfway:
                return result
            reason = "a value that Python reads depends on the order of arithmetic"
        return self._eager(reason, args, kwargs, attempts)

    def _remember(self, refused: Refused) -> None:
        self._refusals = (refused, *self._refusals[: MAX_GRAPHS - 1])

    def _refuse(
        self,
        refused: Refused,
        cause: str | Miss,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        attempts: _Attempts,
    ) -> Any:
        if not refused.raised:
            self._report(_whole_call(refused.reason))
        try:
            result = call_eagerly(self.subject.function, args, kwargs, attempts.journal)
        except RuntimeError as error:
            if refused.diagnosis and type(error) is RuntimeError:
                raise _errors.Error(f"{refused.diagnosis}\nPyTorch says: {error}") from error
            raise
        self._count_eager(refused.reason)
        self._strike(cause)
        self._remember(refused)
        return result

    def _fail(
        self,
        error: _errors.Error,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        attempts: _Attempts | None,
    ) -> Any:
        """A kernel has failed. PyTorch makes the writes that came before, or finds it handled."""
        try:
            result = call_eagerly(
                self.subject.function, args, kwargs, attempts and attempts.journal
            )
        except (RuntimeError, IndexError) as eager_error:
            error.args = (f"{error}\nPyTorch says: {eager_error}",)
            raise error from None
        self._count_eager("it catches an operator's exception")
        return result

    def _eager(
        self, reason: str, args: tuple[Any, ...], kwargs: dict[str, Any], attempts: _Attempts | None
    ) -> Any:
        self._count_eager(reason)
        return call_eagerly(self.subject.function, args, kwargs, attempts and attempts.journal)

    def _count_eager(self, reason: str) -> None:
        self._report(_whole_call(reason))
        self.eager_calls[reason] += 1
        counts["eager_calls"] += 1

    def _report(self, message: str, key: str | None = None) -> None:
        """Warn once of work that is left to PyTorch, or raise if none may be."""
        if self.fullgraph:
            raise _errors.UnsupportedError(f"fullgraph=True, but {message}")
        if (key or message) not in self._warned:
            self._warned.add(key or message)
            warnings.warn(message, _errors.Warning, stacklevel=_callers_level())


def _whole_call(reason: str) -> str:
    return f"the call is left to PyTorch: {reason}"


def _callers_level() -> int:
    level, frame = 1, sys._getframe(1)
    while frame.f_back is not None and is_library(frame.f_globals.get("__name__")):
        level, frame = level + 1, frame.f_back
    return level
