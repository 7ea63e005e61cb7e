"""The recorder of one example: a trace's, which also guards hooks and notes what needs the loop."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import Module
from torch.nn.modules import module as everywhere

from rushlight._batch.loop import NUMBER_DTYPES
from rushlight._batch.tensor import BatchTensor
from rushlight._capture import regions
from rushlight._capture.containers import HOOK_TABLES
from rushlight._capture.guards import HOOKS, Checks
from rushlight._capture.hooks import GLOBAL_TABLES
from rushlight._capture.inputs import Input
from rushlight._capture.lessons import Lessons
from rushlight._capture.origins import within
from rushlight._capture.signals import Refusal
from rushlight._engine.structure import Constant, Number, Structure, Tensor
from rushlight._trace.hooks import TracedHooks
from rushlight._trace.results import Results
from rushlight._trace.tracer import Tracer

_BATCH_NORMS = ("aten::batch_norm", "aten::native_batch_norm")
_TRAINING = 5  # the place of that flag among their arguments


class ExampleTracer(Tracer):
    def __init__(self, lessons: Lessons, checks: Checks) -> None:
        super().__init__(lessons, is_quiet=True, checks=checks)
        self.hooks = _GuardedHooks(self)
        self.obstacles: list[str] = []  # what a graph would not do as the loop does
        self.write_origins: dict[Input, str] = {}
        self.batch_norm = ""  # a warning, if there is one in training mode

    def leave_out(self, what: str, *, is_backward: bool = False) -> None:
        if self.differentiable or not is_backward:
            self.obstacles.append(f"it has {what.rstrip(',')}")

    def leave_out_print(self) -> None:
        self.obstacles.append(f"it prints{within(self.origins.current())}")

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        is_own = not self.watcher.paused  # and no part of another operator, such as instance_norm
        if is_own and func._schema.name in _BATCH_NORMS and args[_TRAINING]:
            self.batch_norm = self.batch_norm or (
                f"batch norm is in training mode{within(self.origins.current())}, so its "
                "statistics are per example"
            )
        return super().__torch_dispatch__(func, types, args, kwargs)

    def _settle(self, *arguments: Any) -> None:
        for found in self.tape.new_writes:
            self.write_origins.setdefault(found, self.tape.origin)
        super()._settle(*arguments)


def _hooks_of(module: Module) -> tuple[Any, ...]:
    """All that calling it depends on, besides its `forward`."""
    before = everywhere._global_forward_pre_hooks | module._forward_pre_hooks
    after = everywhere._global_forward_hooks | module._forward_hooks
    takes_kwargs = (
        module._forward_pre_hooks_with_kwargs
        | module._forward_hooks_with_kwargs
        | everywhere._global_forward_hooks_with_kwargs
    )
    return (
        len(before),
        any(module._get_backward_hooks()) or bool(module._get_backward_pre_hooks()),
        *[key in takes_kwargs for key in (*before, *after)],
        *before.values(),
        *after.values(),
    )


class _GuardedHooks(TracedHooks):
    """Forward hooks are part of the function, and are guarded as the rest of it is."""

    def _reach_hooks(self, module: Module) -> bool:
        reach = self._tracer.reach
        checks, source = reach.checks, reach.sources.get(id(module))
        has_common = any(vars(everywhere)[name] for name in GLOBAL_TABLES)
        has_own = any(vars(module)[name] for name in HOOK_TABLES)
        if self._is_new(-1):
            entries = checks.constant(f"the global {HOOKS}", vars(everywhere))
            if not has_common:
                checks.test("empty", entries, GLOBAL_TABLES)
        if source is None:  # the function made it, with whatever hooks it has
            source = checks.constant(f"a {type(module).__name__}", module) if has_common else None
        if source and self._is_new(source.register):
            path = f"{source.path}'s {HOOKS}"
            if has_own or has_common:
                hooks = checks.load("call", source, path, _hooks_of(module), _hooks_of)
                reach.visit(hooks, replaceable=False)
            else:
                checks.test("empty", reach.entries_of(source), HOOK_TABLES).path = path
        return has_own or has_common


class ExampleResults(Results):
    """Every tensor and every number is an output of its own."""

    def describe(self, result: Any) -> Structure:
        return self._describe(result, "")

    def _describe(self, value: Any, path: str, *, is_attribute: bool = False) -> Structure:
        name, tape = path or "output", self._tracer.tape
        if isinstance(value, BatchTensor):
            raise Refusal("it gives a BatchTensor for each example")
        if type(value) is torch.SymBool:
            return Tensor(self.add(name, regions.condition_of(self._tracer, value)))
        if type(value) in NUMBER_DTYPES:
            return Tensor(self.add(name, tape.scalar(value, NUMBER_DTYPES[type(value)])))
        value = tuple(value) if type(value) is torch.Size else value
        found = super()._describe(value, path, is_attribute=is_attribute)
        if isinstance(found, Constant) and type(found.value) in NUMBER_DTYPES:  # a pinned one
            return self._describe(found.value, path)
        return Tensor(found.index) if isinstance(found, Number) else found
