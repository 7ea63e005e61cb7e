"""One recording: run the function on stand-ins, compile, and put its state back."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from rushlight import _native
from rushlight._capture import modes
from rushlight._capture.built_ins import seal, seal_generator
from rushlight._capture.exclusion import Exclusion
from rushlight._capture.fallback import packed
from rushlight._capture.guards import Checks, Guards
from rushlight._capture.hosts import Host, Journal
from rushlight._capture.lessons import Lessons
from rushlight._capture.patches import patched
from rushlight._capture.recorder import Recorder
from rushlight._capture.signals import Refusal, Restart
from rushlight._capture.snapshot import Snapshot
from rushlight._capture.tape import Tape
from rushlight._capture.template import Build, Template
from rushlight._capture.wrapper import Wrapper
from rushlight._errors import Error


@dataclass
class Subject:
    """A function to record, and all that its recordings share."""

    function: Callable[..., Any]
    module: torch.nn.Module | None  # whose method it is
    exclusion: Exclusion
    lessons: Lessons
    snapshot: Snapshot | None


@dataclass(slots=True)
class Recording:
    """A call that can run natively whenever its guards pass."""

    guards: Guards
    program: _native.Program
    hosts: Sequence[Host]
    result: Build | None  # None if it is the program's only output
    effects: Sequence[Build]
    written: tuple[int, ...]  # the slots of the tensors that it writes to
    registers: tuple[int, ...]
    input_count: int
    guard_origins: Sequence[str]
    signature: str
    # The function kept one of its tensors somewhere unseen, which a replay would not do again.
    leaks: bool = False


@dataclass(slots=True)
class Refused:
    """A call that PyTorch must run, and guards that pass on others like it."""

    guards: Guards
    reason: str
    raised: bool = False  # the function raised, as it may well do in PyTorch too
    diagnosis: str = ""


def record(
    subject: Subject, args: tuple[Any, ...], kwargs: dict[str, Any], journal: Journal
) -> Recording | Refused:
    """Record a call, leaving no trace of it but in the journal. One thread records at a time."""
    lessons = subject.lessons
    while True:
        with _recording_environment():
            outcome, had_symbols = _Attempt(subject, lessons, args, kwargs, journal).run()
        if outcome is None:
            continue
        failed = isinstance(outcome, Refused) and outcome.raised
        if failed and had_symbols and not lessons.needs_numbers:
            lessons = dataclasses.replace(lessons, needs_numbers=True)
            continue
        if not failed:
            subject.lessons = lessons
        return outcome


@contextlib.contextmanager
def _recording_environment() -> Iterator[None]:
    """Show operators whole, and free the recording's cycles, which hold the caller's tensors.

    With the collector off meanwhile they are all young, and so quick to collect.
    """
    collecting, caching = gc.isenabled(), torch.is_autocast_cache_enabled()
    grad_mode = torch.is_grad_enabled()
    gc.disable()
    torch.set_autocast_cache_enabled(False)
    try:
        with torch._C._AutoDispatchBelowADInplaceOrView():
            yield
    finally:
        torch.set_grad_enabled(grad_mode)
        torch.set_autocast_cache_enabled(caching)
        gc.collect(1)
        if collecting:
            gc.enable()


def _summary(error: Exception) -> str:
    """Without its other arguments, which may be tensors that have no values."""
    text = [argument for argument in error.args if isinstance(argument, str)]
    return ": ".join([type(error).__name__, *text])


class _Attempt:
    def __init__(
        self,
        subject: Subject,
        lessons: Lessons,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        journal: Journal,
    ) -> None:
        self._subject = subject
        self._checks = Checks(args, kwargs)
        self._tape = Tape(lessons, journal)
        self._recorder = Recorder(self._checks, self._tape, subject.snapshot, subject.exclusion)
        self._grad_mode = torch.is_grad_enabled()

    def run(self) -> tuple[Recording | Refused | None, bool]:
        """The outcome, where None asks for another attempt, and whether any size was symbolic."""
        outcome: Recording | Refused | None = None
        modes.guard_modes(self._checks)
        try:
            outcome = self._compile(self._call())
        except Restart:
            pass
        except Refusal as refusal:
            outcome = self._refuse(self._recorder.refusal or str(refusal))
        except MemoryError:
            raise
        except Exception as error:  # noqa: BLE001 - the call is tried again in PyTorch
            outcome = self._refuse(f"recording it raised {_summary(error)}")
            outcome.raised, outcome.diagnosis = True, self._recorder.diagnosis
        finally:
            self._recorder.reach.undo()
            self._recorder.inputs.restore()
        if self._release_wrappers() and isinstance(outcome, Recording):
            outcome.leaks = True
            if not self._tape.hosts:  # with none, what a cache holds is what it would compute again
                self._tape.lessons.blame(self._recorder.reach.filled_caches())
        return outcome, self._tape.has_symbols

    def _call(self) -> Any:
        subject, checks, recorder = self._subject, self._checks, self._recorder
        reach = recorder.reach
        seal(reach, "uses Python's random module", random.getstate, random.setstate)
        if "numpy.random" in sys.modules:
            seal_generator(
                reach, sys.modules["numpy.random"].mtrand._rand, "NumPy's random generator"
            )
        args, kwargs = reach.visit(checks.args), reach.visit(checks.kwargs)
        if subject.module is not None:
            reach.visit(checks.constant("self", subject.module))
        reach.visit(checks.constant("the function", subject.function))
        try:
            recorder.origins.outermost = sys._getframe()
            with patched(recorder), recorder, recorder.watcher:
                result = subject.function(*args, **kwargs)
        except Exception:
            if not (recorder.refusal or recorder.restart):
                raise
        finally:
            recorder.origins.outermost = None
            reach.disown_unnamed_changes(recorder.watcher.stored)
        if recorder.restart:
            raise Restart
        if recorder.refusal:
            raise Refusal(recorder.refusal)
        if recorder.watcher.tests_for_int and self._tape.has_symbols:
            raise TypeError("it tests whether a type is int, which a symbolic size's is not")
        if recorder.operator_raised:
            raise Refusal("it catches an operator's exception")
        if torch.is_grad_enabled() != self._grad_mode:
            raise Refusal("it leaves the grad mode changed")
        return result

    def _compile(self, result: Any) -> Recording:
        recorder, tape = self._recorder, self._tape
        inputs, reach = recorder.inputs, recorder.reach
        tape.set_origin("")
        inputs.check_unchanged()
        template = Template(recorder)
        build = template.describe_call(result)
        reach.finish(recorder.watcher.stored)
        gradients = self._grad_mode or recorder.saw_grad_mode or "requires_grad" in reach.attributes
        slots = inputs.in_slot_order()
        program = tape.native.compile(
            tuple(found.node.id for found in slots if found.node is not None),
            tuple(value.id for value in template.outputs),
            True,
        )
        inputs.guard(gradients=gradients, shapes=True)
        arguments = [found for found in slots if found.source.is_argument]
        return Recording(
            guards=self._checks.finish(program),
            program=program,
            hosts=tape.hosts,
            result=None if template.is_first_output else build,
            effects=template.effects,
            written=tuple(slot for slot, found in enumerate(slots) if found.written),
            registers=tuple(found.source.register for found in slots),
            input_count=sum(found.node is not None for found in slots),
            guard_origins=tape.guard_origins,
            signature=", ".join(found.describe(program) for found in arguments),
        )

    def _refuse(self, reason: str) -> Refused:
        with contextlib.suppress(Refusal, Exception):
            self._recorder.reach.finish(set())
        self._recorder.inputs.guard(gradients=True, shapes=False)
        return Refused(self._checks.finish(None), reason)

    def _release_wrappers(self) -> bool:
        """Make real tensors of the stand-ins that something still holds. True if there were any."""

        def survivors() -> list[Wrapper]:
            return [wrapper for ref in self._tape.wrappers if (wrapper := ref()) is not None]

        if survivors():
            gc.collect(0)
        kept = survivors()
        self._tape.wrappers.clear()
        for wrapper in kept:
            given = wrapper._traced.storage.input
            with contextlib.suppress(Error, Refusal):  # it then raises if it is ever used
                if given is not None and given.traced is wrapper._traced:
                    wrapper.become(given.tensor.detach())
                else:
                    value, packing = packed(wrapper._traced)
                    wrapper.become(packing.unpack(self._tape.evaluate([value])[0].clone()))
        return bool(kept)
