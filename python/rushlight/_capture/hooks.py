"""Recording calls of modules: guarding where the hooks are, and pausing for them."""

from __future__ import annotations

import builtins
import contextvars
import functools
import sys
import types
from typing import TYPE_CHECKING, Any

from torch.nn import Module
from torch.nn.modules import module as everywhere

from rushlight._capture import hook_calls, kinds
from rushlight._capture.containers import HOOK_TABLES
from rushlight._capture.guards import HOOKS, Source
from rushlight._capture.hook_calls import Call, Hook, Place
from rushlight._capture.legs import Pause
from rushlight._capture.modes import records_gradients
from rushlight._capture.names import names_in

if TYPE_CHECKING:
    from rushlight._capture.recorder import Recorder

GLOBAL_TABLES = tuple(sys.intern(f"_global{name}") for name in HOOK_TABLES)

_BARE = Module()

# The commonest place, which is guarded without running Python.
_FORWARD_ONLY = Place(after=(True,))
_OTHER_TABLES = (*HOOK_TABLES[1:], "_forward_hooks_with_kwargs", "_forward_hooks_always_called")

# Built-in functions that a traced hook may use, as they have no effect of their own.
_HARMLESS = {"bool", "dict", "getattr", "hasattr", "int", "isinstance", "len", "list", "tuple"}


def _has_any(entries: dict[str, Any], tables: tuple[str, ...]) -> bool:
    return any(entries[name] for name in tables)


class Hooks:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._traced = recorder.tape.lessons.traced_hooks
        self._place_of = functools.partial(hook_calls.place_of, self._traced)
        self._guarded: set[tuple[int, int]] = set()  # legs, and registers or -1 for global hooks
        self._has_common = False  # whether there were global hooks at the latest look
        self._context = contextvars.copy_context()

    def call(self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Do what `Module.__call__` does."""
        forward = module.forward
        place = self._look(module)
        if place is None:
            return forward(*args, **kwargs)
        link = None
        try:
            if self._pauses_before(place):
                shown = kwargs if place.before_takes_kwargs else None
                args, new, link = self._pause(module, hook_calls.call_before, [module, args, shown])
                kwargs = kwargs if new is None else new
            # A list, so that the pause can be left with the only reference to the result.
            result = [forward(*args, **kwargs)]
        except Exception as error:
            if not self._recorder.handover and id(error) not in self._recorder.pauses.errors:
                self._recorder.operator_raised |= place.always  # so PyTorch will run the call
            elif place.always:
                self._pause(module, hook_calls.call_after_error, [Call(module, args, kwargs)])
            raise
        self._call_after(Call(module, args, kwargs), result, link)
        return result[0]

    def _pauses_before(self, place: Place) -> bool:
        if not records_gradients():
            return place.before
        self._recorder.saw_grad_mode = True
        if place.partial_backward:
            self._recorder.refuse(hook_calls.PARTIAL_HOOK)
        return place.before or place.backward

    def _call_after(self, call: Call, result: list[Any], link: hook_calls.Link | None) -> None:
        module = call.module
        place = self._look(module) or Place()
        traced = self._traced_hooks(module) if len(place.after) > 1 else ()
        if not place.after_takes_kwargs:
            call = call._replace(kwargs=None)
        for gap, has_hooks in enumerate(place.after):
            is_last = gap == len(traced)
            if has_hooks or (is_last and link):
                function = functools.partial(
                    hook_calls.call_after, self._traced if traced else (), gap
                )
                arguments = [call, result.pop(), link if is_last else None]
                result.append(self._pause(module, function, arguments))
            if not is_last and (new := traced[gap](module, call.args, result[0])) is not None:
                result[0] = new

    def _pause(self, module: Module, function: Hook, arguments: list[Any]) -> Any:
        source = self._recorder.reach.sources.get(id(module))
        name = source.path if source else f"a {type(module).__name__}"
        return self._recorder.pause(Pause(f"the hooks of {name}", function), arguments)

    def _look(self, module: Module) -> Place | None:
        """Find the hooks that a module has at this point of the call, and guard on them."""
        if self._recorder.handover:
            return self._place_of(module)
        return self._recorder.watcher.unwatched(self._observe, module)  # type: ignore[no-any-return]

    def _observe(self, module: Module) -> Place | None:
        recorder = self._recorder
        own, common = recorder.tape.observe(lambda: (self._own(module), self._common()))
        self._has_common = common is not None
        self._guard_common(common)
        if source := recorder.reach.sources.get(id(module)):
            self._guard(source, own)
        return own or common

    def _own(self, module: Module) -> Place | None:
        if not _has_any(vars(module), HOOK_TABLES):
            return None
        self._traced.update(h.__code__ for h in module._forward_hooks.values() if self._is_inner(h))
        return self._place_of(module)

    def _common(self) -> Place | None:
        return self._place_of(_BARE) if _has_any(vars(everywhere), GLOBAL_TABLES) else None

    def foresee(self) -> None:
        """Before the first pause, guard the hooks of every module within reach.

        A call with hooks in other places then misses at its start, where that costs least.
        """
        modules = [
            source
            for source in self._recorder.reach.sources.values()
            if issubclass(type(source.value), Module) and HOOK_TABLES[0] in vars(source.value)
        ]
        places = self._recorder.tape.observe(lambda: {s.path: self._own(s.value) for s in modules})
        for source in modules:
            if source.path in places:
                self._guard(source, places[source.path])

    def _is_new(self, register: int) -> bool:
        key = self._recorder.reach.checks.leg, register
        is_new = key not in self._guarded
        self._guarded.add(key)
        return is_new

    def _guard(self, source: Source, place: Place | None) -> None:
        if self._is_new(source.register):
            entries = self._recorder.reach.entries_of(source)
            self._expect(f"{source.path}'s {HOOKS}", source, entries, HOOK_TABLES, place)

    def _guard_common(self, place: Place | None) -> None:
        if self._is_new(-1):
            checks = self._recorder.reach.checks
            bare, entries = checks.constant("", _BARE), checks.constant("", vars(everywhere))
            self._expect(f"the global {HOOKS}", bare, entries, GLOBAL_TABLES, place)

    def _expect(
        self,
        path: str,
        module: Source,
        entries: Source,
        tables: tuple[str, ...],
        place: Place | None,
    ) -> None:
        checks = self._recorder.reach.checks
        if place is None:
            checks.test("empty", entries, tables).once(fleeting=True).path = path
            return
        if place == _FORWARD_ONLY and tables is HOOK_TABLES and not self._has_common:
            checks.test("empty", entries, _OTHER_TABLES).once(fleeting=True).path = path
            table = checks.load(
                "item", entries, path, module.value._forward_hooks, "_forward_hooks"
            )
            table.load.once(fleeting=True)
            found = checks.load("call", table, path, True, bool)
        else:
            found = checks.load("call", module, path, place, self._place_of)
        found.load.once(fleeting=True)
        checks.test("equal", found, found.value).once(fleeting=True)

    def _traced_hooks(self, module: Module) -> tuple[Hook, ...]:
        find = functools.partial(hook_calls.traced_hooks, self._traced)
        reach = self._recorder.reach
        source = reach.sources.get(id(module))
        if source and not self._recorder.handover:
            self._recorder.watcher.unwatched(
                lambda: reach.visit(reach.checks.call(source, find), replaceable=False)
            )
        return find(module)

    def _is_inner(self, hook: Hook) -> bool:
        """Whether a hook is part of the function: it can reach only a context that the call set.

        Such a hook collects values for the code that set the variable, and is traced through.
        """
        if type(hook) is not types.FunctionType or hook.__defaults__ or hook.__kwdefaults__:
            return False
        names = names_in(hook.__code__)
        if names.stored or names.stored_globals or names.imports:
            return False
        reached = [
            cell.cell_contents for cell in hook.__closure__ or () if cell != types.CellType()
        ]
        for name in names.globals:
            if name in hook.__globals__:
                reached.append(hook.__globals__[name])
            elif name not in _HARMLESS and hasattr(builtins, name):
                return False
        objects = [value for value in reached if not kinds.is_plain(value)]
        return bool(objects) and all(map(self._holds_new_context, objects))

    def _holds_new_context(self, value: object) -> bool:
        unset = object()
        return any(
            type(item) is contextvars.ContextVar
            and item.get(unset) is not self._context.get(item, unset)
            for item in (value, *getattr(value, "__dict__", {}).values())
        )
