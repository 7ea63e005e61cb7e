"""Turning what a row has built into the operator's result, with eager's gradient."""

from __future__ import annotations

from typing import Any

import torch

from rushlight._capture.modes import records_gradients
from rushlight._capture.operators import Operator
from rushlight._capture.signals import Decline, Refusal
from rushlight._capture.symbolic import to_torch
from rushlight._capture.tape import Tape
from rushlight._capture.traced import Traced
from rushlight._capture.wrapper import Wrapper
from rushlight._ir.sizes import Size
from rushlight._ir.values import Value


class Outcome:
    """One call of a row, on these tensors."""

    def __init__(
        self, tape: Tape, operator: Operator, tensors: list[torch.Tensor], operands: list[Traced]
    ) -> None:
        assert operator.row is not None
        self._tape = tape
        self._row = row = operator.row
        self._saves_result = operator.saves_result
        self._out_may_be_operand = operator.out_may_be_operand
        self._tensors = tensors
        self._operands = operands
        self._reads_gradient = any(operand.needs_grad for operand in operands)
        self._is_tracked = self._reads_gradient and row.has_gradient and records_gradients()
        for operand in operands if self._is_tracked else ():
            operand.is_used = True
        if self._is_tracked and operator.saves_operands:
            for operand in operands[operator.in_place :]:  # what is overwritten is saved as a copy
                operand.storage.is_saved = True

    def present(self, leaf: Any) -> Any:
        if isinstance(leaf, Value):
            leaf = Traced.new(self._tape, leaf, self._row.order(leaf, self._operands))
        if not isinstance(leaf, Traced):
            return to_torch(leaf) if isinstance(leaf, Size) else leaf
        for tensor, operand in zip(self._tensors, self._operands, strict=True):
            if operand is leaf:
                return tensor
        has_gradient = self._reads_gradient and leaf.dtype.is_floating_point
        return Wrapper.of(self._route_gradient(leaf) if has_gradient else leaf)

    def _route_gradient(self, result: Traced) -> Traced:
        storage = result.storage
        is_view = any(operand.storage is storage for operand in self._operands)
        if self._is_tracked:
            storage.needs_grad |= not is_view
            storage.is_saved |= self._saves_result
            if result.needs_grad and self._is_shared(result.value):
                result.stand_apart()
        elif is_view:
            return result.detached() if result.needs_grad else result
        else:
            storage.current = storage.value.detach()
            storage.version += 1
        return result

    def _is_shared(self, value: Value) -> bool:
        return any(t.needs_grad and t.value.id == value.id for t in self._operands)

    def store(self, result: Value | Traced) -> torch.Tensor:
        """Finish an in-place operator, given the result of its functional form."""
        tensor, target = self._tensors[0], self._operands[0]
        if result is target:
            return tensor
        if self._row.is_view:
            assert isinstance(result, Traced)
            if older := target.whole_input:
                raise Refusal(f"it changes the shape of {older.source.path} in place")
            assert isinstance(tensor, Wrapper)
            tensor.retarget(result)
            return tensor
        value = result.value if isinstance(result, Traced) else result
        if value.shape != target.shape or not torch.can_cast(value.dtype, target.dtype):
            raise Decline("the result does not fit the tensor that it is written to")
        if any(target.overlaps_in_part(other) for other in self._operands[1:]):
            raise Refusal("it writes to a tensor that overlaps another operand")
        value = value.cast(target.dtype)
        target.count_write()
        if not (self._reads_gradient and value.dtype.is_floating_point):
            target.write(value)
        elif self._is_tracked:
            self._write_tracked(target, value.detach(value) if self._is_shared(value) else value)
        elif target.needs_grad and records_gradients():  # as by fill_, whose gradient is zero
            self._write_tracked(
                target, self._tape.scalar(True, torch.bool).where(value.detach(), target.value)
            )
        else:
            target.overwrite(value.detach())
        return tensor

    def store_out(self, out: torch.Tensor, target: Traced, result: Any) -> torch.Tensor:
        value = result.value if isinstance(result, Traced) else result
        is_differentiated = records_gradients() and (self._reads_gradient or target.needs_grad)
        if is_differentiated or (value.shape, value.dtype) != (target.shape, target.dtype):
            raise Decline("no native form for this `out`")
        sharers = [
            other
            for other in self._operands
            if other.storage is target.storage or target.overlaps_in_part(other)
        ]
        if any(other is not target or not self._out_may_be_operand for other in sharers):
            raise Decline("`out` shares memory with an operand")
        target.overwrite(value.detach() if value.dtype.is_floating_point else value)
        target.count_write()
        return out

    def _write_tracked(self, target: Traced, value: Value) -> None:
        storage = target.storage
        if target.has_variable:
            self._tape.need_real_leaves("it writes in place to a leaf that requires grad")
        if target.is_detached:
            raise Refusal("it writes a tensor that needs a gradient into a detached one")
        target.write(value)
        storage.is_saved |= self._saves_result
        if storage.input is not None:
            storage.input.is_tracked = True
        if not storage.needs_grad:
            storage.needs_grad = True
            for wrapper in self._tape.live_wrappers():
                if wrapper._traced.storage is storage:
                    wrapper.requires_grad = wrapper._traced.needs_grad
