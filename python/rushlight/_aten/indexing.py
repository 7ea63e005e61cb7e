"""Reading and writing at positions that tensors hold."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from rushlight._aten.gradients import differentiated_as
from rushlight._aten.reductions import vector_norm
from rushlight._aten.table import Rows, Scalar, axis_of, fill_value, like_first, require, same_dtype
from rushlight._capture.strides import inverse
from rushlight._capture.tape import Tape
from rushlight._ir.sizes import Int, Shape, known_equal, larger, product
from rushlight._ir.values import Value, broadcast_shape, concat

rows = Rows()

# The values of scatter_mode in C.
SCATTER_MODES = {"set": 0, "sum": 1, "add": 1, "prod": 2, "multiply": 2, "amin": 3, "amax": 4}


def as_positions(index: Value) -> Value:
    require(index.dtype in (torch.int32, torch.int64))
    return index.cast(torch.int64)


def flat(x: Value) -> Value:
    return x.reshape((product(x.shape),))


def _with_axis(x: Value) -> Value:
    """A scalar is indexed as a vector of one element."""
    return x.reshape(x.shape or (1,))


def _scatter(x: Value, index: Value, updates: Value, axis: int, mode: str) -> Value:
    if x.dtype == torch.bool:
        mode = {"sum": "amax", "add": "amax", "prod": "amin", "multiply": "amin"}.get(mode, mode)
    return x.emit("scatter", index, updates, at=(axis, SCATTER_MODES[mode]))


def _if_sparse(*_: object, sparse_grad: bool = False) -> str | None:
    return "its gradient is sparse" if sparse_grad else None


def _if_sparse_embedding(
    _weight: object, _index: object, _padding: Int = -1, _scale: bool = False, sparse: bool = False
) -> str | None:
    return _if_sparse(sparse_grad=sparse)


@rows("embedding", gradient_obstacle=_if_sparse_embedding)
def embedding(
    weight: Value,
    index: Value,
    padding: Int = -1,
    by_frequency: bool = False,
    _sparse: bool = False,
) -> Value:
    """The options bear on the gradient alone, which goes through `shared` and not the result."""
    require(weight.rank == 2)
    index = as_positions(index)
    shared = result = weight.emit("take", index, at=(0,))
    if by_frequency:
        ones = weight.graph.full(flat(index).shape, 1, torch.int64)
        zeros = weight.graph.full(weight.shape[:1], 0, torch.int64)
        counts = _scatter(zeros, flat(index), ones, 0, "add").emit("take", index, at=(0,))
        shared = shared / counts.unsqueeze(-1).cast(weight.dtype)
    if padding >= 0:
        shared = index.unsqueeze(-1).equals(padding).where(0, shared)
    return result if shared is result else result.detach(onto=shared)


@rows("embedding_renorm", order=like_first, gradient_obstacle=lambda *_: "it has no gradient")
def embedding_renorm(weight: Value, index: Value, limit: float, order: float) -> Value:
    """A row that is named twice is written twice, with the same numbers."""
    require(weight.rank == 2 and weight.dtype.is_floating_point)
    named = flat(as_positions(index)).emit("wrap_index", at=weight.shape[:1])
    chosen = weight.take(named)
    norms = vector_norm(chosen, order, 1, True).cast(torch.float64)
    scales = (norms > limit).where(limit / (norms + 1e-7), 1).cast(chosen.widen().dtype)
    return _scatter_slices(weight, 0, named, (chosen.widen() * scales).cast(weight.dtype), "set")


@rows("index_select")
def index_select(x: Value, dim: int, index: Value) -> Value:
    require(index.rank <= 1)
    taken = _with_axis(x).take(flat(as_positions(index)), axis_of(dim, x.rank))
    return taken if x.rank else taken.reshape(())


@rows("take")
def take(x: Value, index: Value) -> Value:
    require(index.dtype == torch.int64)
    return flat(x).emit("take", index.emit("wrap_index", at=(product(x.shape),)), at=(0,))


@rows("put", order=like_first)
def put(x: Value, index: Value, source: Value, accumulate: bool = False) -> Value:
    require(index.dtype == torch.int64 and product(index.shape) == product(source.shape))
    wrapped = flat(index).emit("wrap_index", at=(product(x.shape),))
    mode = "sum" if accumulate else "set"
    return _scatter(flat(x), wrapped, flat(source), 0, mode).reshape(x.shape)


def _cropped(x: Value, shape: Shape, keep: int | None = None) -> Value:
    """The corner of `x` that has this shape, on every axis but one."""
    require(x.rank == len(shape))
    for axis, size in enumerate(shape):
        if axis != keep and not known_equal(size, x.shape[axis]):
            x = x.slice(axis, 0, size)
    return x


@rows("gather", gradient_obstacle=_if_sparse)
def gather(x: Value, dim: int, index: Value, *, sparse_grad: bool = False) -> Value:  # noqa: ARG001
    axis = axis_of(dim, x.rank)
    if known_equal(product(index.shape), 0):  # whatever its shape
        return flat(x).slice(0, 0, 0).reshape(index.shape)
    positions = as_positions(_with_axis(index))
    corner = _cropped(_with_axis(x), positions.shape, axis)
    return corner.emit("gather", positions, at=(axis,)).reshape(index.shape)


@rows("take_along_dim")
def take_along_dim(x: Value, index: Value, dim: int | None = None) -> Value:
    require(index.dtype == torch.int64)
    if dim is None:
        return flat(x).take(flat(index))
    require(x.rank and x.rank == index.rank)
    axis = axis_of(dim, x.rank)
    shape = broadcast_shape([(*v.shape[:axis], 1, *v.shape[axis + 1 :]) for v in (x, index)])
    x, index = (v.expand((*shape[:axis], v.shape[axis], *shape[axis + 1 :])) for v in (x, index))
    return x.emit("gather", index.map("mod", larger(x.shape[axis], 1)), at=(axis,))


@rows("scatter.src scatter.value scatter.reduce scatter.value_reduce", takes_reals=True)
def scatter(
    x: Value, dim: int, index: Value, source: Value | Scalar, *, reduce: str = "set"
) -> Value:
    axis, index = axis_of(dim, x.rank), _with_axis(index)
    if x.rank == 0:
        return scatter(flat(x), 0, index, source, reduce=reduce).reshape(())
    if known_equal(product(index.shape), 0) and (
        index.rank != x.rank or index.dtype != torch.int64
    ):
        index = index.cast(torch.int64)  # eager minds neither its shape nor its dtype
        nothing = flat(source).slice(0, 0, 0) if isinstance(source, Value) else source
        return scatter(flat(x), 0, flat(index), nothing, reduce=reduce).reshape(x.shape)
    if isinstance(source, Value):
        updates = _cropped(_with_axis(source), index.shape)
    else:
        updates = fill_value(x.graph, source, x.dtype).expand(index.shape)

    def into(whole: Value, first: int) -> Value:
        """Narrow each axis that the index does not span, scatter, and put the result back."""
        for other in range(first, x.rank):
            if other != axis and not known_equal(index.shape[other], x.shape[other]):
                part = into(whole.slice(other, 0, index.shape[other]), other + 1)
                return whole.emit("update", part, at=(other, 0, 1))
        return _scatter(whole, as_positions(index), updates, axis, reduce)

    require(index.rank == x.rank)
    return into(x, 0)


@rows("scatter_add")
def scatter_add(x: Value, dim: int, index: Value, source: Value) -> Value:
    return scatter(x, dim, index, source, reduce="sum")


def _scatter_extreme_alone(x: Value, dim: int, index: Value, source: Value, reduce: str) -> Value:
    # Any of the updates that land on an element is neutral for its extremes.
    result = scatter(scatter(x, dim, index, source), dim, index, source, reduce=reduce)

    def model() -> Value:
        """In eager, a replaced element that ties with the result takes a share, and drops it."""
        replaced = scatter(x.graph.full(x.shape, False, torch.bool), dim, index, True)
        rival = x.equals(result).where(x.detach(), -math.inf if reduce == "amax" else math.inf)
        return scatter(replaced.where(rival, x), dim, index, source, reduce=reduce)

    return differentiated_as(result, model)


@rows("scatter_reduce.two")
def scatter_reduce(
    x: Value, dim: int, index: Value, source: Value, reduce: str, *, include_self: bool = True
) -> Value:
    require(reduce in ("sum", "prod", "mean", "amax", "amin") and x.dtype != torch.bool)
    if not include_self and reduce in ("amax", "amin"):
        return _scatter_extreme_alone(x, dim, index, source, reduce)
    if not include_self:
        x = scatter(x, dim, index, int(reduce == "prod"))
    if reduce != "mean":
        return scatter(x, dim, index, source, reduce=reduce)
    counts = scatter(x.graph.full(x.shape, int(include_self), x.dtype), dim, index, 1, reduce="sum")
    total = scatter(x, dim, index, source, reduce="sum")
    return total.map("div" if x.dtype.is_floating_point else "floor_div", counts.map("max", 1))


def _spread(x: Value, axis: int, index: Value) -> Value:
    """A vector of positions along an axis, as scatter's index for whole slices."""
    require(index.rank <= 1)
    index = flat(as_positions(index))
    shape = (*x.shape[:axis], index.shape[0], *x.shape[axis + 1 :])
    return index.reshape((index.shape[0], *[1] * (x.rank - 1 - axis))).expand(shape)


def _scatter_slices(x: Value, axis: int, index: Value, updates: Value, mode: str) -> Value:
    spread = _spread(x, axis, index)
    updates = updates if updates.rank else updates.expand(spread.shape)
    return _scatter(_with_axis(x), spread, updates, axis, mode).reshape(x.shape)


@rows("index_add")
def index_add(x: Value, dim: int, index: Value, source: Value, *, alpha: float = 1) -> Value:
    require(source.rank == x.rank and (x.dtype.is_floating_point or isinstance(alpha, int)))
    scaled = _with_axis(source if alpha == 1 else source * alpha)
    return _scatter_slices(x, axis_of(dim, x.rank), index, scaled, "sum")


@rows("index_copy")
def index_copy(x: Value, dim: int, index: Value, source: Value) -> Value:
    require(index.dtype == torch.int64)
    return _scatter_slices(x, axis_of(dim, x.rank), index, _with_axis(source), "set")


@rows("index_reduce")
def index_reduce(
    x: Value, dim: int, index: Value, source: Value, reduce: str, **options: bool
) -> Value:
    spread = _spread(x, axis_of(dim, x.rank), index)
    require(reduce != "sum" and source.rank == x.rank and _with_axis(source).shape == spread.shape)
    return scatter_reduce(x, dim, spread, source, reduce, **options)


@rows("index_fill.int_Scalar index_fill.int_Tensor", order=like_first, takes_reals=True)
def index_fill(x: Value, dim: int, index: Value, value: Value | Scalar) -> Value:
    axis = axis_of(dim, x.rank)
    if x.rank == 0:
        return index_fill(flat(x), 0, index, value).reshape(())
    wrapped = index.emit("wrap_index", at=(x.shape[axis],))
    filling = fill_value(x.graph, value, x.dtype)

    def model() -> Value:
        """An index that is repeated counts once."""
        unmarked = x.graph.full((x.shape[axis], *[1] * (x.rank - 1 - axis)), False, torch.bool)
        return _scatter_slices(unmarked, 0, wrapped, unmarked.like(True), "set").where(filling, x)

    return differentiated_as(_scatter_slices(x, axis, wrapped, filling, "set"), model)


def true_positions(tape: Tape, mask: Value) -> Value:
    """Row-major positions, whose count is a size that each call works out, once for each mask."""
    if mask.id not in tape.true_positions:
        count = tape.bind(flat(mask).cast(torch.int64).reduce("sum", [0]).reshape(()))
        tape.true_positions[mask.id] = mask.emit("nonzero", at=(count,))
    return tape.true_positions[mask.id]


@rows("nonzero", takes_tape=True, order=lambda _result, _operands: (1, 0))
def nonzero(tape: Tape, x: Value) -> Value:
    return _coordinates(x, true_positions(tape, x.cast(torch.bool)))


@rows("nonzero_static")
def nonzero_static(x: Value, *, size: Int, fill_value: int = -1) -> Value:
    mask = x.cast(torch.bool)
    is_found = x.graph.positions((size, 1), 0) < flat(mask).cast(torch.int64).reduce("sum", [0])
    return is_found.where(_coordinates(x, mask.emit("nonzero", at=(size,))), fill_value)


def _coordinates(x: Value, rest: Value) -> Value:
    """A row for each of x's row-major positions."""
    if x.rank == 0:
        return x.graph.full((*rest.shape, 0), 0, torch.int64)
    columns = []
    for size in reversed(x.shape[1:]):
        divisor = larger(size, 1)
        columns.append(rest.map("rem", divisor))
        rest = rest / divisor
    return concat([column.unsqueeze(1) for column in (rest, *reversed(columns))], 1)


@dataclass
class _Selection:
    """Advanced indexing, as one take from the indexed axes joined into one."""

    order: list[int]  # brings the indexed axes together
    first: int  # where they then begin
    joined: Shape  # the shape with them as one axis
    positions: Value

    @property
    def shape(self) -> Shape:
        return (*self.joined[: self.first], *self.positions.shape, *self.joined[self.first + 1 :])


def _select(tape: Tape, x: Value, indices: Sequence[Value | None]) -> _Selection:
    indexed: list[int] = []
    positions: Value | None = None
    axis = 0
    for index in indices:
        if index is None:
            axis += 1
            continue
        covered = x.shape[axis : axis + (index.rank if index.dtype == torch.bool else 1)]
        size = product(covered)
        if index.dtype == torch.bool:
            require(index.rank and len(covered) == index.rank and covered == index.shape)
            found = true_positions(tape, index)
        else:
            require(covered)
            found = as_positions(index).emit("wrap_index", at=(size,))
        positions = found if positions is None else positions * size + found
        indexed += range(axis, axis + len(covered))
        axis += len(covered)
    require(positions is not None and axis <= x.rank)
    assert positions is not None

    others = [axis for axis in range(x.rank) if axis not in indexed]
    first = indexed[0] if indexed[-1] - indexed[0] == len(indexed) - 1 else 0
    sizes: list[Int] = [x.shape[axis] for axis in others]
    sizes.insert(first, product(x.shape[axis] for axis in indexed))
    return _Selection([*others[:first], *indexed, *others[first:]], first, tuple(sizes), positions)


@rows("index.Tensor _unsafe_index.Tensor", takes_tape=True)
def index(tape: Tape, x: Value, indices: Sequence[Value | None]) -> Value:
    chosen = _select(tape, x, indices)
    return (
        x.permute(chosen.order)
        .reshape(chosen.joined)
        .emit("take", chosen.positions, at=(chosen.first,))
    )


@rows("masked_select", takes_tape=True)
def masked_select(tape: Tape, x: Value, mask: Value) -> Value:
    shape = mask.where(x, x).shape
    return index(tape, flat(x.expand(shape)), [flat(mask.expand(shape))])


@rows("masked_scatter")
def masked_scatter(x: Value, mask: Value, source: Value) -> Value:
    require(mask.dtype == torch.bool)
    x = x.expand(broadcast_shape([x.shape, mask.shape]))
    chosen = flat(mask.expand(x.shape))
    turn = chosen.where(chosen.cast(torch.int64).emit("cumsum", at=(0,)), 0)
    supply = flat(source).emit("pad", source.like(0), at=(1, 0))  # so that it is never empty
    return chosen.where(supply.emit("take", turn, at=(0,)), flat(x)).reshape(x.shape)


@rows("index_put _index_put_impl _unsafe_index_put", takes_tape=True, order=like_first)
def index_put(
    tape: Tape,
    x: Value,
    indices: Sequence[Value | None],
    values: Value,
    accumulate: bool = False,
    _unsafe: bool = False,
) -> Value:
    same_dtype(x, values)
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) == 1 and not accumulate and values.rank == 0 and given[0][1].dtype == torch.bool:
        axis, mask = given[0]  # a fill, which needs no count
        require(mask.shape == x.shape[axis : axis + mask.rank])
        return mask.reshape((*mask.shape, *[1] * (x.rank - axis - mask.rank))).where(values, x)

    chosen = _select(tape, x, indices)
    while values.rank > len(chosen.shape):
        values = values.squeeze(0)
    first, joined = chosen.first, chosen.joined
    positions = flat(chosen.positions)
    updates = values.expand(chosen.shape).reshape(
        (*joined[:first], positions.shape[0], *joined[first + 1 :])
    )
    moved = x.permute(chosen.order)
    result = _scatter_slices(
        moved.reshape(joined), first, positions, updates, "sum" if accumulate else "set"
    )
    return result.reshape(moved.shape).permute(inverse(chosen.order))


@rows("one_hot", takes_tape=True)
def one_hot(tape: Tape, x: Value, classes: Int = -1) -> Value:
    require(x.dtype == torch.int64)
    if known_equal(classes, -1):
        require(product(x.shape) != 0)
        classes = tape.bind(flat(x).reduce("amax", [0]).reshape(()).map("max", 0) + 1)
    require(classes > 0)
    return scatter(x.graph.full((*x.shape, classes), 0, x.dtype), -1, x.unsqueeze(-1), 1)
