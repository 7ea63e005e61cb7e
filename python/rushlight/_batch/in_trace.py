"""Calling a batched function inside `trace`, which copies in the graph for any batch.

The trace stands aside while one example is recorded, and its tensors are real ones meanwhile.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.overrides import _pop_mode_temporarily

from rushlight._batch.capturing import Capturer
from rushlight._batch.recording import Subject, Unbatchable
from rushlight._capture.environment import lock
from rushlight._capture.fallback import packed
from rushlight._capture.lessons import Lessons
from rushlight._capture.modes import Settings
from rushlight._capture.signals import Refusal
from rushlight._capture.wrapper import Wrapper
from rushlight._errors import Error
from rushlight._ir.sizes import hint, is_static
from rushlight._trace.inlining import inline

if TYPE_CHECKING:
    from rushlight._batch.arguments import Call
    from rushlight._batch.cache import BatchCache
    from rushlight._batch.entry import Entry
    from rushlight._trace.tracer import Tracer


def trace_call(tracer: Tracer, cache: BatchCache, call: Call) -> Any:
    """The function's own cache is neither read nor filled: a trace depends on no earlier call."""
    pairs = tracer.aside(_with_values, tracer)
    varying = {id(wrapper) for wrapper, _ in pairs if not is_static(wrapper._traced.shape)}
    try:
        with _standing_aside(tracer), _as_real(pairs):
            entry, found = _capture(cache.subject, call, dynamic=False)
            if any(id(tensor) in varying for tensor in found):
                entry, found = _capture(cache.subject, call, dynamic=True)
    except Unbatchable as stop:
        tracer.refuse(f"a batched function would run as a loop over the examples: {stop.reason}")
    for host in entry.recorded.blueprint.hosts:
        if host.reason and cache.fullgraph:
            tracer.refuse(f"fullgraph=True, but {host.name} is left to PyTorch: {host.why}")
    if entry.recorded.batch_norm:
        tracer.warn(entry.recorded.batch_norm)

    slots = entry.slots
    batches = [batch._with_dims(slot.dims) for batch, slot in zip(found, slots, strict=False)]
    made = inline(tracer, entry.executable, entry.flatten(batches, found[len(slots) :]), (), {})
    return entry.recorded.result.build(made, ())


def _capture(subject: Subject, call: Call, *, dynamic: bool) -> tuple[Entry, list[Any]]:
    """Also gives the call's batches and shared tensors, in the order of the graph's inputs."""
    fresh = dataclasses.replace(subject, lessons=Lessons(dynamic=dynamic))
    entry = Capturer(fresh).capture(call, call.batches)
    guards = entry.recorded.guards
    match = guards.match(call.args, call.kwargs)
    if isinstance(match, int):
        raise Unbatchable(f"{guards.miss(match)} since the call was recorded", guards)
    return entry, list(match.take(entry.recorded.registers))


def _with_values(tracer: Tracer) -> list[tuple[Wrapper, Tensor]]:
    """Each tensor that the traced function still holds, and a real one with its present values."""
    pairs = []
    for wrapper in tracer.tape.live_wrappers():
        traced = wrapper._traced
        try:
            value, packing = packed(traced)
            real = packing.unpack(tracer.tape.evaluate([value])[0]).detach()
        except (Error, Refusal):  # it was left behind by a region
            real = torch.zeros(list(map(hint, traced.shape)), dtype=traced.dtype)
        pairs.append((wrapper, real.requires_grad_(wrapper.requires_grad)))
    return pairs


@contextlib.contextmanager
def _standing_aside(tracer: Tracer) -> Iterator[None]:
    """With nothing watching, but in the grad mode and autocast that the function has set."""
    assert tracer.outside is not None
    settings = Settings.current()
    with contextlib.ExitStack() as restore:
        for context in (tracer.outside(), settings.applied(), lock):
            restore.enter_context(context)
        for _ in range(torch._C._len_torch_function_stack()):
            restore.enter_context(_pop_mode_temporarily())
        yield


@contextlib.contextmanager
def _as_real(pairs: Sequence[tuple[Wrapper, Tensor]]) -> Iterator[None]:
    """The objects stay the same, wherever they are held: in arguments, closures or attributes."""
    with contextlib.ExitStack() as restore:
        for wrapper, real in pairs:
            vars(real).update(wrapper.attributes())
            _exchange(wrapper, real)
            restore.callback(_exchange, wrapper, real)
        yield


def _exchange(one: Tensor, other: Tensor) -> None:
    one.__class__, other.__class__ = type(other), type(one)
    one.__dict__, other.__dict__ = other.__dict__, one.__dict__
    torch._C._swap_tensor_impl(one, other)
