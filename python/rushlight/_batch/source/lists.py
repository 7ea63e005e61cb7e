"""Lists whose length only a run knows, and loops over such things."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from rushlight._batch.source import session
from rushlight._batch.source.markers import Block
from rushlight._batch.source.numbers import DTYPES, KINDS, as_bool, as_count, bool_of, node_of
from rushlight._capture.wrapper import Wrapper
from rushlight._ir import sizes

_VARIES = "a list's length depends on a tensor"


class Varying:
    """What a loop can count through. It is of use to rewritten code alone."""

    def length(self) -> Any:
        raise NotImplementedError

    def at(self, index: Any) -> Any:
        """The index is in range, and not negative."""
        raise NotImplementedError

    def _demand(self, *_: object) -> NoReturn:
        now = session.required()
        now.rewrites.demand(now, sys._getframe(1), "a loop's length varies")
        session.refuse("PyTorch goes through a sequence whose length varies")

    __iter__ = __reversed__ = __bool__ = __len__ = __contains__ = __eq__ = _demand
    __hash__ = None  # type: ignore[assignment]


class Counted(Varying):
    """A `range`, or an iterator such as `zip` gives, which serves for one loop."""

    def __init__(self, count: Any, at: Callable[[Any], Any], *, is_iterator: bool) -> None:
        self._count, self._at = count, at
        self.is_iterator, self.is_spent = is_iterator, False

    def length(self) -> Any:
        return self._count

    def at(self, index: Any) -> Any:
        return self._at(index)


def has_block(items: list[Any]) -> bool:
    return Block in map(type, items)


def stacked(items: list[Any]) -> torch.Tensor:
    """Numbers keep their whole width."""
    parts = []
    for item in items:
        if type(item) is Block:
            parts.append(item.read())
        elif type(item) in KINDS:
            parts.append(torch.full((1,), as_count(item), dtype=DTYPES[KINDS[type(item)]]))
        else:
            parts.append(item.unsqueeze(0))
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _kind_of(item: Any) -> type | None:
    return item.kind if type(item) is Block else KINDS.get(type(item))


def _joined(items: list[Any], dim: int = 0) -> torch.Tensor:
    """As `torch.cat`."""
    parts = []
    for item in items:
        if type(item) is Block:
            rows = item.read()
            axis = range(rows.dim() - 1)[dim]
            parts.append(rows.movedim(0, axis).flatten(axis, axis + 1))
        else:
            parts.append(item)
    return torch.cat(parts, dim)


def _stack(items: list[Any], dim: int = 0) -> torch.Tensor:
    return stacked(items).movedim(0, dim).clone(memory_format=torch.contiguous_format)


def _raised(items: list[Any], rank: int) -> list[Any]:
    """As `torch.atleast_1d` and `torch.atleast_2d`."""

    def lift(tensor: torch.Tensor, kept: int) -> torch.Tensor:
        for _ in range(rank + kept - tensor.dim()):
            tensor = tensor.unsqueeze(kept)
        return tensor

    return [Block(lift(i.read(), 1), None) if type(i) is Block else lift(i, 0) for i in items]


def _beside(items: list[Any]) -> torch.Tensor:
    items = _raised(items, 1)
    rank = items[0].rows.dim() - 1 if type(items[0]) is Block else items[0].dim()
    return _joined(items, int(rank > 1))


_CONSUMERS: dict[Any, Callable[..., torch.Tensor]] = {
    torch.stack: _stack,
    **dict.fromkeys((torch.cat, torch.concat, torch.concatenate), _joined),
    torch.vstack: lambda items: _joined(_raised(items, 2)),
    torch.hstack: _beside,
}


class _Contents:
    """All that PyTorch's C++ sees in a `Rows`, which makes it hand the call back."""

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any, kwargs: Any = None) -> Any:
        options = {"dim" if k == "axis" else k: v for k, v in (kwargs or {}).items()}
        rows, *others = args or (options.pop("tensors", None),)
        if function not in _CONSUMERS or type(rows) is not Rows or options.keys() - {"dim"}:
            session.refuse(f"{_VARIES}, and {function.__name__} is given it")
        if any(map(_kind_of, rows.items)):
            raise TypeError(f"{function.__name__} takes tensors, but the list holds numbers")
        return _CONSUMERS[function](rows.items, *others, **options)


class Rows(Varying, list[Any]):
    """How rewritten code sees a list that holds a `Block`. That list is still the one to change."""

    def __init__(self, items: list[Any], *, is_views: bool = False) -> None:
        list.__init__(self, [_Contents()])
        self.items = items
        self._is_views = is_views  # of one tensor, as `unbind` gives them

    def append(self, item: Any) -> None:
        self.items.append(item)

    def extend(self, items: Any) -> None:
        self.items.extend(items.items if type(items) is Rows else items)

    def copy(self) -> Rows:
        return Rows(list(self.items), is_views=self._is_views)

    def __iadd__(self, items: Any) -> Rows:
        self.extend(items)
        return self

    def __add__(self, items: Any) -> Rows:
        return self.copy().__iadd__(items)

    def __radd__(self, items: Any) -> Rows:
        return Rows([*items, *self.items])

    def reverse(self) -> None:
        self.items[:] = [
            Block(item.read().flip(0), item.kind) if type(item) is Block else item
            for item in reversed(self.items)
        ]
        self._is_views = False

    def length(self) -> Any:
        return sum(item.read().size(0) if type(item) is Block else 1 for item in self.items)

    def is_filled(self) -> Any:
        if any(type(item) is not Block for item in self.items):
            return True
        return as_bool(sizes.is_less(0, node_of(self.length()).number))  # type: ignore[arg-type]

    def frozen(self) -> Counted:
        """For a loop, which must not stack the items anew in each iteration."""
        at = functools.partial(self._item, *self._uniform())
        return Counted(self.length(), at, is_iterator=False)

    def at(self, index: Any) -> Any:
        return self._item(*self._uniform(), index)

    def _item(self, rows: torch.Tensor, kind: type | None, index: Any) -> Any:
        row = rows[index]
        if kind is bool:
            now = session.required()
            return now.aside(lambda: bool_of(now, now.recorder.trace(row).value))
        if kind or (self._is_views and len(self.items) == 1):
            return row.item() if kind else row
        return _read_only(row.clone())

    def _uniform(self) -> tuple[torch.Tensor, type | None]:
        tensors = [i.rows if type(i) is Block else i for i in self.items]
        kinds = set(map(_kind_of, self.items))
        if len(kinds) > 1 or (None in kinds and len({getattr(t, "dtype", t) for t in tensors}) > 1):
            session.refuse(f"{_VARIES}, and its items are of different types")
        return stacked(self.items), kinds.pop()

    def __getitem__(self, index: Any) -> Any:
        if type(index) is slice:
            return self._slice(index)
        if type(index) is int:
            passed = self.items[index:] if index < 0 else self.items[: index + 1]
            if not has_block(passed):
                return self.items[index]
            index = torch.full((), index)  # which is checked by the run, and not by a guard
        return self.at(index)

    def _slice(self, part: slice) -> Rows:
        if (part.start, part.stop, part.step) == (None, None, -1):
            backwards = self.copy()
            backwards.reverse()
            return backwards
        rows, kind = self._uniform()
        return Rows([Block(rows[part], kind)], is_views=self._is_views and len(self.items) == 1)

    def total(self, start: Any = 0) -> Any:
        for item in self.items:
            if type(item) is not Block:
                start = start + item
            elif item.kind:
                start = start + item.read().sum(0).item()
            else:
                rows = item.read()
                start = start + rows.sum(0, dtype=None if rows.dtype == torch.bool else rows.dtype)
        return start

    def as_tensor(self, dtype: torch.dtype | None = None, device: Any = None) -> torch.Tensor:
        rows, kind = self._uniform()
        if kind is None and rows.dim() > 1:
            session.refuse(f"{_VARIES}, and torch.tensor is given it")
        default = torch.get_default_dtype() if kind is float else rows.dtype
        return rows.detach().to(device=device, dtype=dtype or default, copy=True)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        session.refuse(f"{_VARIES}, and it is used in a way that a graph cannot hold")

    insert = pop = remove = clear = sort = index = count = _refuse
    __setitem__ = __delitem__ = __mul__ = __rmul__ = __imul__ = __repr__ = __ne__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = _refuse


def _read_only(tensor: torch.Tensor) -> torch.Tensor:
    assert isinstance(tensor, Wrapper)
    tensor._traced.storage.read_only = f"{_VARIES}, and one of its items is written in place"
    return tensor
