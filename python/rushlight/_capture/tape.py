"""The graph of a call that is being recorded, which can also work out its values so far."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from rushlight._capture.hosts import SEED, Host
from rushlight._capture.journal import Journal, Passed, outcome_of
from rushlight._capture.lessons import Lessons
from rushlight._ir.sizes import Int, Size, hint
from rushlight._ir.values import Graph, Value, dims, dtype_code

if TYPE_CHECKING:
    from rushlight._capture.inputs import Input
    from rushlight._capture.traced import Storage
    from rushlight._capture.wrapper import Wrapper


Answer = TypeVar("Answer")


class Tape(Graph):
    """Each leg has a graph of its own, over one table of sizes."""

    def __init__(self, lessons: Lessons, journal: Journal, *, is_closed: bool = False) -> None:
        super().__init__()
        self.is_closed = is_closed  # for a trace: one graph, that needs nothing of this call
        # Values whose gradients in eager the graph does not have, and why.
        self.barriers: list[tuple[Value, str]] = []
        self.lessons = lessons
        self.has_symbols = False
        self.storages: weakref.WeakSet[Storage] = weakref.WeakSet()
        self.wrappers: list[weakref.ref[Wrapper]] = []
        self._journal = journal
        self._passed: Passed | None = None
        self._clear()

    def _clear(self) -> None:
        self.origin = ""
        self.hosts: list[Host] = []
        self.guard_origins: list[str] = []
        self.looked_at: list[tuple[Value, str]] = []  # by Python, and where
        self.bound: list[int] = []  # the symbols that a run binds
        self.answers: list[Any] = []
        self.new_writes: list[Input] = []
        # Tensors by value id: those that cannot be computed again, and those that can.
        self.given: dict[int, torch.Tensor] = {}
        self._computed: dict[int, torch.Tensor] = {}
        self.seed: Value | None = None
        self._streams = 0

    def start_leg(self) -> None:
        self.native = self.native.sequel()
        self._clear()

    def follow(self, passed: Passed | None, lessons: Lessons) -> None:
        """Have the next leg be one that has already run, or else a new one."""
        self._passed = passed
        self.lessons = copy.copy(passed.leg.lessons) if passed else lessons

    def observe(self, look: Callable[[], Answer]) -> Answer:
        """Find out something that the caller guards. A leg that has run gets the same answer."""
        answer: Answer = self._passed.leg.answers[len(self.answers)] if self._passed else look()
        self.answers.append(answer)
        return answer

    def once(self, operator: object, run: Callable[[], Any]) -> Any:
        """The outcome of the next host node."""
        if self._passed:
            return outcome_of(self._passed.done[len(self.hosts)])
        return self._journal.once(len(self.hosts), operator, run)

    def live_wrappers(self) -> list[Wrapper]:
        live = [wrapper for ref in self.wrappers if (wrapper := ref()) is not None]
        self.wrappers[:] = map(weakref.ref, live)
        return live

    def computed_wrappers(self) -> list[Wrapper]:
        return [wrapper for wrapper in self.live_wrappers() if not wrapper._traced.whole_input]

    def symbol(self, example: int, least: int, *, at_run_time: bool = False) -> Size:
        self.has_symbols = True
        if at_run_time:
            self.bound.append(len(memoryview(self.native.hints()).cast("q")))
        return super().symbol(example, least, at_run_time=at_run_time)

    def set_origin(self, origin: str) -> None:
        if origin != self.origin:
            self.origin = origin
            self.native.set_origin(origin.encode(errors="replace").decode())

    def evaluate(self, values: Sequence[Value]) -> list[torch.Tensor]:
        """Compute values of this call. The tensors are the tape's, and are not to be changed.

        Whatever the function can still reach is computed and kept too, so that each node runs once
        however often the function looks at a value. In a leg that has run, only sizes are right.
        """
        if self._passed:
            return [torch.empty(list(map(hint, v.shape)), dtype=v.dtype) for v in values]
        known = self.given | self._computed
        if any(value.id not in known for value in values):
            live = [s.current for s in self.storages if s.current is not None and s.input is None]
            wanted = dict.fromkeys(value.id for value in (*values, *live))
            missing = tuple(key for key in wanted if key not in known)
            program = self.native.compile(tuple(known), missing, False)
            results = program.run(
                list(known.values()), self.native.hints(), torch.get_num_threads(), None, None
            )
            assert isinstance(results, list)
            known.update(zip(missing, results, strict=True))
            self._computed = {key: known[key] for key in wanted}
        return [known[value.id] for value in values]

    def expect(self, value: Value) -> torch.Tensor:
        """Compute a value for Python to look at, and guard that later calls give the same."""
        (tensor,) = self.observe(lambda: self.evaluate([value]))
        self.looked_at.append((value, self.origin))
        shape = [int(size) for size in value.shape]
        value, expected = value.reshape(shape), self.copy_of(tensor)
        same = value.equals(expected)
        if value.dtype.is_floating_point:
            same = (same & (1 / value).equals(1 / expected)) | (value.is_nan() & expected.is_nan())
        self.guard(same)
        return tensor

    def guard(self, condition: Value) -> None:
        condition.emit("guard", at=(len(self.guard_origins),))
        self.guard_origins.append(self.origin)

    def bind(self, count: Value) -> Size:
        """Turn an int64 scalar into a size."""
        passed = self._passed
        now = passed.sizes[len(self.bound)] if passed else int(self.evaluate([count])[0])
        size = self.symbol(now, 0, at_run_time=True)
        count.emit("bind", at=(size,))
        return size

    def add_host(
        self,
        host: Host,
        operands: Sequence[Value],
        results: Sequence[torch.Tensor],
        *,
        varying: bool,
    ) -> list[Value]:
        """Add a host node, which in this call gave `results`."""

        def shape(result: torch.Tensor) -> Sequence[Int]:
            if varying:
                return [self.symbol(size, 0, at_run_time=True) for size in result.shape]
            return result.shape

        types = tuple((dtype_code(result.dtype), dims(shape(result))) for result in results)
        ids = tuple(operand.id for operand in operands)
        node = Value(self, self.native.host(len(self.hosts), host.name, ids, types))
        self.hosts.append(host)
        values = [node.emit("result", at=(index,)) for index in range(len(results))]
        self.given.update((value.id, result) for value, result in zip(values, results, strict=True))
        return values

    def random(self, distribution: str, shape: Sequence[Int], dtype: torch.dtype) -> Value:
        """Draw from "uniform" or "normal", on a seed that each call takes from PyTorch."""
        if self.seed is None and self.is_closed:
            self.seed = self.input(torch.int64, (), "seed")
            self.given[self.seed.id] = SEED.operator()
        elif self.seed is None:
            seed, _ = self.once(SEED.operator, lambda: (SEED.operator(), []))
            (self.seed,) = self.add_host(SEED, (), [seed], varying=False)
        self._streams += 1
        return self.seed.emit(distribution, at=(self._streams, dtype_code(dtype), *shape))
