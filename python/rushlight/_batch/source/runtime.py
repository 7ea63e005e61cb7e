"""What rewritten code calls. On plain values each function does just what Python would."""

from __future__ import annotations

import builtins
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from types import BuiltinFunctionType
from typing import Any

import torch

from rushlight._batch.source import heap, loops, markers, numbers, sequences, session
from rushlight._batch.source.branches import branch
from rushlight._batch.source.lists import Counted, Rows, Varying, has_block
from rushlight._batch.source.markers import Lost, Perhaps
from rushlight._batch.source.numbers import KINDS, Condition, is_symbolic
from rushlight._batch.source.states import Site

Part = Callable[..., Any]

UNSET = markers.UNSET

# Once an example may have left a loop of fixed length, more trips than this make a `while`.
_SHORT = 8

# And more than this are refused, if they cannot make one.
_UNROLLED_MAX = 256


def _truth(item: Any) -> Condition | bool:
    now = session.current()
    if type(item) is bool or now is None or now.recorder.watcher.paused:
        return bool(item)
    if type(item) is Rows:
        return _truth(item.is_filled())
    if isinstance(item, torch.Tensor) and item.numel() != 1:
        raise RuntimeError(f"Boolean value of Tensor with {item.numel()} values is ambiguous")
    if isinstance(item, torch.Tensor) or is_symbolic(item):
        truth: Condition | bool = now.aside(numbers.condition_of, now, item)
        return truth
    return bool(item)


def _as_python(truth: Condition | bool) -> Any:
    if isinstance(truth, bool):
        return truth
    now = session.required()
    return now.aside(numbers.truth_of, now, truth)


def _decide(truth: Condition | bool, ways: Sequence[Part], site: Site, parts: Any = ()) -> Any:
    if isinstance(truth, bool):
        return ways[not truth]()
    return branch(session.required(), truth, ways, site, parts)


def read(item: Any) -> Any:
    kind = type(item)
    if kind is list:
        return Rows(item) if has_block(item) else item
    if kind is Lost:
        session.refuse(item.reason)
    if kind is Perhaps:
        now = session.required()
        now.aside(now.tape.guard, item.is_there)
        return read(item.item)
    return item


def is_none(item: Any) -> Any:
    if type(item) is not Perhaps or item.otherwise is not None:
        return read(item) is None
    now = session.required()
    return now.aside(lambda: numbers.bool_of(now, ~item.is_there))


def update(how: str, old: Any, new: Any) -> Any:
    if type(old) is list and type(new) is Rows and how == "iadd":
        Rows(old).extend(new)
        return old
    if how in ("iadd", "isub", "imul"):
        old, new = numbers.as_count(old), numbers.as_count(new)
    return getattr(operator, how)(old, new)


def as_bool(item: Any) -> Any:
    return _as_python(_truth(item))


def negation(item: Any) -> Any:
    truth = _truth(item)
    if isinstance(truth, bool):
        return not truth
    return _as_python(session.required().aside(numbers.negated, truth))


def choice(test: Any, first: Part, second: Part) -> Any:
    return read(_decide(_truth(test), (first, second), Site()))


def both(first: Any, second: Part) -> Any:
    if_false = False if type(first) is torch.SymBool else first
    return read(_decide(_truth(first), (second, lambda: if_false), Site(), (second,)))


def either(first: Any, second: Part) -> Any:
    if_true = True if type(first) is torch.SymBool else first
    return read(_decide(_truth(first), (lambda: if_true, second), Site(), (second,)))


def compare(names: tuple[str, ...], left: Any, right: Any, *others: Part) -> Any:
    if type(left) in KINDS and type(right) in KINDS and (is_symbolic(left) or is_symbolic(right)):
        now = session.required()
        result = now.aside(numbers.compare, now, names[0], left, right)
    else:
        result = getattr(operator, names[0])(left, right)
    if not others:
        return result
    return both(result, lambda: compare(names[1:], right, others[0](), *others[1:]))


def if_(test: Any, first: Part, second: Part, site: tuple[Any, ...]) -> None:
    _decide(_truth(test), (first, second), Site(*site))


def _iteration(body: Part, site: Site) -> Part:
    """A function that runs the body, and says whether the loop goes on."""
    if site.stop is None:
        return lambda *item: body(*item) or True
    stop = (body.__closure__ or ())[body.__code__.co_freevars.index(site.stop)]

    def iterate(*item: Any) -> Any:
        stop.cell_contents = False
        body(*item)
        return negation(stop.cell_contents)

    return iterate


def while_(test: Part, body: Part, fields: tuple[Any, ...]) -> None:
    site = Site(*fields)
    iterate, parts = _iteration(body, site), (test, body)

    def step(_index: Any = None) -> Any:
        return _decide(_truth(iterate()), (lambda: as_bool(test()), lambda: False), site, parts)

    go = _truth(test())
    while go is True:
        go = _truth(step())
    if go is not False:
        loops.record(session.required(), loops.Loop(step, go, None, site, parts, _truth))


def for_(items: Any, body: Part, fields: tuple[Any, ...]) -> None:
    site = Site(*fields)
    _go_through(items, _iteration(body, site), site, (body,))


def _go_through(items: Any, iterate: Part, site: Site, parts: Sequence[Any]) -> None:
    if session.current() and sequences.varying(items) is not None:
        _count_through(sequences.counted(items), 0, True, iterate, site, parts)
        return
    iterator, done = iter(items), 0
    go: Condition | bool = True
    for item in iterator:
        go, done = _truth(iterate(item)), done + 1
        if go is not True:
            break
    if isinstance(go, bool):
        return
    if (sequence := _as_long_loop(items, done)) is not None:
        _count_through(sequence, done, go, iterate, site, parts)
        return
    now = session.required()
    if now.aside(heap.is_watched, now, iterator):
        session.refuse("examples leave a loop at different times, and its iterator has a state")
    for count, item in enumerate(iterator):
        if count == _UNROLLED_MAX:
            session.refuse(
                f"examples leave a long loop over a {type(items).__name__} at different times"
            )
        go = _truth(_decide(go, (functools.partial(iterate, item), lambda: False), site, parts))
        if go is False:
            return


def _as_long_loop(items: Any, done: int) -> Varying | None:
    now = session.required()
    if now.recorder.origins.current() in now.tape.lessons.unrolled:
        return None
    if type(items) is itertools.count and not now.aside(heap.is_watched, now, items):
        first, second = next(items), next(items)
        return Counted(
            None, lambda index: first + (index - done) * (second - first), is_iterator=True
        )
    if isinstance(items, range | torch.Tensor) and len(items) - done > _SHORT:
        return sequences.counted(items)
    return None


def _count_through(
    items: Varying, done: int, go: Condition | bool, iterate: Part, site: Site, parts: Any
) -> None:
    now, length = session.required(), items.length()
    count: Any = None if length is None else numbers.node_of(length - done).number

    def step(index: Any) -> Any:
        assert now.tape.counts is not None
        with now.tape.counts.iteration():
            if length is not None:
                numbers.between(now, 0, index + done, length - 1)
            return iterate(items.at(index + done))

    loop = loops.Loop(
        step, go, count, site, parts, _truth, can_unroll=isinstance(count, int) and done > 0
    )
    loops.record(now, loop)


def collect(items: Any, piece: Part) -> Any:
    """A comprehension, in which `piece` lists what each item gives."""
    collected: list[Any] = []

    def iterate(item: Any) -> bool:
        Rows(collected).extend(piece(item))
        return True

    _go_through(items, iterate, Site(), (piece, collected))
    return read(collected)


class Generated:
    """A generator expression that is a call's first argument."""

    def __init__(self, items: Any, piece: Part) -> None:
        self.items, self.piece = items, piece

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(map(self.piece, self.items))


def _find(items: Any, *, wanted: bool) -> Any:
    """Whether any item has that truth. It looks no further than Python would."""
    found = False

    def iterate(item: Any) -> Any:
        nonlocal found
        if type(items) is Generated:
            found = _find(items.piece(item), wanted=wanted)
        else:
            found = as_bool(item) if wanted else negation(item)
        return negation(found)

    is_generated = type(items) is Generated
    parts = (iterate, items.piece) if is_generated else (iterate,)
    _go_through(items.items if is_generated else items, iterate, Site(), parts)
    return found


def _listed(items: Any) -> Any:
    if type(items) is Generated:
        return collect(items.items, items.piece)
    if type(items) is Rows:
        return items.copy()
    if sequences.varying(items) is None:
        return items
    return (
        sequences.unbind(items)
        if isinstance(items, torch.Tensor)
        else collect(items, lambda i: [i])
    )


def _sum(items: Any, /, start: Any = 0) -> Any:
    items = _listed(items)
    return items.total(start) if type(items) is Rows else sum(map(numbers.as_count, items), start)


def _sequence(kind: type, items: Any = (), /) -> Any:
    items = _listed(items)
    return items if type(items) is Rows else kind(items)


def _number(kind: type, /, *args: Any, **options: Any) -> Any:
    item = args[0] if len(args) == 1 and not options else None
    if kind is bool and item is not None:
        return as_bool(item)
    if isinstance(item, torch.Tensor) and item.numel() == 1 and not item.dtype.is_complex:
        item = (item.long() if item.dtype == torch.bool else item).item()
    elif not is_symbolic(item):
        return kind(*args, **options)
    item = numbers.as_count(item)
    return torch.sym_int(item) if kind is int else torch.sym_float(item)


def _extreme(original: Part, name: str, /, *items: Any, **options: Any) -> Any:
    kinds = set(map(type, items))
    is_varying = any(isinstance(item, torch.Tensor) or is_symbolic(item) for item in items)
    if options or len(items) < 2 or not is_varying or kinds <= {int, torch.SymInt}:
        return original(*items, **options)
    best = items[0]
    for item in items[1:]:
        best = choice(compare((name,), item, best), lambda new=item: new, lambda old=best: old)
    return best


def _tensor(original: Part, /, *args: Any, **options: Any) -> Any:
    if len(args) == 1 and type(args[0]) is Rows and options.keys() <= {"dtype", "device"}:
        return args[0].as_tensor(**options)
    return original(*args, **options)


def _item(tensor: torch.Tensor) -> Any:
    return as_bool(tensor) if tensor.dtype == torch.bool else tensor.item()


def _allclose(*args: Any, **options: Any) -> Any:
    return as_bool(torch.isclose(*args, **options).all())


def _equal(first: torch.Tensor, other: torch.Tensor) -> Any:
    return first.shape == other.shape and as_bool((first == other).all())


# A tensor's methods, which `torch` may have as functions too.
_METHODS: dict[str, Part] = {
    "unbind": sequences.unbind,
    "item": _item,
    "allclose": _allclose,
    "equal": _equal,
}

_STAND_INS: dict[Any, Part] = {
    **sequences.STAND_INS,
    **{kind: functools.partial(_number, kind) for kind in (bool, int, float)},
    **{kind: functools.partial(_sequence, kind) for kind in (list, tuple)},
    sum: _sum,
    any: lambda items, /: _find(items, wanted=True),
    all: lambda items, /: negation(_find(items, wanted=False)),
}
_BY_ID = {id(function): replacement for function, replacement in _STAND_INS.items()}


def stand_in(function: Any) -> Any:
    if session.current() is None:
        return function
    if function is builtins.min or function is builtins.max:
        return functools.partial(_extreme, function, "lt" if function is builtins.min else "gt")
    if function is torch.tensor or function is torch.as_tensor:
        return functools.partial(_tensor, function)
    owner = getattr(function, "__self__", None)
    for name, method in _METHODS.items():
        if isinstance(owner, torch.Tensor) and function == getattr(owner, name):
            return functools.partial(method, owner)
        if function is getattr(torch, name, _METHODS):
            return method
    return _BY_ID.get(id(function), function)


def with_plain_flags(function: Any) -> Any:
    """PyTorch's C++ takes no symbolic bool for an option, so such a one becomes a guard."""
    if type(function) is not BuiltinFunctionType:
        return function

    def call(*args: Any, **options: Any) -> Any:
        flags = {name: bool(item) for name, item in options.items() if type(item) is torch.SymBool}
        return function(*args, **options | flags)

    return call


def consumer(function: Any) -> Any:
    """For a call whose first argument is a `Generated`."""
    if (found := stand_in(function)) is not function:
        return found
    return lambda items, /, *others, **options: function(iter(items), *others, **options)
