"""One peer on one workload, as its worker sees it: compile, take turns at being timed, verify."""

import ctypes
import importlib
import os
import re
import resource
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from threading import get_native_id
from typing import Any

from torch import Tensor

from bench.peers import Eager, Peer, Setting
from bench.steps import gradients_of, take_step

TOLERANCE = 1e-4  # of the largest magnitude in eager's output
SMALL_GRADIENT = 1e-4  # of the longest; one that is 0 but for rounding counts as this long
SAMPLE_SECONDS = 0.002  # quicker calls are timed in loops this long
WARM_UP_SECONDS = 0.02
TURN_SECONDS = 0.1
SLOW_SECONDS = 0.2  # a call this long gains nothing from a warm-up


def checked_error(actual: Tensor, expected: Tensor, tolerance: float | None = None) -> float:
    """The largest difference from eager, over eager's largest magnitude. Raises if too large."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        raise ValueError(f"the output is {actual.dtype} {list(actual.shape)}, unlike eager's")
    error = float((actual - expected).abs().max() / expected.abs().max())
    if not error <= (tolerance or TOLERANCE):
        raise ValueError(f"the output differs from eager's by {error:.1e} of its largest magnitude")
    return error


def checked_gradient_error(
    actual: Sequence[Tensor | None], expected: Sequence[Tensor], tolerance: float
) -> float:
    """The largest distance of a gradient from eager's, over its length. Raises if too large."""
    floor = SMALL_GRADIENT * max(float(gradient.norm()) for gradient in expected)
    worst = 0.0
    for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        if ours is None:
            raise ValueError(f"parameter {index} has no gradient, unlike eager's")
        error = float((ours - theirs).norm()) / max(float(theirs.norm()), floor)
        if not error <= tolerance:
            raise ValueError(f"gradient {index} differs from eager's by {error:.1e} of its length")
        worst = max(worst, error)
    return worst


def peak_resident_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def allocated_bytes(*, peak: bool = False) -> int:
    """The resident size, less libraries' code, of which each peer touches its own share."""
    status = Path("/proc/self/status").read_text()
    sizes = dict(re.findall(r"^(\w+):\s*(\d+) kB$", status, re.MULTILINE))
    return (int(sizes["VmHWM" if peak else "VmRSS"]) - int(sizes["RssFile"])) * 1024


def forget_peak() -> None:
    """Give freed memory back to the system, and restart the peak resident size from there."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):  # only glibc keeps much
        libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")


def wait_until_idle(window: float = 0.02, limit: float = 2.0) -> None:
    """Sleep until this process's threads stop spinning, which would slow the next peer."""
    for _ in range(round(limit / window)):
        used = time.process_time()
        time.sleep(window)
        if time.process_time() - used < window / 10:
            return


@contextmanager
def threads_apart() -> Iterator[None]:
    """Meanwhile, keep this process's other threads off the calling one's core, unless pinned.

    After a pause Linux may wake them all on one core, and leave them there for longer than a turn.
    """
    cores = os.sched_getaffinity(0)
    own = {min(cores)}
    moved = []
    for thread in (int(task.name) for task in Path("/proc/self/task").iterdir()):
        with suppress(ProcessLookupError):
            if len(cores) > 1 and os.sched_getaffinity(thread) == cores:
                os.sched_setaffinity(thread, own if thread == get_native_id() else cores - own)
                moved.append(thread)
    yield
    for thread in moved:
        with suppress(ProcessLookupError):
            os.sched_setaffinity(thread, cores)


class Trial:
    def __init__(self, peer: Peer, setting: Setting) -> None:
        self.peer = peer
        self.setting = setting
        self.calls = 0

    def compile(self) -> float:
        """Returns the seconds that the compile and the first call took together."""
        importlib.import_module(self.peer.package)
        self.example = self.setting.store.example()
        self.baseline = self._baseline()
        self.runner = self.peer.runner(self.setting)
        start = time.perf_counter()
        self.call = self._compile()
        self._time(1)
        seconds = time.perf_counter() - start
        self.verify()
        wait_until_idle()
        return seconds

    def take_turn(self) -> list[float]:
        """Wake the threads and fill the caches, then return samples of the seconds per call."""
        with threads_apart():
            quickest = min(self._sample(1, WARM_UP_SECONDS))
        loop = max(1, round(SAMPLE_SECONDS / quickest))
        samples = [quickest] if quickest > SLOW_SECONDS else self._sample(loop, TURN_SECONDS)
        wait_until_idle()
        return samples

    def verify(self) -> float:
        """Check the latest output and who computed it. Returns its relative error."""
        self.runner.check(self.calls)
        expected = self.example.expected[self.runner.part]
        return checked_error(self.runner.output(self.result), expected, self.runner.tolerance)

    def peak_bytes(self) -> int:
        """How far the model, its compile and its calls have raised the peak resident size."""
        return peak_resident_bytes() - self.baseline

    def profile(self) -> str:
        return self.runner.profile()

    def _baseline(self) -> int:
        return peak_resident_bytes()

    def _compile(self) -> Callable[[], Any]:
        return self.runner.compile(self.example.input)

    def _sample(self, loop: int, seconds: float) -> list[float]:
        end = time.perf_counter() + seconds
        samples = [self._time(loop)]
        while time.perf_counter() < end:
            samples.append(self._time(loop))
        return samples

    def _time(self, loop: int) -> float:
        call = self.call
        start = time.perf_counter()
        for _ in range(loop):
            result = call()
        seconds = time.perf_counter() - start
        self.result = result
        self.calls += loop
        return seconds / loop


class SteadyTrial(Trial):
    """Memory is the peak of the calls after the first."""

    def compile(self) -> float:
        seconds = super().compile()
        forget_peak()
        return seconds

    def peak_bytes(self) -> int:
        return allocated_bytes(peak=True) - self.baseline

    def _baseline(self) -> int:
        forget_peak()
        return allocated_bytes()


class StepTrial(SteadyTrial):
    """A call is a forward and a backward pass."""

    def __init__(self, peer: Peer, setting: Setting, tolerance: float) -> None:
        super().__init__(peer, setting)
        self.tolerance = tolerance

    def verify(self) -> float:
        self.runner.check(self.calls)
        loss, gradients = self.example.expected
        checked_error(self.result, loss)
        return checked_gradient_error(gradients_of(self.model), gradients, self.tolerance)

    def _compile(self) -> Callable[[], Any]:
        assert isinstance(self.runner, Eager)
        self.model = self.runner.model
        return partial(take_step, self.model, super()._compile())
