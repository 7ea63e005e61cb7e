"""Leading PyTorch's own operators down the path that holds for every size.

Many of them take a shortcut for a size of 0 or 1, but ask in a way that lets a size be unknown. The
general path is then right for those too, or else tests what it needs. It fails only where an
example's size of 1 really broadcasts, and then the true answers are given.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic

from rushlight._ir import sizes
from rushlight._ir.sizes import Size
from rushlight._trace.forks import Recorded


class Presuming(Generic[Recorded]):
    """Records as `record` does, which is told whether it is a repeat."""

    def __init__(self, record: Callable[[bool], Recorded]) -> None:
        self._record = record
        self._may_defy = True  # the example's sizes
        self._has_defied = False

    def _presume(self, condition: Size, answer: bool) -> bool:
        agrees = bool(sizes.hint(condition)) == answer
        self._has_defied |= not agrees
        return agrees or self._may_defy

    def __call__(self, is_repeat: bool) -> Recorded:
        with sizes.presumed_by(self._presume):
            return self._record(is_repeat) if is_repeat else self._record_first()

    def _record_first(self) -> Recorded:
        try:
            general = self._record(False)
        except Exception:
            if not self._has_defied:
                raise
            general = None
        if general and not (self._has_defied and general.blueprint.hosts):
            return general
        # An operator whose general path failed has raised, or has been left to PyTorch.
        self._may_defy = False
        exact = self._record(True)
        self._may_defy = bool(
            general and len(general.blueprint.hosts) <= len(exact.blueprint.hosts)
        )
        return general if general and self._may_defy else exact
