"""Finding the line that has a side effect, by following another recording line by line."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any

from rushlight._capture.holders import same_items
from rushlight._capture.kinds import is_library
from rushlight._trace.effects import Effect, changes

if TYPE_CHECKING:
    from rushlight._trace.tracer import Tracer


def first_effect(tracer: Tracer) -> Effect | None:
    """Before the changes are undone."""
    if sealed := next((each for each in tracer.reach.sealed if each.changed()), None):
        return Effect(sealed.what, lambda: [sealed.changed()])
    return next(changes(tracer), None)


class EffectFinder:
    def __init__(self, effect: Effect) -> None:
        self.origin = ""  # the last line after which the object had changed
        self._read = effect.read
        self._seen: list[Any] = []

    @contextlib.contextmanager
    def watching(self, tracer: Tracer) -> Iterator[None]:
        """The recording's own trace function passes each frame on to this one."""

        def on_start(frame: FrameType, _event: str, _arg: Any) -> Any:
            if is_library(frame.f_globals.get("__name__")):
                return None
            line = ""

            def on_line(*_: Any) -> Any:
                nonlocal line
                now = self._read()
                if not same_items(now, self._seen):
                    self._seen, self.origin = now, line or self.origin
                line = tracer.origins.current()
                return on_line

            return on_line

        outer, self._seen = sys.gettrace(), self._read()
        sys.settrace(on_start)
        try:
            yield
        finally:
            sys.settrace(outer)
            self._seen = []
