"""Recording what a function asks of autograd: gradients, custom Functions and checkpoints."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.utils.checkpoint

from rushlight._capture.legs import Pause, call_with
from rushlight._capture.modes import records_gradients
from rushlight._capture.traced import Traced
from rushlight._capture.wrapper import Wrapper

if TYPE_CHECKING:
    from rushlight._capture.inputs import Input
    from rushlight._capture.recorder import Recorder

_CHECKPOINT_OPTIONS = (
    *("use_reentrant", "context_fn", "determinism_check"),
    *("debug", "early_stop", "preserve_rng_state"),
)


def run_function(kind: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return vars(torch._C._FunctionBase)["apply"].__get__(None, kind)(*args, **kwargs)


def apply_function(
    recorder: Recorder, kind: type, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """A Function that is to have a backward runs in PyTorch. Any other is traced through."""
    tensors = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, torch.Tensor)]
    if recorder.handover or recorder.intercept(recorder.differentiates, tensors):
        return recorder.pause(Pause(kind.__name__, run_function), [kind, args, kwargs])
    return run_function(kind, args, kwargs)


def _run_checkpoint(
    compiled: Callable[..., Any], function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    return torch.utils.checkpoint.checkpoint(functools.partial(compiled, function), *args, **kwargs)


def checkpoint(recorder: Recorder, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """PyTorch's checkpointing runs in a pause, around a compiled function of its own."""
    if recorder.handover:
        return torch.utils.checkpoint.checkpoint.__wrapped__(function, *args, **kwargs)  # type: ignore[attr-defined]
    if recorder.tape.is_closed or not records_gradients():
        return function(*args, **{k: v for k, v in kwargs.items() if k not in _CHECKPOINT_OPTIONS})
    recorder.saw_grad_mode = True
    compiled = recorder.compile_part(recorder.reach.checks.leg)
    pause = Pause("a checkpoint", functools.partial(_run_checkpoint, compiled))
    return recorder.pause(pause, [function, args, kwargs])


def differentiate(
    engine: Callable[..., Any], recorder: Recorder, /, *args: Any, **kwargs: Any
) -> Any:
    """`autograd.grad` becomes part of the graph if it can. Otherwise PyTorch's engine runs."""
    if not recorder.handover and not kwargs["accumulate_grad"]:
        found = recorder.intercept(_differentiate_graph, recorder, *args)
        if found is not None:
            return found
    return recorder.pause(Pause("autograd", call_with), [engine, args, kwargs])


def _differentiate_graph(
    recorder: Recorder,
    outputs: Sequence[Any],
    seeds: Sequence[Any],
    _retain_graph: bool,
    create_graph: bool,
    inputs: Sequence[Any],
    allow_unused: bool,
) -> tuple[torch.Tensor | None, ...] | None:
    tensors = [*outputs, *seeds, *inputs]
    if not all(isinstance(tensor, torch.Tensor) for tensor in tensors):
        return None
    recorder.saw_grad_mode = True
    recorder.catch_up(tensors)
    if recorder.handover:
        return None
    ends, starts, targets = ([recorder.trace(t) for t in part] for part in (outputs, seeds, inputs))
    if not all(traced.needs_grad for traced in ends + targets):
        return None
    seed_values = [seed.value.cast(end.dtype) for seed, end in zip(starts, ends, strict=True)]
    end_values, target_values = ([traced.value for traced in part] for part in (ends, targets))
    if not _stays_in_leg(recorder, targets):
        return None
    tape = recorder.tape
    gradients = tape.gradients(end_values, seed_values, target_values)
    if not allow_unused and None in gradients:
        return None

    variables = [f.operand().value for f in recorder.inputs.read() if f.needs_grad]
    results: list[torch.Tensor | None] = []
    for gradient, target in zip(gradients, targets, strict=True):
        if gradient is None:
            results.append(None)
            continue
        needs_grad = create_graph and any(tape.gradients([gradient], [gradient], variables))
        traced = Traced.new(tape, gradient.detach(gradient if needs_grad else None), target.order)
        traced.storage.needs_grad = needs_grad
        results.append(Wrapper.of(traced))
    return tuple(results)


def _stays_in_leg(recorder: Recorder, targets: Sequence[Traced]) -> bool:
    """Guards whether this leg's graph holds every path to the targets, and none has a hook."""
    older = {found for traced in targets if (found := traced.whole_input)}
    if not older:
        return True
    if any(found.written for found in older):
        return False
    others = [found for found in recorder.inputs.read() if found.needs_grad]
    if len(older) == 1:
        others = [found for found in others if found not in older]
    conditions = [(found, _is_leaf) for found in others]
    conditions += [(found, _has_no_hooks) for found in older]
    return all(_expect(recorder, found, condition) for found, condition in conditions)


def _is_leaf(tensor: torch.Tensor) -> bool:
    return tensor.is_leaf


def _has_no_hooks(tensor: torch.Tensor) -> bool:
    return not (tensor._backward_hooks or tensor.retains_grad)


def _expect(recorder: Recorder, found: Input, condition: Callable[[torch.Tensor], bool]) -> bool:
    checks = recorder.reach.checks
    holds: bool = recorder.tape.observe(lambda: condition(found.tensor))
    path = f"the place in autograd of {found.source.path}"
    source = checks.load("call", found.source, path, holds, condition)
    source.load.once(fleeting=True)
    checks.test("is", source, holds).once(fleeting=True)
    return holds
