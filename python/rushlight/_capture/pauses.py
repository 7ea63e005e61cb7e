"""Cutting a recording into legs: ending one, making the pause for real, and starting the next."""

from __future__ import annotations

import copy
import weakref
from typing import TYPE_CHECKING, Any

import torch

from rushlight import _errors
from rushlight._autograd import Segment
from rushlight._capture.guards import Source
from rushlight._capture.handover import Handover
from rushlight._capture.history import History, Past
from rushlight._capture.journal import Given, Journal, Passed
from rushlight._capture.legs import Build, Ending, Failure, Frame, Leg, Pause
from rushlight._capture.modes import Settings
from rushlight._capture.signals import Abort, Refusal, Restart
from rushlight._capture.template import Template
from rushlight._capture.wrapper import Wrapper

if TYPE_CHECKING:
    from rushlight._capture.environment import Environment
    from rushlight._capture.recorder import Recorder

_DIVERGED = (
    "the call cannot go on: a guard failed after a hook had run, and the function took another "
    "path when it was run again to reach that point"
)


class Pauses:
    """The legs of one recording.

    Those that the journal holds have already run. The function is taken along them again, on the
    state that they saw, and gets what their pauses gave.
    """

    def __init__(
        self,
        recorder: Recorder,
        journal: Journal,
        environment: Environment,
        *,
        hands_over: bool,
    ) -> None:
        self._recorder = recorder
        self._journal = journal
        self._environment = environment
        self._hands_over = hands_over  # to PyTorch, once the journal has run out
        self._lessons = recorder.tape.lessons
        self._ahead = list(journal.passed)
        self._behind: list[Passed] = []
        self._past = Past(journal.history, len(self._ahead)) if journal.history else None
        self._has_passed = False
        self.legs: list[Leg] = []
        self._turn_to(0)

    def _turn_to(self, leg: int) -> None:
        recorder = self._recorder
        passed = self._ahead[0] if self._ahead else None
        recorder.tape.follow(passed, self._lessons)
        if self._past:
            self._past.show(leg)
            recorder.inputs.earlier_flags = self._past.flags if passed else {}

    def finish(self) -> None:
        """Leave the state, and the journal, as the latest pause did."""
        if self._ahead:
            assert self._past is not None
            self._past.show(len(self._journal.passed))
            raise _errors.Error(_DIVERGED)
        if self._has_passed:
            checks = self._recorder.reach.checks
            self._journal.history = History(checks.all, checks.places, checks.registers)

    def end(self, result: Any) -> None:
        """End the last leg."""
        template = self._start_template()
        build = template.describe_call(result)
        self._close(template, None if template.is_first_output else build, None)

    def pause(self, pause: Pause, arguments: list[Any]) -> Any:
        """End a leg. The list is emptied, so that what only the pause needs is not carried on."""
        recorder, tape = self._recorder, self._recorder.tape
        if not self.legs:
            recorder.hooks.foresee()
            self._environment.patches.follow_modules()
        settings = Settings.current()
        variables = tuple(recorder.reach.set_variables())
        template = self._start_template()
        computed = tape.computed_wrappers()
        values = tuple(variable.get() for variable in variables)
        build = template.describe_pause(tuple(arguments), values, computed)
        leg = self._close(template, build, Ending(pause, settings, variables))
        made = template.made
        outlines = [(weakref.ref(wrapper), wrapper._traced) for wrapper in computed]
        recorder.inputs.learn_shapes(tape.live_wrappers())
        del template, computed, values
        arguments.clear()

        recorder.inputs.restore_flags()
        recorder.reach.suspend()
        passed = self._skip(leg, made, len(outlines)) if self._ahead else self._run(leg, made)
        given = passed.given
        given.settings.install()
        if passed.error or (self._hands_over and not self._ahead):
            self._hand_over([ref for ref, _ in outlines], given)
            if passed.error:
                raise passed.error
            return given.outcome
        for (ref, traced), real in zip(outlines, given.carried, strict=True):
            recorder.inputs.expect(real, traced, ref())
        return self._resume(pause, given, [ref for ref, _ in outlines])

    def _start_template(self) -> Template:
        recorder = self._recorder
        recorder.reach.disown_unnamed_changes(recorder.watcher.stored)
        if recorder.restart:
            raise Restart
        if recorder.refusal:
            raise Refusal(recorder.refusal)
        if recorder.operator_raised:
            raise Refusal("it catches an operator's exception")
        if recorder.watcher.tests_for_int and recorder.tape.has_symbols:
            raise TypeError("it tests whether a type is int, which a symbolic size's is not")
        recorder.tape.set_origin("")
        recorder.inputs.check_unchanged()
        return Template(recorder)

    def _close(self, template: Template, result: Build | None, ending: Ending | None) -> Leg:
        recorder = self._recorder
        tape, inputs, reach = recorder.tape, recorder.inputs, recorder.reach
        reach.guard_stores(recorder.watcher.stored)
        read = inputs.read()
        operands = [found.operand() for found in read]
        segment = None
        if any(output.needs_grad for output in template.outputs):
            segment = Segment(tape, operands, template.outputs)
            program = segment.program
        else:
            program = tape.native.compile(
                tuple(operand.value.id for operand in operands),
                tuple(output.value.id for output in template.outputs),
                True,
            )
        inputs.guard(gradients=recorder.may_depend_on_flags(), shapes=True)
        reach.checks.add_conditions(program)
        touched = read + [
            f for f in inputs.by_id.values() if (f.written or f.is_looked_up) and not f.node
        ]
        modules = [reach.sources[key] for key in recorder.used_modules if key in reach.sources]
        reach.checks.used[-1] += [*modules, *(found.source for found in touched)]
        recorder.used_modules.clear()
        leg = Leg(
            program=program,
            segment=segment,
            inputs=tuple(found.source.register for found in read),
            touched=tuple(found.source.register for found in touched),
            written=tuple(i for i, f in enumerate(touched) if f.written and not f.overlaps),
            hosts=tape.hosts,
            guard_origins=tape.guard_origins,
            effects=template.effects,
            result=result,
            ending=ending,
            bound=tape.bound,
            answers=tape.answers if ending else (),
            lessons=copy.copy(tape.lessons),
        )
        self.legs.append(leg)
        return leg

    def _run(self, leg: Leg, made: list[Any]) -> Passed:
        """The function's new objects are filled with real tensors, and so become real too."""
        recorder = self._recorder
        frame = Frame(recorder.reach.checks.registers, recorder.tape.native.hints())
        frame.blanks = {id(blank): blank for blank in made}
        with self._environment.outside():
            try:
                stop = leg.run(frame, self._journal, None)
                if stop is None:
                    self._has_passed = True
                    return leg.pause(frame, self._journal)
            except Exception as error:  # noqa: BLE001 - the function must not catch it
                raise Abort(error) from None
        if isinstance(stop, Failure):
            recorder.failure = stop.error
        raise Refusal("a value that Python reads depends on the order of arithmetic")

    def _skip(self, leg: Leg, made: list[Any], carried: int) -> Passed:
        assert self._past is not None
        passed = self._ahead[0]
        given = passed.given
        if carried != len(given.carried) or list(map(type, made)) != list(map(type, given.made)):
            raise Refusal(_DIVERGED)
        del self._ahead[0]
        leg.key = passed.leg.key
        if made:
            self._past.replace(given.made, made)
        given = given._replace(outcome=self._past.translate(given.outcome), made=tuple(made))
        self._behind.append(passed._replace(leg=leg, given=given))
        if not self._ahead:
            self._journal.passed[:] = self._behind
            self._has_passed = True
        self._turn_to(len(self.legs))
        return self._behind[-1]

    def _resume(self, pause: Pause, given: Given, carried: list[weakref.ref[Wrapper]]) -> Any:
        recorder = self._recorder
        reach, inputs, checks = recorder.reach, recorder.inputs, recorder.reach.checks
        with torch._C._DisableTorchDispatch():
            source = checks.start_leg(given)

            def part(name: str, path: str) -> Source:
                return checks.index(source, Given._fields.index(name), path)

            recorder.tape.start_leg()
            reach.forget(*inputs.start_leg())
            checks.test("equal", part("settings", f"the mode after {pause.name}"), given.settings)
            tensors = part("carried", "")
            for index, ref in enumerate(carried):
                if (wrapper := ref()) is not None:
                    reach.visit(checks.index(tensors, index, f"a tensor held across {pause.name}"))
                    wrapper._traced = inputs.by_id[id(given.carried[index])].traced
            reach.resume()
            objects = part("made", "")
            for index in range(len(given.made)):
                reach.visit(checks.index(objects, index, f"an object shown to {pause.name}"))
            return reach.visit(part("outcome", f"the result of {pause.name}"))

    def _hand_over(self, carried: list[weakref.ref[Wrapper]], given: Given) -> None:
        recorder = self._recorder
        handover = Handover(self._environment.outside, self._journal.done)
        reals = {id(ref()): real for ref, real in zip(carried, given.carried, strict=True)}
        for wrapper in recorder.tape.live_wrappers():
            older = wrapper._traced.whole_input
            handover.reals[id(wrapper)] = wrapper, older.tensor if older else reals[id(wrapper)]
        recorder.hand_over(handover)
