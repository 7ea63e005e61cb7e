"""Python that looks at tensors' values or changes state is guarded, replayed or left to PyTorch."""

import copy
import functools
import itertools
import random
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import rushlight
from checks import assert_same, check_call, check_native, count, falls_back, left_to_pytorch

X = torch.arange(4.0)
LAST = None
EFFECTS = []


@torch.library.custom_op("rushlight_tests::note", mutates_args=())
def note(x: torch.Tensor) -> torch.Tensor:
    EFFECTS.append(x.sum().item())
    return x + 1


@pytest.fixture(autouse=True)
def _no_earlier_effects():
    EFFECTS.clear()


def test_each_path_of_a_branch_on_values_gets_one_graph():
    check_native(lambda x: x * 2 if x.sum() > 0 else x - 1, X, -X, X + 1, -X - 1)
    assert count("compiles") == 2


def test_a_loop_on_values_runs_as_long_as_in_eager():
    def halve(x):
        steps = 0
        while x.max() > 1:
            x, steps = x / 2, steps + 1
        return x, steps

    check_native(halve, X, X * 4, X / 4, X)


READERS = {
    "item": lambda x: x * x[1].item(),
    "float": lambda x: x * float(x[1]),
    "tolist": lambda x: x * sum(x.tolist()),
    "index": lambda x: x[: x[1].long()].sum(),
    "list_index": lambda x: x * [5, 6, 7][x[1].long()],
    "range": lambda x: sum(x for _ in range(x[1].long())),
    "tensor_of_tensors": lambda x: torch.tensor([x[0], x[1]]),
    "equal": lambda x: x + torch.equal(x, X),
    "format": lambda x: f"{x[1]:.2f} {x}",
    "sign_of_zero": lambda x: str((x[0] * (1.5 - x[1]) * 0).item()),
}


@pytest.mark.parametrize("reader", READERS)
def test_values_that_python_reads_are_guarded(reader):
    check_native(READERS[reader], X, X + 1, X, X + 1)
    assert count("compiles") == 2


def test_a_weight_that_python_reads_is_guarded():
    scale = nn.Parameter(torch.tensor([2.0]))
    function = lambda x: x * scale.tolist()[0]  # noqa: E731
    fast = check_native(function, X, X)
    scale.data.add_(1)
    check_call(fast, function, X)


def test_a_value_guard_that_keeps_failing_stops_recompiling():
    fast = rushlight.compile(lambda x: x / x.max().item())
    with falls_back("a value that Python reads has changed"):
        for step in range(1, 40):
            assert_same(fast(X * step), X / 3)
    assert count("compiles") == 8
    assert count("eager_calls") == 31
    assert "test_effects.py" in rushlight.explain(fast)


def test_an_index_is_not_used_before_the_branch_that_protects_it():
    table = torch.arange(5.0)
    function = lambda i: table[i] if i.max() < 5 else table[:1]  # noqa: E731
    check_native(function, torch.tensor([1]), torch.tensor([9]), torch.tensor([2]))


UNSEEN = {
    "numpy": lambda x: torch.from_numpy(x.numpy() * 2),
    "array": lambda x: torch.tensor(np.asarray(x).sum()),
    "write_through_numpy": lambda x: (y := x + 1, y.numpy().fill(7))[0],
    "dlpack": lambda x: torch.from_dlpack(x + 1),
    "deepcopy": lambda x: copy.deepcopy(x + 1),
    "data": lambda x: (y := x + 1, setattr(y, "data", x * 3))[0],
    "offset": lambda x: x[1:] + x[1:].storage_offset(),
    "exact_type": lambda x: x + (type(x) is torch.Tensor),
    "other_thread": lambda x: x + ThreadPoolExecutor(1).submit(torch.neg, X).result(),
    "parameter": lambda x: x * nn.Parameter(x + 1).data.numpy().sum(),
}


@pytest.mark.parametrize("use", UNSEEN)
def test_what_a_recording_cannot_see_is_left_to_pytorch(use):
    fast = rushlight.compile(UNSEEN[use])
    with falls_back("left to PyTorch"):
        for step in range(3):
            check_call(fast, UNSEEN[use], X + step)
    assert count("eager_calls") == 3


def test_what_forward_stores_on_the_module_is_stored_in_each_call():
    class Keeper(nn.Module):
        def forward(self, x):
            doubled = self.last = x * 2
            self.seen = {"shape": x.shape, "both": (doubled, x)}
            return x + 1

    model = Keeper()
    fast = rushlight.compile(model, fullgraph=True)
    for length in range(2, 20):
        x = torch.randn(length)
        fast(x)
        assert_same(model.last, x * 2)
        assert model.seen["shape"] == (length,)
        assert model.seen["both"][0] is model.last
        assert model.seen["both"][1] is x
    assert count("compiles") == 2


class Accumulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.state = None
        self.register_buffer("total", torch.zeros(4))
        self.register_buffer("history", torch.zeros(1))

    def forward(self, x):
        self.state = (x, x) if self.state is None else (self.state[0] + x, self.state[1] * x)
        self.total += x
        self.history = torch.cat([self.history, x])
        return self.state[0] + self.total + self.history.mean()


@pytest.mark.parametrize("freeze", [False, True])
def test_state_carries_from_call_to_call(freeze):
    ours, theirs = Accumulator(), Accumulator()
    fast = rushlight.compile(ours, fullgraph=True, freeze=freeze)
    for _ in range(12):
        x = torch.randn(4)
        assert_same(fast(x), theirs(x))
        assert_same(
            (ours.state, ours.total, ours.history), (theirs.state, theirs.total, theirs.history)
        )
    assert count("compiles") <= 3


def test_a_store_of_the_value_already_there_is_repeated():
    model = nn.Module()
    model.ready = True

    @rushlight.compile(fullgraph=True)
    def mark(x):
        model.ready = True
        return x + 1

    for _ in range(3):
        mark(X)
        assert vars(model).pop("ready")
        model.ready = False


def test_a_global_is_stored_in_each_call():
    @rushlight.compile(fullgraph=True)
    def keep(x):
        global LAST  # noqa: PLW0603
        LAST = x + 1

    for step in range(3):
        keep(X * step)
        assert_same(LAST, X * step + 1)
    assert count("compiles") == 1


def test_a_counter_counts_each_call_once():
    class Counting(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x * self.calls

    fast = rushlight.compile(Counting())
    for step in range(1, 30):
        assert_same(fast(X), X * step)
        assert fast.calls == step
    assert count("compiles") <= 3


def test_an_outside_list_gets_each_calls_tensor():
    log = []
    fast = rushlight.compile(lambda x: log.append(x * 2))
    with falls_back("log has another type or length"):
        for step in range(20):
            fast(X + step)
    assert_same(log, [(X + step) * 2 for step in range(20)])


def test_changes_to_argument_containers_reach_the_caller():
    def change(items, table):
        items.append(items.pop(0) * 2)
        table["sum"] = table.pop("a") + items[0]
        table["nested"]["seen"] = True
        return len(items)

    calls = [
        ([torch.randn(3), torch.randn(3)], {"a": torch.randn(3), "nested": {}}) for _ in range(3)
    ]
    check_native(change, *calls)
    assert count("compiles") == 1


def test_a_tensor_kept_by_a_cache_becomes_real():
    @functools.cache
    def table(length):
        return torch.arange(length) * 2.0

    fast = rushlight.compile(lambda x: x + table(len(x)), fullgraph=True)
    for _ in range(4):
        assert_same(fast(X), X * 3)
    assert type(table(4)) is torch.Tensor
    assert table(4).tolist() == [0, 2, 4, 6]
    assert count("compiles") == 2


def test_a_cache_that_keeps_missing_is_bypassed():
    @functools.lru_cache(maxsize=1)
    def doubled(x):
        return x * 2

    fast = rushlight.compile(lambda x: doubled(x) + 1, fullgraph=True)
    for step in range(12):
        assert_same(fast(X + step), (X + step) * 2 + 1)
    assert count("compiles") == 3


def test_another_threads_write_during_a_recording_is_not_the_calls():
    state = types.SimpleNamespace(scale=2, unrelated=0)
    asked, done = threading.Lock(), threading.Lock()
    asked.acquire(), done.acquire()
    writer = threading.Thread(
        target=lambda: (asked.acquire(), setattr(state, "unrelated", 5), done.release())
    )
    writer.start()

    @rushlight.compile(fullgraph=True)
    def function(x):
        asked.release(), done.acquire()
        return x * state.scale

    function(X)
    writer.join()
    assert state.unrelated == 5
    state.unrelated = 9
    function(X)
    assert (state.unrelated, count("compiles")) == (9, 1)


def test_a_returned_closure_is_each_calls_own():
    @rushlight.compile(fullgraph=True)
    def fast(x):
        y = x + 1
        return lambda: y.sum().item()

    closures = [fast(torch.zeros(length)) for length in (2, 3, 4)]
    assert [closure() for closure in closures] == [2, 3, 4]


def _generators():
    own, modern = random.Random(), np.random.default_rng()
    bits = modern.bit_generator
    return {
        "random": (random.seed, lambda: random.random()),  # noqa: PLW0108
        "choice": (random.seed, lambda: random.choice(range(1000))),
        "instance": (own.seed, own.random),
        "numpy": (np.random.seed, lambda: np.random.rand()),  # noqa: PLW0108
        "generator": (
            lambda n: setattr(bits, "state", np.random.PCG64(n).state),
            lambda: modern.random(),  # noqa: PLW0108
        ),
    }


@pytest.mark.parametrize("generator", _generators())
def test_pythons_random_numbers_are_drawn_once_in_each_call(generator):
    seed, draw = _generators()[generator]
    seed(1)
    expected = [X + draw() for _ in range(4)]
    fast = rushlight.compile(lambda x: x + draw())
    seed(1)
    with falls_back("random|draws"):
        assert_same([fast(X) for _ in range(4)], expected)


def test_an_iterator_advances_once_in_each_call():
    steps = itertools.count()
    fast = rushlight.compile(lambda x: x + next(steps))
    with falls_back("iterator"):
        assert_same([fast(X) for _ in range(3)], [X, X + 1, X + 2])


def test_seeding_inside_the_function_is_left_to_pytorch():
    def seeded(x):
        torch.manual_seed(3)
        return x + torch.rand(4)

    fast = rushlight.compile(seeded)
    with falls_back("random generator"):
        assert_same([fast(X), fast(X)], [seeded(X)] * 2)


def test_random_draws_differ_between_calls_and_repeat_under_a_seed():
    fast = rushlight.compile(
        lambda x: (nn.functional.dropout(x, 0.25), torch.randn_like(x), torch.rand_like(x)),
        fullgraph=True,
    )
    ones = torch.ones(100_000)
    torch.manual_seed(5)
    first, second = fast(ones), fast(ones)
    torch.manual_seed(5)
    assert_same([fast(ones), fast(ones)], [first, second], rtol=0, atol=0)
    assert not any(map(torch.equal, first, second))
    dropped, normal, uniform = second
    assert dropped.unique().tolist() == [0, pytest.approx(4 / 3)]
    figures = torch.stack([dropped.mean(), normal.mean(), normal.std(), uniform.mean()])
    assert_same(figures, torch.tensor([1, 0, 1, 0.5]), atol=0.02, rtol=0)


def test_effects_before_a_guard_that_fails_happen_once():
    total = torch.zeros(4)

    @rushlight.compile
    def function(x):
        total.add_(1)
        y = note(x)
        return note(y) if y.sum() > 4 else -y

    with falls_back("rushlight_tests::note"):
        results = [function(x) for x in (X, -X, X, -X)]
    assert_same(results, [X + 2, X - 1] * 2)
    assert EFFECTS == [6, 10, -6] * 2
    assert total.tolist() == [4] * 4
    assert left_to_pytorch() == {"rushlight_tests::note": 6}


def test_effects_before_a_refusal_happen_once():
    log = []

    @rushlight.compile
    def function(x):
        log.append(1)
        return note(x).numpy().sum()

    with falls_back("numpy"):
        assert function(X) == 10
    assert (EFFECTS, log) == ([6], [1])


def test_a_branch_on_a_random_draw_sees_the_draw_that_is_returned():
    @rushlight.compile(fullgraph=True)
    def flip():
        draw = torch.rand(())
        return draw, bool(draw < 0.5)

    outcomes = [flip() for _ in range(400)]
    assert all(low == (draw.item() < 0.5) for draw, low in outcomes)
    assert 160 < sum(low for _, low in outcomes) < 240
