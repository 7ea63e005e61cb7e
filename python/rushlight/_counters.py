"""Counts of what ran where, over the whole process."""

from collections import defaultdict

counts: defaultdict[str, int] = defaultdict(int)


def counters() -> dict[str, int]:
    """Return the counts so far. An absent key means 0.

    `compiles` counts graphs compiled, `runs` native executions, `guard_misses` calls that no
    compiled graph fitted, `eager_calls` whole calls left to PyTorch, and a key such as
    `aten::sin` each run of a single operator left to PyTorch.
    """
    return dict(counts)


def reset_counters() -> None:
    """Set every count back to 0."""
    counts.clear()
