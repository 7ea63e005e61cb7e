"""What PyTorch's autograd calls for the gradients of activations, losses, views and padding.

Lazy tensors see these operators, since that autograd runs above them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from rushlight._aten import activations, copies, losses, views
from rushlight._aten.activations import settings_like
from rushlight._aten.gradients import backward_of, gradient_of, pullback
from rushlight._aten.indexing import embedding, flat, masked_scatter
from rushlight._aten.pointwise import mul
from rushlight._aten.table import (
    Function,
    Rows,
    Scalar,
    like_image,
    like_operands,
    promote,
    require,
)
from rushlight._capture.tape import Tape
from rushlight._capture.traced import Traced
from rushlight._ir.sizes import Int, product
from rushlight._ir.values import Value

rows = Rows()
elementwise = functools.partial(rows.add, order=like_operands, takes_reals=True)


def of_two(names: str) -> Callable[[Function], Function]:
    """A formula of a gradient and a saved tensor, which promote and broadcast."""

    def decorate(formula: Function) -> Function:
        def build(dy: Value, saved: Value, *args: Any) -> Value:
            dy, saved = promote(dy, saved)
            require(dy.dtype.is_floating_point)
            wide = saved.widen()
            result: Value = formula(dy.widen(), wide, *settings_like(wide, args))
            return result.cast(dy.dtype)

        elementwise(names, build)
        return formula

    return decorate


for _name in ("gelu", "silu", "mish", "softplus", "hardsigmoid", "hardswish", "hardshrink"):
    elementwise(f"{_name}_backward", backward_of(activations.rows[f"{_name}.default"].build))
rows.add("glu_backward", backward_of(activations.rows["glu.default"].build))
rows["softshrink_backward.default"] = rows["hardshrink_backward.default"]

of_two("tanh_backward")(lambda dy, y: dy.map("tanh_grad", y))
of_two("sigmoid_backward")(lambda dy, y: dy * ((1 - y) * y))
of_two("threshold_backward")(lambda dy, x, limit: (x <= limit).where(0, dy))
of_two("hardtanh_backward")(lambda dy, x, least, most: ((x > least) & (x < most)).where(dy, 0))


@of_two("logit_backward")
def logit_backward(dy: Value, x: Value, eps: float | None = None) -> Value:
    least, outside = (0, float("nan")) if eps is None else (eps, 0)
    return ((x < least) | (x > 1 - least)).where(outside, dy / (x * (1 - x)))


@rows("log_sigmoid_backward", order=like_operands)
def log_sigmoid_backward(dy: Value, x: Value, _buffer: Value) -> Value:
    return gradient_of(activations.rows["log_sigmoid.default"].build, x, dy)


@rows("leaky_relu_backward", order=like_operands, takes_reals=True)
def leaky_relu_backward(dy: Value, saved: Value, slope: Scalar, is_result: bool) -> Value:
    require(not is_result or float(slope) >= 0)  # or a result does not show its operand's sign
    return gradient_of(lambda x: activations.rows["leaky_relu.default"].build(x, slope), saved, dy)


@rows("elu_backward", order=like_operands, varying=("alpha", "scale", "input_scale"))
def elu_backward(
    dy: Value, alpha: float, scale: float, input_scale: float, is_result: bool, saved: Value
) -> Value:
    require(not is_result or alpha >= 0)
    x = saved.widen()
    alpha, scale, input_scale = settings_like(x, (alpha, scale, input_scale))
    depth = alpha * scale
    curve = x + depth if is_result else (x * input_scale).map("exp") * depth
    return (dy.widen() * (x <= 0).where(curve * input_scale, scale)).cast(saved.dtype)


@rows("_prelu_kernel_backward", order=like_operands)
def prelu_backward(dy: Value, x: Value, weight: Value) -> tuple[Value, ...]:
    """Autograd sums the weight's gradient by itself."""
    operands = [x, weight.expand(x.shape)]
    return tuple(pullback(lambda *both: [activations.prelu(*both)], operands, [dy]))


@rows("native_dropout_backward", order=like_operands, takes_reals=True)
def dropout_backward(dy: Value, kept: Value, scale: Scalar) -> Value:
    require(dy.dtype.is_floating_point)
    return mul(mul(dy, kept), scale)


def _loss_backward(loss: Callable[..., Value]) -> Callable[..., Value]:
    """The gradient has the shape of the errors, and autograd sums it to that of the operand."""

    def build(dy: Value, x: Value, target: Value, *settings: Any) -> Value:
        x = x.cast(dy.dtype).expand(x.map("add", target.cast(x.dtype)).shape)
        return gradient_of(lambda operand: loss(operand, target.cast(dy.dtype), *settings), x, dy)

    return build


for _name in ("mse_loss", "huber_loss", "smooth_l1_loss", "soft_margin_loss"):
    rows.add(f"{_name}_backward", _loss_backward(getattr(losses, _name)), varying=("beta", "delta"))
rows.add("binary_cross_entropy_backward", backward_of(losses.binary_cross_entropy))
rows.add("multi_margin_loss_backward", backward_of(losses.multi_margin_loss))


@rows("multilabel_margin_loss_backward", takes_tape=True)
def multilabel_backward(tape: Tape, dy: Value, x: Value, *settings: Any) -> Value:
    return gradient_of(lambda s: losses.multilabel_margin_loss(tape, s, *settings[:-1])[0], x, dy)


@rows("nll_loss_backward nll_loss2d_backward")
def nll_loss_backward(dy: Value, x: Value, *settings: Any) -> Value:
    return gradient_of(lambda logs: losses.nll_loss(logs, *settings[:-1]), x, dy)


def zeros_of(dy: Value, shape: Sequence[Int]) -> Value:
    """Stands for the operand of a linear operator, whose gradient does not depend on it."""
    require(dy.dtype.is_floating_point)
    return dy.graph.full(shape, 0, dy.dtype)


def _view_backward(take_view: Callable[..., Traced]) -> Callable[..., Value]:
    def build(tape: Tape, dy: Value, shape: Sequence[Int], *settings: Any) -> Value:
        def forward(x: Value) -> Value:
            return take_view(Traced.new(tape, x), *settings).value

        return gradient_of(forward, zeros_of(dy, shape), dy)

    return build


rows.add("slice_backward", _view_backward(views.slice_of), takes_tape=True)
rows.add("select_backward", _view_backward(views.select), takes_tape=True)
rows.add("diagonal_backward", _view_backward(views.diagonal), takes_tape=True)
rows.add("unfold_backward", _view_backward(views.unfold), takes_tape=True)

for _name in ("reflection", "replication"):
    rows.add(
        " ".join(f"{_name}_pad{rank}d_backward" for rank in (1, 2, 3)),
        backward_of(copies.rows[f"{_name}_pad1d.default"].build),
        order=like_image,
    )


@rows("embedding_dense_backward")
def embedding_backward(dy: Value, index: Value, count: Int, *options: Any) -> Value:
    table = zeros_of(dy, (count, dy.shape[-1]))
    return gradient_of(lambda weight: embedding(weight, index, *options), table, dy)


@rows("masked_scatter_backward")
def masked_scatter_backward(dy: Value, mask: Value, shape: Sequence[Int]) -> Value:
    require(mask.dtype == torch.bool)
    source = zeros_of(dy, (product(shape),))
    chosen = flat(mask.expand(dy.shape))
    return gradient_of(lambda s: masked_scatter(flat(dy), chosen, s), source, flat(dy)).reshape(
        shape
    )
