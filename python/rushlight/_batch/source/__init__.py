"""Recording Python's own branches and loops as regions.

A function is rewritten only once it is seen to test a tensor or a symbolic size, and the recording
then starts again. Its new code stands in for the old until the call ends.

- `noticing` finds those functions, and `compiling` their source.
- `jumps`, `variables`, `statements` and `expressions` rewrite it into calls of `runtime`.
- `branches` and `loops` record the regions. `heap` finds what a region has changed, and `forms`
  turns that into the region's values and back.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from rushlight._batch.source import session
from rushlight._batch.source.noticing import Rewrites
from rushlight._capture.patches import active_recorder


class _Converted:
    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.__wrapped__ = function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        recorder = active_recorder()
        if recorder is None or not recorder.tape.is_closed or session.current():
            return self.__wrapped__(*args, **kwargs)
        return Rewrites(recorder.tape.lessons).record(recorder, self.__wrapped__, args, kwargs)


def convert(function: Callable[..., Any]) -> Callable[..., Any]:
    """A callable that does the same, and whose control flow a closed recording takes in whole.

    While it is recorded it may raise `Restart`, or `Refusal` for what no region can hold.
    """
    return _Converted(function)
