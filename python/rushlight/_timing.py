"""The times of a program's kernels, taken from some of its ordinary runs."""

from __future__ import annotations

# A kernel's label, origin, calls, seconds and floating-point operations.
ProfileRow = tuple[str, str | None, int, float, float]

# Kernels are timed in a program's first runs, and after that in ever fewer.
_FIRST_TIMED_RUNS = 8


class KernelTimes:
    __slots__ = ("next_timed", "rows", "timed_runs")

    def __init__(self) -> None:
        self.rows: list[ProfileRow] = []
        self.timed_runs = 0
        self.next_timed = 0  # a run is timed if this many have come before it

    def keep(self, rows: list[ProfileRow], runs: int) -> None:
        """Keep each kernel's best time, for as long as the sizes stay the same."""
        self.next_timed = runs if runs < _FIRST_TIMED_RUNS else 2 * runs
        if [row[:3] for row in rows] == [row[:3] for row in self.rows]:
            self.rows = list(map(min, rows, self.rows))
            self.timed_runs += 1
        else:
            self.rows, self.timed_runs = rows, 1
