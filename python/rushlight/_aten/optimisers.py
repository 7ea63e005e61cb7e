"""The steps of PyTorch's optimisers with `fused=True`, and of `GradScaler`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from rushlight._aten.factories import all_of
from rushlight._aten.lists import WRITES, Writes, write_each
from rushlight._aten.pointwise import lerp
from rushlight._aten.table import Rows, Scalar, as_value, require
from rushlight._capture.traced import Traced
from rushlight._ir.values import Value

rows = Rows()

# From a parameter, its gradient, its state and the settings, to the next parameter and state. State
# that the optimiser has turned off is left out, and a count of steps is never changed. Numbers are
# doubles, in which eager works out its factors.
Rule: TypeAlias = Callable[..., Sequence[Value]]


def _decayed(parameter: Value, gradient: Value, weight_decay: Value) -> Value:
    rate = weight_decay.cast(parameter.dtype)
    return rate.equals(0).where(gradient, gradient + parameter * rate)


def _adam(
    parameter: Value,
    gradient: Value,
    mean: Value,
    square: Value,
    *peak_and_steps: Value,
    lr: Value,
    beta1: Value,
    beta2: Value,
    weight_decay: Value,
    eps: Value,
    amsgrad: bool,
    is_decoupled: bool,
) -> list[Value]:
    dtype = parameter.dtype
    *peak, steps = peak_and_steps
    require(len(peak) == amsgrad)
    if is_decoupled:
        parameter = parameter * (1 - lr * weight_decay).cast(dtype)
    else:
        gradient = _decayed(parameter, gradient, weight_decay)
    mean = lerp(mean, gradient, (1 - beta1).cast(dtype))
    square = square * beta2.cast(dtype) + (1 - beta2).cast(dtype) * gradient * gradient
    peak = [each.map("max", square) for each in peak]
    first, second = (1 - beta.map("pow", steps.cast(torch.float64)) for beta in (beta1, beta2))
    size = (peak[0] if peak else square).map("sqrt") / second.map("sqrt").cast(dtype)
    change = (lr / first).cast(dtype) * mean / (size + eps.cast(dtype))
    return [parameter - change, mean, square, *peak]


def _sgd(
    parameter: Value,
    gradient: Value,
    velocity: Value | None = None,
    *,
    lr: Value,
    weight_decay: Value,
    momentum: Value,
    dampening: Value,
    nesterov: bool,
    is_first_step: bool,
) -> list[Value]:
    dtype = parameter.dtype
    direction = _decayed(parameter, gradient, weight_decay)
    if velocity is None:
        return [parameter - direction * lr.cast(dtype)]
    carried = velocity * momentum.cast(dtype) + direction * (1 - dampening).cast(dtype)
    velocity = direction if is_first_step else carried
    direction = direction + velocity * momentum.cast(dtype) if nesterov else velocity
    return [parameter - direction * lr.cast(dtype), velocity]


def _adagrad(
    parameter: Value,
    gradient: Value,
    total: Value,
    steps: Value,
    *,
    lr: Value,
    lr_decay: Value,
    weight_decay: Value,
    eps: Value,
) -> list[Value]:
    dtype = parameter.dtype
    gradient = _decayed(parameter, gradient, weight_decay)
    total = total + gradient * gradient
    rate = (lr / (1 + (steps.cast(torch.float64) - 1) * lr_decay)).cast(dtype)
    return [parameter - rate * gradient / (total.map("sqrt") + eps.cast(dtype)), total]


def _add(name: str, rule: Rule) -> None:
    def step(
        tensors: Sequence[Traced],
        *,
        maximize: bool,
        grad_scale: Value | None = None,
        found_inf: Value | None = None,
        **settings: Any,
    ) -> Writes:
        parameter, gradient, *state = (tensor.value.widen() for tensor in tensors)
        require(parameter.dtype.is_floating_point and gradient.shape == parameter.shape)
        writes = []
        if grad_scale is not None:
            gradient = gradient / grad_scale.cast(gradient.dtype)
            writes.append((tensors[1], gradient))
        results = rule(parameter, -gradient if maximize else gradient, *state, **settings)
        writes += zip((tensors[0], *tensors[2:]), results, strict=False)
        if found_inf is None:
            return writes
        return [(old, found_inf.equals(1).where(old.value.widen(), new)) for old, new in writes]

    def build(*lists: list[Traced], **settings: Traced | Scalar | None) -> None:
        tape = lists[0][0].tape

        def as_double(setting: Traced | Scalar | None) -> Value | bool | None:
            if setting is None or isinstance(setting, bool):
                return setting
            number = setting.value.reshape(()) if isinstance(setting, Traced) else setting
            return as_value(tape, number, torch.float64)

        doubles: dict[str, Any] = {key: as_double(given) for key, given in settings.items()}
        each = zip(*filter(None, lists), strict=True)
        write_each([functools.partial(step, tensors, **doubles) for tensors in each])

    rows.add(f"_fused_{name}_ _fused_{name}_.tensor_lr", build, **WRITES)


_add("adam", functools.partial(_adam, is_decoupled=False))
_add("adamw", functools.partial(_adam, is_decoupled=True))
_add("sgd", _sgd)
_add("adagrad", _adagrad)


@rows("_amp_foreach_non_finite_check_and_unscale_", **WRITES)
def unscale(gradients: list[Traced], found_inf: Traced, factor: Traced) -> None:
    require(found_inf.dtype == factor.dtype == torch.float32)

    def step(gradient: Traced) -> Writes:
        require(gradient.dtype.is_floating_point)
        x = gradient.value.widen()
        found = all_of(x.map("abs") < math.inf).where(found_inf.value.reshape(()), 1)
        unscaled = x * factor.value.reshape(()).cast(x.dtype)
        return [(gradient, unscaled), (found_inf, found.reshape(found_inf.shape))]

    write_each([functools.partial(step, gradient) for gradient in gradients])
