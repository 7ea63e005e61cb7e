"""Guarding objects whose state lies in C, where no attribute shows it."""

from __future__ import annotations

import array
import contextvars
import copy
import functools
import operator
import pickle
import queue
import random
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from rushlight._capture import kinds
from rushlight._capture.guards import Source
from rushlight._capture.holders import ABSENT, Sealed
from rushlight._capture.signals import Refusal

if TYPE_CHECKING:
    from rushlight._capture.reach import Reach

# These read attributes that no code names. Held in a variable, they escape their stand-ins.
_GETTERS = (getattr, hasattr, vars)
_GETTER_CLASSES = (operator.attrgetter, operator.methodcaller)

_UNGUARDABLE = (queue.SimpleQueue, memoryview, torch._C.ScriptMethod, torch._C.ScriptModule)
_RAW_READERS = (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.data_ptr)
_LISTED: tuple[type, ...] = (frozenset, type({}.keys()), type({}.values()), type({}.items()))
_CURRENT = operator.methodcaller("get", ABSENT)


def visit_built_in(reach: Reach, source: Source) -> bool:
    """Guard an object with state that no attribute shows. True if that state is covered."""
    value, path = source.value, source.path
    if kinds.is_array(value) or isinstance(value, bytearray | array.array):
        reach.checks.test("equal", reach.checks.call(source, pickle.dumps), pickle.dumps(value))
        whole = ... if kinds.is_array(value) else slice(None)
        seal(
            reach,
            f"changes {path}",
            functools.partial(copy.copy, value),
            functools.partial(operator.setitem, value, whole),
            is_guarded=True,
        )
        return True
    if isinstance(value, _LISTED):
        reach.visit(reach.checks.call(source, tuple), replaceable=False)
        return True
    if isinstance(value, types.BuiltinMethodType) and not _is_function(value):
        if isinstance(value.__self__, torch.Tensor):
            raise Refusal(f"it can call {path}, a tensor's method that was bound earlier")
        reach.checks.test("equal", source, value)
        reach.visit(reach.checks.attribute(source, "__self__"), replaceable=False)
        return True
    reach.checks.test("is", source, value)
    if isinstance(value, _GETTER_CLASSES) or any(value is getter for getter in _GETTERS):
        reach.open_all()
    elif isinstance(value, contextvars.ContextVar):
        reach.visit(reach.checks.call(source, _CURRENT), replaceable=False)
        reach.variables.append((source, _CURRENT(value)))
    elif isinstance(value, weakref.ref):
        reach.visit(reach.checks.call(source, operator.call), replaceable=False)
    elif isinstance(value, types.MappingProxyType):
        reach.visit(reach.checks.call(source, dict), replaceable=False)
    elif isinstance(value, Iterator) and not hasattr(value, "write"):
        raise Refusal(f"it can advance the iterator {path}")
    elif isinstance(value, _UNGUARDABLE) or any(value is reader for reader in _RAW_READERS):
        raise Refusal(f"it can use {path}, which reads state that cannot be guarded")
    else:
        return seal_generator(reach, value, path)
    return True


def seal(
    reach: Reach,
    what: str,
    read: Callable[[], Any],
    restore: Callable[[Any], object],
    *,
    is_guarded: bool = False,
) -> None:
    reach.sealed.append(Sealed(what, read, restore, read(), _same_pickle, is_guarded))


def seal_generator(reach: Reach, value: Any, path: str) -> bool:
    """Watch a random generator of Python's or NumPy's. False if `value` is none."""
    what = f"draws from {path}"
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        seal(reach, what, value.getstate, value.setstate)
    elif not str(type(value).__module__).startswith("numpy.random"):
        return False
    elif hasattr(value, "get_state"):
        seal(reach, what, value.get_state, value.set_state)
    elif hasattr(value, "bit_generator"):
        bits = value.bit_generator
        seal(reach, what, lambda: bits.state, functools.partial(setattr, bits, "state"))
    return True


def seal_generators(reach: Reach) -> None:
    """Watch the global generators of Python and NumPy."""
    seal(reach, "uses Python's random module", random.getstate, random.setstate)
    if numpy := sys.modules.get("numpy.random"):
        seal_generator(reach, numpy.mtrand._rand, "NumPy's random generator")


def _is_function(built_in: Any) -> bool:
    return isinstance(built_in.__self__, types.ModuleType | type | None)


def _same_pickle(a: Any, b: Any) -> bool:
    return pickle.dumps(a) == pickle.dumps(b)
