"""What lasts for one recording of a converted function."""

from __future__ import annotations

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn

from rushlight._capture.kinds import is_library
from rushlight._capture.signals import Restart

if TYPE_CHECKING:
    from rushlight._batch.source.noticing import Rewrites
    from rushlight._capture.recorder import Recorder
    from rushlight._capture.traced import Storage

# Two storages whose sets meet may be one in eager, for some examples.
Memories = frozenset[object]


class Session:
    def __init__(self, recorder: Recorder, rewrites: Rewrites, root: FrameType) -> None:
        self.recorder, self.tape, self.rewrites = recorder, recorder.tape, rewrites
        self.aside: Callable[..., Any] = recorder.aside
        self.loop_depth = 0
        self.pinned: set[str] = set()  # symbols of which a region has needed the plain value
        self.copied: set[str] = set()  # symbols of which a region has bound a copy
        self.memories: weakref.WeakKeyDictionary[Storage, Memories] = weakref.WeakKeyDictionary()
        self._root = root

    def memories_of(self, storage: Storage) -> Memories:
        return self.memories.setdefault(storage, frozenset((object(),)))

    def frames(self) -> Iterator[FrameType]:
        """Those of the user's code, the innermost first."""
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame is not self._root:
            if not is_library(frame.f_globals.get("__name__")):
                yield frame
            frame = frame.f_back

    def restart(self) -> NoReturn:
        self.recorder.restart = True
        raise Restart

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        _active.session = self
        try:
            yield
        finally:
            _active.session = None


class _Active(threading.local):
    session: Session | None = None


_active = _Active()


def current() -> Session | None:
    """None in another thread, where rewritten code meets only plain values."""
    return _active.session


def required() -> Session:
    assert _active.session is not None
    return _active.session


def refuse(reason: str) -> NoReturn:
    required().recorder.refuse(reason)
