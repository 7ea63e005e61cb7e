"""Stand-ins that only a trace needs: it cannot be recorded again for other sizes or values."""

from __future__ import annotations

import builtins
import functools
import math
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from rushlight._batch.tensor import BatchTensor
from rushlight._capture.patches import Change, diverted, is_recording
from rushlight._capture.symbolic import SYMBOLIC_TYPES
from rushlight._capture.wrapper import Wrapper
from rushlight._trace import numbers, unpinning

if TYPE_CHECKING:
    from rushlight._trace.tracer import Tracer

_SYMBOLIC = frozenset(SYMBOLIC_TYPES)
_ROWS = (list, tuple, torch.Size)
_INTS = frozenset({int, torch.SymInt})


def _admitting(original: Callable[[], bool]) -> Callable[[], bool]:
    """Libraries ask, to leave out shortcuts that hold for the example's values only.

    PyTorch's own layers are not told, since some would then differ from eager.
    """

    def answer() -> bool:
        asker = str(sys._getframe(1).f_globals.get("__name__"))
        return (is_recording() and asker.partition(".")[0] != "torch") or original()

    return answer


def _length(value: Any, /, original: Callable[[Any], int] = len) -> int:
    if type(value) is BatchTensor:
        return value._count()
    return value.size(0) if type(value) is Wrapper and value.dim() else original(value)


def _extreme(original: Callable[..., Any], symbolic: Callable[..., Any]) -> Callable[..., Any]:
    def choose(*values: Any, **options: Any) -> Any:
        items = values[0] if values[1:] == () and values and type(values[0]) in _ROWS else values
        kinds = {type(item) for item in items}
        if torch.SymInt in kinds and kinds <= _INTS and not options and items[1:]:
            return functools.reduce(symbolic, items)
        return original(*values, **options)

    return choose


def _root(number: Any, /, original: Callable[[Any], float] = math.sqrt) -> Any:
    if type(number) in _SYMBOLIC:
        return torch.sym_float(number).__sym_sqrt__()
    return original(number)


def _print(tracer: Tracer, /, *values: Any, original: Any = print, **options: Any) -> None:
    tracer.leave_out_print()
    if tracer.is_quiet:
        return
    was_printing, tracer.tape.is_printing = tracer.tape.is_printing, True
    try:
        original(*values, **options)
    finally:
        tracer.tape.is_printing = was_printing


def stand_ins() -> Iterator[Change]:
    yield from numbers.stand_ins()
    yield from unpinning.stand_ins()
    for name in ("is_compiling", "is_exporting"):
        yield torch.compiler, name, _admitting(getattr(torch.compiler, name))
    yield builtins, "len", _length
    yield builtins, "min", _extreme(min, torch.sym_min)
    yield builtins, "max", _extreme(max, torch.sym_max)
    yield builtins, "print", diverted(print, _print)
    yield math, "sqrt", _root
