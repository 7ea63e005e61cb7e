"""Stand-ins for `torch.cond` and `torch.while_loop`, which would otherwise start Dynamo."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch.utils import _pytree as pytree

from rushlight._capture import regions
from rushlight._capture.origins import within
from rushlight._capture.signals import NeedsLoop
from rushlight._errors import Error

if TYPE_CHECKING:
    from rushlight._capture.patches import Change
    from rushlight._capture.recorder import Recorder

_COND, _WHILE_LOOP = torch.cond.__code__, torch.while_loop.__code__

# What runs the graph of an exported program, each node from a frame of its own.
_INTERPRETER = "rushlight._backend.interpreter"

_WRITES = (
    "a branch or a loop writes to a tensor from outside it, which PyTorch allows only under "
    "torch.no_grad"
)


def keeps_test(recorder: Recorder | None, frame: FrameType) -> bool:
    """Whether a test of sizes that this frame makes may be meant as a region's condition.

    Outside a region, `compile` does better to guard on it.
    """
    if recorder is None or recorder.watcher.paused:
        return False
    if recorder.defers_tests:
        return True
    if not (recorder.tape.is_closed or recorder.tape.scopes):
        return False
    names, entries = frame.f_code.co_names, frame.f_globals
    return (
        "cond" in names
        or (frame.f_back is not None and frame.f_back.f_globals.get("__name__") == _INTERPRETER)
        or any(entries.get(name) is torch.cond for name in names)
    )


def _is_unrolled(recorder: Recorder) -> bool:
    """Whether `compile` follows the one path that this call takes, and guards on it."""
    if recorder.handover:
        return True
    if torch._C._are_functorch_transforms_active():
        raise NeedsLoop("it uses a branch or a loop under a torch.func transform")
    return recorder.origins.current() in recorder.tape.lessons.unrolled


def _cond(
    recorder: Recorder,
    no_writes: str,
    pred: Any,
    true_fn: Callable[..., Any],
    false_fn: Callable[..., Any],
    operands: Sequence[Any],
) -> Any:
    is_known = isinstance(pred, bool | int | float) or (
        isinstance(pred, torch.SymBool) and pred.node.is_constant()
    )
    if is_known or _is_unrolled(recorder):
        return true_fn(*operands) if pred else false_fn(*operands)
    if not isinstance(operands, tuple | list):
        where = recorder.origins.current()
        raise Error(f"the operands of torch.cond must be in a tuple or a list{within(where)}")
    ways = [functools.partial(way, *operands) for way in (true_fn, false_fn)]
    return regions.branch(recorder, pred, ways, no_writes)


def _while_loop(
    recorder: Recorder,
    no_writes: str,
    cond_fn: Callable[..., Any],
    body_fn: Callable[..., Any],
    carried_inputs: Sequence[Any],
    additional_inputs: Sequence[Any] = (),
    **_which_are_written: str,
) -> Any:
    def as_state(values: Any) -> tuple[Any, ...]:
        if not isinstance(values, tuple | list):
            where = recorder.origins.current()
            raise Error(f"torch.while_loop carries its values in a tuple or a list{within(where)}")
        return tuple(values)

    def test(state: tuple[Any, ...]) -> Any:
        return cond_fn(*state, *additional_inputs)

    def step(state: tuple[Any, ...]) -> tuple[Any, ...]:
        return as_state(body_fn(*state, *additional_inputs))

    state = as_state(carried_inputs)
    if not _is_unrolled(recorder):
        return regions.loop(recorder, test, step, state, no_writes)
    state = pytree.tree_map_only(torch.Tensor, torch.clone, state)
    while test(state):
        state = step(state)
    return state


def stand_ins(active: Callable[[], Recorder | None]) -> Iterator[Change]:
    """Callers may hold the two functions themselves, so those cannot be replaced.

    Each goes straight to its operator if it is told that Dynamo is at work.
    """
    is_compiling = torch.compiler.is_dynamo_compiling

    def is_dynamo_compiling() -> bool:
        asker = sys._getframe(1).f_code
        return ((asker is _COND or asker is _WHILE_LOOP) and active() is not None) or is_compiling()

    def diverted(original: Callable[..., Any], recorded: Callable[..., Any]) -> Callable[..., Any]:
        def call(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
            recorder, caller = active(), sys._getframe(1)
            if recorder is None:
                return original(operator, *args, **kwargs)
            is_public = caller.f_code is _COND or caller.f_code is _WHILE_LOOP
            if caller.f_code is _WHILE_LOOP:  # which has flattened them
                args = tuple(caller.f_locals[n] for n in ("cond_fn", "body_fn", "carried_inputs"))
            no_writes = _WRITES if is_public and torch.is_grad_enabled() else ""
            return recorded(recorder, no_writes, *args, **kwargs)

        return call

    yield torch.compiler, "is_dynamo_compiling", is_dynamo_compiling
    for name, recorded in (("cond", _cond), ("while_loop", _while_loop)):
        kind = type(getattr(torch.ops.higher_order, name))
        yield kind, "__call__", diverted(kind.__call__, recorded)
