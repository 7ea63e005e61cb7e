"""Finding the functions that must be rewritten, and putting their new code in place."""

from __future__ import annotations

import builtins
import contextlib
import dis
import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, FunctionType
from typing import TYPE_CHECKING, Any

import torch
from torch.utils import _pytree as pytree

from rushlight._batch.source import compiling, heap, runtime, session
from rushlight._batch.source.lists import Rows, Varying
from rushlight._batch.source.numbers import is_symbolic
from rushlight._batch.source.session import Session
from rushlight._capture.counts import Counts
from rushlight._capture.kinds import is_library
from rushlight._capture.lessons import Lessons
from rushlight._capture.patches import Change, also_patched
from rushlight._capture.symbolic import SYMBOLIC_TYPES
from rushlight._ir import sizes

if TYPE_CHECKING:
    from rushlight._capture.recorder import Recorder

_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")
_COMPARISONS = ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__")
_INSTALLED = ("site-packages", "dist-packages")


def _inner(code: CodeType) -> Iterator[CodeType]:
    return (each for each in code.co_consts if isinstance(each, CodeType))


def _is_rewritten(code: CodeType) -> bool:
    return compiling.is_part(code) or any(each is runtime for each in code.co_consts)


class Rewrites:
    """The new code of each function that the recordings so far have been seen to need."""

    def __init__(self, lessons: Lessons) -> None:
        self._new = lessons.rewritten
        self._files = {old.co_filename for old, _ in self._new.values()}

    def record(
        self, recorder: Recorder, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        tape, reach = recorder.tape, recorder.reach
        now, first = Session(recorder, self, sys._getframe()), tape.native.node_count()
        with contextlib.ExitStack() as undo:
            undo.enter_context(now.open())
            undo.enter_context(also_patched(_stand_ins()))
            counts = tape.counts = Counts(tape)
            tape.before_write = functools.partial(heap.check_write, now)
            undo.callback(setattr, tape, "before_write", None)
            undo.callback(setattr, reach, "on_function", None)
            undo.enter_context(sizes.noted_by(counts.note_formula))
            reach.on_function = install = functools.partial(self._install, now, undo)
            for source in list(reach.sources.values()):
                if type(source.value) is FunctionType:
                    install(source.value)
            result = function(*args, **kwargs)
            now.aside(_finish, now, first, result)
            return result

    def _install(self, now: Session, undo: contextlib.ExitStack, function: FunctionType) -> None:
        old = function.__code__
        if old.co_filename in self._files and (new := self._updated(old)) is not old:
            now.recorder.reach.replaced[id(new)] = old
            undo.callback(_put_back, function, old, new)
            function.__code__ = new

    def _updated(self, code: CodeType) -> CodeType:
        """The functions that it defines may be the ones to change."""
        if id(code) in self._new:
            return self._new[id(code)][1]
        inner = {id(each): self._updated(each) for each in _inner(code)}
        if all(id(new) == key for key, new in inner.items()):
            return code
        return code.replace(co_consts=tuple(inner.get(id(each), each) for each in code.co_consts))

    def ensure(self, now: Session, frame: FrameType, need: str) -> None:
        if not _is_rewritten(frame.f_code):
            self.demand(now, frame, need)

    def demand(self, now: Session, frame: FrameType, need: str | None) -> None:
        """Start again with the frame's function rewritten. If it cannot be, `need` is refused."""
        while frame.f_code.co_name in _COMPREHENSIONS and frame.f_back:
            frame = frame.f_back
        code = self._true_code(now, frame.f_code)
        if _is_rewritten(frame.f_code) or id(code) in self._new:
            reason = "this use of it has no form in a graph"
        elif is_library(frame.f_globals.get("__name__")):
            return
        else:
            new = now.aside(_rewritten, code, frame.f_globals)
            if isinstance(new, CodeType):
                self._new[id(code)] = code, new
                now.restart()
            reason = f"{code.co_name} cannot be rewritten: {new}"
        if need:
            now.recorder.refuse(f"{need}, but {reason}")

    @staticmethod
    def _true_code(now: Session, code: CodeType) -> CodeType:
        """As it is defined, though functions inside it have been replaced."""
        waiting = list(now.recorder.reach.replaced.values())
        while waiting:
            old = waiting.pop()
            if (old.co_filename, old.co_qualname, old.co_firstlineno, old.co_code) == (
                (code.co_filename, code.co_qualname, code.co_firstlineno, code.co_code)
            ) and old.co_linetable == code.co_linetable:
                return old
            waiting += _inner(old)
        return code


def _rewritten(code: CodeType, entries: dict[str, Any]) -> CodeType | compiling.UnavailableError:
    try:
        return compiling.rewritten(code, entries, runtime)
    except compiling.UnavailableError as error:
        return error


def _put_back(function: FunctionType, old: CodeType, _kept_alive: CodeType) -> None:
    function.__code__ = old


def _finish(now: Session, first: int, result: Any) -> None:
    leaves = pytree.tree_leaves(result)
    if any(type(leaf) is Rows for leaf in leaves):
        now.recorder.refuse("it returns a list whose length depends on a tensor; stack that")
    if now.tape.counts and not any(isinstance(leaf, SYMBOLIC_TYPES) for leaf in leaves):
        now.tape.counts.end(first)


def _asker() -> tuple[Session, FrameType] | None:
    """The frame of the user's that has called a stand-in, unless PyTorch's Python lies between."""
    now = session.current()
    if now is None or now.recorder.watcher.paused:
        return None
    frame: FrameType | None = sys._getframe(2)
    while frame and frame.f_globals.get("__name__") == "rushlight._capture.patches":
        frame = frame.f_back
    if frame is None or is_library(frame.f_globals.get("__name__")):
        return None
    return now, frame


def _is_at_test(frame: FrameType) -> bool:
    name = dis.opname[frame.f_code.co_code[frame.f_lasti]]
    return "JUMP" in name or name in ("UNARY_NOT", "TO_BOOL")


def _on_tensor_test(now: Session, frame: FrameType, _tensor: torch.Tensor) -> None:
    need = "a branch or a loop depends on a tensor" if _is_at_test(frame) else None
    now.rewrites.demand(now, frame, need)


def _on_rows(now: Session, frame: FrameType, tensor: torch.Tensor, dim: int = 0) -> None:
    if tensor.dim() and is_symbolic(tensor.size(dim)):
        now.rewrites.demand(now, frame, "a loop's length varies")


def _on_count(now: Session, frame: FrameType, number: Any) -> None:
    """The frame wants a plain number, perhaps for `range`."""
    is_known = not (isinstance(number, torch.Tensor) or is_symbolic(number))
    if not is_known and "range" in frame.f_code.co_names:
        need = None if _is_rewritten(frame.f_code) else "a loop's length may vary"
        now.rewrites.demand(now, frame, need)
    elif "float" in frame.f_code.co_names:
        _on_size_test(now, frame, number)


def _on_size_test(now: Session, frame: FrameType, number: Any) -> None:
    """Installed packages mostly test sizes to pick a shortcut, and a guard serves that better."""
    if is_symbolic(number) and not any(name in frame.f_code.co_filename for name in _INSTALLED):
        now.rewrites.demand(now, frame, None)


def _on_value_test(now: Session, frame: FrameType, number: Any) -> None:
    if isinstance(number, torch.Tensor) or is_symbolic(number):
        now.rewrites.demand(now, frame, None)


def _on_item(now: Session, frame: FrameType, tensor: torch.Tensor) -> None:
    if tensor.dtype == torch.bool:
        now.rewrites.demand(now, frame, None)


def _noticing(owner: Any, name: str, notice: Callable[..., None]) -> Change:
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        if args and (asker := _asker()):
            notice(*asker, *((*args, *kwargs.values()) if name == "unbind" else args[:1]))
        return original(*args, **kwargs)

    return owner, name, method


def _stand_ins() -> Iterator[Change]:
    yield _noticing(torch.Tensor, "__bool__", _on_tensor_test)
    yield _noticing(torch.Tensor, "__iter__", _on_rows)
    yield _noticing(torch.Tensor, "unbind", _on_rows)
    yield _noticing(torch, "unbind", _on_rows)
    yield _noticing(torch.Tensor, "__index__", _on_count)
    yield _noticing(torch.SymInt, "__index__", _on_count)
    yield _noticing(torch.SymInt, "__int__", _on_size_test)
    yield _noticing(torch.SymInt, "__bool__", _on_size_test)
    yield _noticing(torch.SymBool, "__bool__", _on_size_test)
    for name in ("__int__", "__float__"):
        yield _noticing(torch.Tensor, name, _on_value_test)
        yield _noticing(torch.SymFloat, name, _on_size_test)
    for name in ("__bool__", *_COMPARISONS):
        yield _noticing(torch.SymFloat, name, _on_value_test)
    yield _noticing(torch.Tensor, "item", _on_item)
    for owner, name in itertools.product((torch, torch.Tensor), ("allclose", "equal")):
        yield _noticing(owner, name, _on_value_test)
    yield builtins, "len", functools.partial(_length, len)


def _length(original: Callable[[Any], int], value: Any, /) -> Any:
    return value.length() if issubclass(type(value), Varying) else original(value)
