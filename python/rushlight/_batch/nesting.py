"""Calling a batched function inside `compile`, `trace` or another batched function."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from rushlight._batch.arguments import Call
from rushlight._batch.in_trace import trace_call
from rushlight._capture.legs import Pause
from rushlight._trace.tracer import Tracer

if TYPE_CHECKING:
    from rushlight._batch.cache import BatchCache
    from rushlight._capture.recorder import Recorder


def call_inside(
    recorder: Recorder, cache: BatchCache, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """With no batch among its arguments, it is the function for one example."""
    call = recorder.intercept(
        functools.partial(Call, args, kwargs, has_self=cache.subject.has_self)
    )
    if not call.batches:
        return cache.subject.function(*args, **kwargs)
    if isinstance(recorder, Tracer) and recorder.outside:
        return trace_call(recorder, cache, call)
    return recorder.pause(Pause("a batched function", cache.call), [args, kwargs])
