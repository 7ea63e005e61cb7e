"""Running a whole call in PyTorch, after an attempt that may have run some of its operators."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

from rushlight._capture.fallback import written_arguments
from rushlight._capture.hosts import Journal, outcome_of


class _Replay(TorchDispatchMode):
    """Answers from a journal for custom operators, whose effects must not happen a second time."""

    def __init__(self, done: list[tuple[object, Any]]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._done = done

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(
        self, func: Any, _types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not self._done or self._done[0][0] is not func:
            return func(*args, **kwargs)
        result, changed = outcome_of(self._done.pop(0))
        for target, new in zip(written_arguments(func, args, kwargs), changed, strict=True):
            target.copy_(new)
        return result


def call_eagerly(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    journal: Journal,
) -> Any:
    done = [item for item in journal.entries if getattr(item[0], "namespace", "aten") != "aten"]
    if not done:
        return function(*args, **kwargs)
    with _Replay(done):
        return function(*args, **kwargs)
