"""One peer on one workload, as its worker sees it: compile, take turns at being timed, verify."""

import importlib
import resource
import time

from torch import Tensor

from bench.peers import Peer, Setting

TOLERANCE = 1e-4  # of the largest magnitude in eager's output
SAMPLE_SECONDS = 0.002  # quicker calls are timed in loops this long
WARM_UP_SECONDS = 0.02
TURN_SECONDS = 0.2


def checked_error(actual: Tensor, expected: Tensor) -> float:
    """The largest difference from eager, over eager's largest magnitude. Raises if too large."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        raise ValueError(f"the output is {actual.dtype} {list(actual.shape)}, unlike eager's")
    error = float((actual - expected).abs().max() / expected.abs().max())
    if not error <= TOLERANCE:
        raise ValueError(f"the output differs from eager's by {error:.1e} of its largest magnitude")
    return error


def peak_resident_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def wait_until_idle(window: float = 0.02, limit: float = 2.0) -> None:
    """Sleep until this process's threads stop spinning, which would slow the next peer."""
    for _ in range(round(limit / window)):
        used = time.process_time()
        time.sleep(window)
        if time.process_time() - used < window / 10:
            return


class Trial:
    def __init__(self, peer: Peer, setting: Setting) -> None:
        self.peer = peer
        self.setting = setting
        self.calls = 0

    def compile(self) -> float:
        """Returns the seconds that the compile and the first call took together."""
        importlib.import_module(self.peer.package)
        self.example = self.setting.store.example()
        self.baseline = peak_resident_bytes()
        self.runner = self.peer.runner(self.setting)
        start = time.perf_counter()
        self.call = self.runner.compile(self.example.input)
        self._time(1)
        seconds = time.perf_counter() - start
        self.verify()
        wait_until_idle()
        return seconds

    def take_turn(self) -> list[float]:
        """Wake the threads and fill the caches, then return samples of the seconds per call."""
        quickest = min(self._sample(1, WARM_UP_SECONDS))
        samples = self._sample(max(1, round(SAMPLE_SECONDS / quickest)), TURN_SECONDS)
        wait_until_idle()
        return samples

    def verify(self) -> float:
        """Check the latest output and who computed it. Returns its relative error."""
        self.runner.check(self.calls)
        return checked_error(self.runner.output(self.result), self.example.expected)

    def peak_bytes(self) -> int:
        """How far the model, its compile and its calls have raised the peak resident size."""
        return peak_resident_bytes() - self.baseline

    def profile(self) -> str:
        return self.runner.profile()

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
