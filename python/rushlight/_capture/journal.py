"""What one call has done so far, so that nothing is done twice.

When a guard fails halfway, the call goes on in another graph, is recorded afresh, or is left to
PyTorch. Each takes the same path up to that guard, and finds here what happened along it.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

if TYPE_CHECKING:
    import torch

    from rushlight._capture.history import History
    from rushlight._capture.legs import Leg
    from rushlight._capture.modes import Settings

# An operator, and what it returned or raised.
Done: TypeAlias = tuple[object, Any]


class Given(NamedTuple):
    """All that a leg takes over from the leg and the pause before it."""

    outcome: Any  # what the pause returned
    error: BaseException | None  # what it raised instead
    settings: Settings  # as the pause left them
    carried: tuple[torch.Tensor, ...]  # the computed tensors that the function still held
    made: tuple[Any, ...]  # its other new objects that have been stored, or shown to the pause


class Passed(NamedTuple):
    """A leg that has run and made its effects, and the pause after it."""

    leg: Leg
    done: list[Done]  # by its host nodes
    sizes: list[int]  # the values of the symbols that it bound
    given: Given


class Journal:
    __slots__ = ("done", "history", "passed")

    def __init__(self) -> None:
        self.done: list[Done] = []  # by the host nodes of the leg that has not yet passed
        self.passed: list[Passed] = []
        self.history: History | None = None

    def once(self, index: int, operator: object, run: Callable[[], Any]) -> Any:
        """Run the leg's host node at that index, unless it has run."""
        if index >= len(self.done) or self.done[index][0] is not operator:
            try:
                self.done[index:] = [(operator, run())]
            except Exception as error:
                self.done[index:] = [(operator, copy.copy(error))]
                raise
        return outcome_of(self.done[index])


def outcome_of(done: Done) -> Any:
    if isinstance(done[1], Exception):
        raise copy.copy(done[1])  # a copy, whose traceback holds no frames once it is handled
    return done[1]
