"""The graphs of one compiled function, and the choice between running, recording and PyTorch."""

from __future__ import annotations

import itertools
import sys
import threading
import warnings
from collections import Counter, deque
from typing import Any

import torch

from rushlight import _errors, _native
from rushlight._capture import modes
from rushlight._capture.guards import Miss
from rushlight._capture.hosts import Journal
from rushlight._capture.inputs import is_native
from rushlight._capture.kinds import is_library
from rushlight._capture.patches import is_recording
from rushlight._capture.recording import Recording, Refused, Subject, record
from rushlight._counters import counts
from rushlight._eager import call_eagerly
from rushlight._entry import Entry, Failure, Halfway

# Graphs that a function keeps. The one that has gone unused for longest makes room.
MAX_GRAPHS = 32

# Recordings for one cause, other than sizes, after which that cause leaves calls to PyTorch.
MAX_RECOMPILES = 8

_LEAK = "it keeps a tensor where the recording cannot see it"

# Recording patches parts of PyTorch, so there is one at a time.
_recording = threading.RLock()


class _Call(Journal):
    """A call in progress: what it has done so far, and what the cached graphs had to say of it."""

    __slots__ = ("args", "halfway", "kwargs", "misses")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args = args
        self.kwargs = kwargs
        self.entries = []
        self.misses: tuple[tuple[Entry, int], ...] = ()  # with the check that failed
        self.halfway: tuple[tuple[Entry, int], ...] = ()  # with the guard that failed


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
        self.shortcut = _native.Shortcut(self.call, torch.get_num_threads, counts, "runs")

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        call = _Call(args, kwargs)
        entries = self.entries
        for entry in entries:
            match = entry.match(args, kwargs)
            if isinstance(match, int):
                call.misses += ((entry, match),)
                continue
            result = self._run(entry, match, call)
            if type(result) is not Halfway:
                if entry is not entries[0]:
                    self.entries = (entry, *(other for other in self.entries if other is not entry))
                return result
            call.halfway += ((entry, result.guard),)
        return self._miss(call, entries)

    def _run(self, entry: Entry, match: _native.Match, call: _Call) -> Any:
        written = entry.recording.written
        if written and _native.overlaps(match.take(entry.recording.registers), written):
            return self._eager("it writes to a tensor that shares memory with another", call)
        result = entry.run(match, call)
        if type(result) is Failure:
            return self._fail(result.error, call)
        entry.aim(self.shortcut)
        return result

    def _fail(self, error: Exception, call: _Call) -> Any:
        """PyTorch makes the writes that come before an error, or finds that it is handled."""
        try:
            result = self._call_eagerly(call)
        except (RuntimeError, IndexError) as eager_error:
            if not isinstance(error, _errors.Error) or error is eager_error:
                raise
            error.args = (f"{error}\nPyTorch says: {eager_error}",)
            raise error from None
        self._count_eager("it catches an operator's exception")
        return result

    def _miss(self, call: _Call, tried: tuple[Entry, ...]) -> Any:
        if is_recording() or torch.compiler.is_compiling():
            return self._call_eagerly(call)  # it becomes part of the caller's graph
        if observer := modes.observer():
            return self._eager(f"{observer} is active", call)
        refusals = []
        for refused in self._refusals:
            failed = refused.guards.match(call.args, call.kwargs)
            if not isinstance(failed, int):
                return self._eager(refused.reason, call)
            refusals.append(refused.guards.miss(failed))
        if tried:
            counts["guard_misses"] += 1

        cause, hopeless = self._blame_values(call) if call.halfway else self._blame(call, refusals)
        if hopeless:
            return self._eager(f"{cause}, {MAX_RECOMPILES} times", call)
        with _recording:
            overtaken = not call.entries and any(entry not in tried for entry in self.entries)
            outcome = None if overtaken else self._record(call)
            entry = self._admit(outcome, cause) if isinstance(outcome, Recording) else None
        if isinstance(outcome, Refused):
            return self._refuse(outcome, cause, call)
        if entry is None:  # another thread has compiled a graph meanwhile
            return self.call(*call.args, **call.kwargs)
        return self._first_run(entry, call)

    def _blame(self, call: _Call, refusals: list[Miss]) -> tuple[str | Miss, bool]:
        """Why no graph fits, and whether that has happened too often for another to help."""
        if self._strikes[_LEAK] >= MAX_RECOMPILES:
            return _LEAK, True
        misses = [entry.recording.guards.miss(failed) for entry, failed in call.misses] + refusals
        if not misses:
            return "", False
        miss = max(misses, key=lambda found: found.is_of_sizes)  # or else the latest graph's
        return miss, not miss.is_of_sizes and self._strikes[miss.path] >= MAX_RECOMPILES

    def _blame_values(self, call: _Call) -> tuple[str, bool]:
        """The same for graphs that began to run. Hopeless ones are dropped, to waste no runs."""
        entry, guard = call.halfway[0]
        if guard < 0:
            self.subject.lessons.varying_hosts = True
            cause = "a size or a number that depends on tensors' values has changed"
        else:
            origin = entry.recording.guard_origins[guard] or "the function"
            cause = f"a value that Python reads has changed, in {origin}"
        hopeless = len(call.halfway) >= MAX_RECOMPILES
        if hopeless:
            failed = [other for other, _ in call.halfway]
            self.entries = tuple(other for other in self.entries if other not in failed)
            self._remember(Refused(entry.recording.guards, f"{cause}, {MAX_RECOMPILES} times"))
        return cause, hopeless

    def _record(self, call: _Call) -> Recording | Refused:
        module, snapshot = self.subject.module, self.subject.snapshot
        thawed = len(self.subject.lessons.changed_weights)
        try:
            if snapshot and module is not None:
                weights = itertools.chain(module.parameters(), module.buffers())
                snapshot.include(filter(is_native, weights))
            return record(self.subject, call.args, call.kwargs, call)
        finally:
            if snapshot:
                snapshot.settle()
            if len(self.subject.lessons.changed_weights) > thawed:  # which older graphs hold frozen
                self.entries = ()
                self.shortcut.aim()

    def _strike(self, cause: str | Miss) -> None:
        if isinstance(cause, Miss) and not cause.is_of_sizes:
            self._strikes[cause.path] += 1

    def _admit(self, recording: Recording, cause: str | Miss) -> Entry:
        for host in recording.hosts:
            if host.reason:
                self._report(f"{host.name} is left to PyTorch: {host.why}", key=host.name)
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

    def _first_run(self, entry: Entry, call: _Call) -> Any:
        """Run a new graph as any later call will, on what its recording left in the journal."""
        match = entry.match(call.args, call.kwargs)
        if isinstance(match, int):
            miss = entry.recording.guards.miss(match)
            return self._eager(f"{miss} since the call was recorded", call)
        result = self._run(entry, match, call)
        if type(result) is Halfway:
            return self._eager("a value that Python reads depends on the order of arithmetic", call)
        return result

    def _remember(self, refused: Refused) -> None:
        self._refusals = (refused, *self._refusals[: MAX_GRAPHS - 1])

    def _refuse(self, refused: Refused, cause: str | Miss, call: _Call) -> Any:
        if not refused.raised:
            self._report(_whole_call(refused.reason))
        try:
            result = self._call_eagerly(call)
        except RuntimeError as error:
            if refused.diagnosis and type(error) is RuntimeError:
                raise _errors.Error(f"{refused.diagnosis}\nPyTorch says: {error}") from error
            raise
        self._count_eager(refused.reason)
        self._strike(cause)
        self._remember(refused)
        return result

    def _call_eagerly(self, call: _Call) -> Any:
        return call_eagerly(self.subject.function, call.args, call.kwargs, call)

    def _eager(self, reason: str, call: _Call) -> Any:
        self._count_eager(reason)
        return self._call_eagerly(call)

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
