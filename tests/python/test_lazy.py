"""Lazy tensors: what is recorded, when it is computed, and what compiles."""

import copy
import io
import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from torch import nn

import rushlight
from checks import count, falls_back, left_to_pytorch
from rushlight import _native, lazy
from rushlight.lazy import is_lazy, sync, wrap


@pytest.fixture(autouse=True)
def _nothing_pending(_fresh_inference_state):
    sync()
    rushlight.reset_counters()


def same(actual, expected):
    assert is_lazy(actual)
    torch.testing.assert_close(actual.cpu(), torch.as_tensor(expected), equal_nan=True)


def compiles_by_round(step, rounds):
    totals = []
    for argument in rounds:
        step(argument)
        totals.append(count("compiles"))
    assert left_to_pytorch() == {}
    return totals


def test_operators_only_record_and_know_their_types():
    x = torch.randn(3, 4)
    y = (wrap(x) @ wrap(x).T).argmax(1)
    assert (y.shape, y.dtype, y.device) == ((3,), torch.int64, x.device)
    assert rushlight.counters() == {}
    same(y, (x @ x.T).argmax(1))
    assert (count("syncs"), count("runs")) == (1, 1)
    same(y, (x @ x.T).argmax(1))
    assert count("runs") == 1


def test_wrap_copies():
    x = torch.ones(3)
    y = wrap(x)
    x += 1
    y.cpu().zero_()
    same(y, torch.ones(3))
    assert wrap(y) is y
    assert lazy.materialize(x) is x


@pytest.mark.parametrize(
    "misfit",
    [
        lambda x: x @ x,
        lambda x: x + x.t(),
        lambda x: x.view(5),
        lambda x: torch.cat([x, x.t()]),
        lambda x: x[7],
    ],
)
def test_a_shape_error_is_eagers_and_computes_nothing(misfit):
    x = torch.ones(2, 3)
    with pytest.raises((RuntimeError, IndexError)) as expected:
        misfit(x)
    pending = wrap(x) * 2
    with pytest.raises(expected.type) as actual:
        misfit(pending)
    assert str(actual.value) == str(expected.value)
    assert rushlight.counters() == {}


def saved_and_loaded(x):
    file = io.BytesIO()
    torch.save(x, file)
    file.seek(0)
    return torch.load(file)


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.cpu(),
        lambda x: x.to("cpu"),
        lambda x: x.to(device=torch.device("cpu"), dtype=torch.float64),
        lambda x: x.item(),
        lambda x: x.tolist(),
        lambda x: x.numpy(),
        lambda x: f"{x:.2f}",
        lambda x: pickle.loads(pickle.dumps(x)),
        lazy.materialize,
        saved_and_loaded,
        torch.from_dlpack,
        np.asarray,
        bool,
        float,
        int,
    ],
)
def test_reading_gives_what_eager_does_and_computes_only_what_it_needs(read):
    unrelated = wrap(torch.ones(2)) + 1
    actual, expected = read(wrap(torch.tensor(1.5)) * 3), read(torch.tensor(4.5))
    assert type(actual) is type(expected)
    assert actual == expected
    assert count("syncs") == 1
    assert "add" in lazy.to_text(unrelated)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool, torch.complex64])
def test_a_list_of_lazy_numbers_makes_a_tensor(dtype):
    numbers = torch.tensor([3, 0, 1]).to(dtype)
    assert torch.equal(torch.tensor(list(wrap(numbers))), numbers)


def test_a_float_is_refused_as_an_index_with_no_sync():
    with pytest.raises(TypeError, match="only integer tensors"):
        range(wrap(torch.ones(())) + 1)
    assert count("syncs") == 0


def test_native_code_is_refused_the_address():
    x = wrap(torch.ones(2))
    for tensor in (x, x + 1):
        with pytest.raises(RuntimeError, match="data pointer"):
            torch.utils.dlpack.to_dlpack(tensor)


def test_is_set_to_tells_aliases_from_copies():
    x = wrap(torch.ones(2))
    others = x.detach(), x[:1], x.clone(), torch.ones(2)
    assert [x.is_set_to(other) for other in others] == [True, False, False, False]


def test_the_report_has_a_sync_that_raised():
    bad = wrap(torch.ones(2))[wrap(torch.tensor([2]))]
    with pytest.raises(IndexError):
        bad.tolist()
    assert "1 x tolist(), which raised, in test_the_report_has" in lazy.report()


def test_printing_shows_the_values():
    x = wrap(torch.tensor([1.0, 2.0], requires_grad=True))
    assert repr(x * 2) == "LazyTensor([2., 4.])"
    assert f"{x}" == "LazyTensor([1., 2.], requires_grad=True)"


def test_moving_to_another_lazy_tensors_device_stays_lazy():
    x = wrap(torch.ones(2)) + 1
    assert x.to(x.device) is x
    assert is_lazy(x.to(device=x.device, dtype=torch.float64))
    assert count("syncs") == 0


def test_saved_tensors_that_share_a_storage_still_do():
    x = wrap(torch.zeros(4)) + 1
    whole, part = saved_and_loaded([x, x[2:]])
    part += 1
    assert whole.tolist() == [1, 1, 2, 2]


def test_a_deep_copy_is_lazy_and_keeps_its_own_aliases():
    x = wrap(torch.zeros(4)) + 1
    whole, part = copy.deepcopy([x, x[2:]])
    part += 1
    copy.copy(x).mul_(5)
    assert count("syncs") == 0
    same(whole, [1.0, 1, 2, 2])
    same(x, [5.0] * 4)


def test_a_write_through_a_view_after_a_sync_reaches_the_base():
    base = wrap(torch.zeros(2, 3))
    view = base[1]
    sync()
    view.fill_(1)
    same(base, [[0.0] * 3, [1.0] * 3])


def test_a_pending_value_does_not_see_a_later_write():
    a, b = wrap(torch.tensor(1)), wrap(torch.tensor(2))
    c = a + b
    b += 1
    assert (b.item(), c.item()) == (3, 3)


def test_a_plain_operand_is_read_when_it_is_used():
    array = np.ones(3, np.float32)
    y = wrap(torch.ones(3)) + torch.from_numpy(array)
    array[:] = 7
    same(y, [2.0] * 3)


def test_a_lazy_value_can_be_written_to_a_plain_tensor():
    plain, x = torch.zeros(2, 2), wrap(torch.ones(2)) * 2
    plain[0] = x
    assert left_to_pytorch() == {}
    with falls_back("writes to a plain tensor"):
        plain.addcmul_(x, x)
    assert plain.tolist() == [[6, 6], [4, 4]]
    plain.data = plain.data + x
    assert not is_lazy(plain)
    assert (plain * 1).tolist() == [[8, 8], [6, 6]]


def test_setting_data_shares_a_lazy_storage_or_makes_the_tensor_plain():
    x, y, plain = wrap(torch.zeros(2)), wrap(torch.ones(3)), torch.ones(4)
    x.data = y
    y += 1
    same(x, [2.0] * 3)
    x.data = plain
    plain += 2
    assert not is_lazy(x)
    assert x.tolist() == [3] * 4


def test_changing_scalars_compiles_once():
    x = wrap(torch.full((11,), 2.0))

    def step(scalars):
        a, b = scalars
        same(x * a + b, torch.full((11,), 2.0) * a + b)

    assert compiles_by_round(step, [(0.3, 0.2), (0.3, 0.3), (0.3, 0.4), (1.0, 0.0)]) == [1] * 4


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x.long() * n + n,
        lambda x, n: x.add(x, alpha=n / 7),
        lambda x, n: x.abs() ** (n / 7 + 3.1),
        lambda x, n: x.masked_fill(x > n / 10, n),
        lambda x, n: x.new_full((3,), n),
        lambda x, n: x.clamp(-n / 10, n / 10).lerp(x, n / 10),
        lambda x, n: x.addcdiv(x, x + 9, value=n / 3),
        lambda x, n: x[n : n + 2].sum(0),
        lambda x, n: (x + 1)[n, n - 1 : n + 1] * 2,
        lambda x, n: (x + 1).unfold(1, 3, 1)[:, n].sum(),
        lambda x, n: x.slice_scatter(x[:, :2], 1, n, n + 2),
        lambda x, n: x.clone().index_fill_(0, torch.tensor([n]), 0.5),
    ],
)
def test_numbers_and_offsets_cause_no_new_compile(function):
    x = torch.randn(9, 10)
    ours = wrap(x)
    totals = compiles_by_round(lambda n: same(function(ours, n), function(x, n)), range(1, 7))
    assert totals[0] == totals[-1]


@pytest.mark.parametrize(
    ("draw", "moments"),
    [
        (lambda x, s: x.uniform_(-s, 2 * s), lambda s: (0.75 * s**2, s / 2)),
        (lambda x, s: x.normal_(-s, s), lambda s: (s**2, -s)),
        (torch.normal, lambda s: (s**2, 1)),
        (lambda x, s: x.bernoulli_(s), lambda s: (s * (1 - s), s)),
        (nn.functional.dropout, lambda s: (s / (1 - s), 1)),
    ],
)
def test_a_distributions_numbers_cause_no_new_compile(draw, moments):
    def step(setting):
        draws = draw(wrap(torch.ones(40_000)), setting).cpu()
        assert torch.var_mean(draws) == pytest.approx(moments(setting), abs=0.02)

    torch.manual_seed(0)
    with torch.inference_mode(False):
        totals = compiles_by_round(step, [0.1, 0.3, 0.4])
    assert totals[0] == totals[-1]


def test_a_cumulative_batch_norm_causes_no_new_compile():
    theirs = nn.BatchNorm1d(3, momentum=None)
    ours = wrap(copy.deepcopy(theirs))

    def step(x):
        same(ours(wrap(x)), theirs(x))
        same(ours.running_var, theirs.running_var)

    totals = compiles_by_round(step, torch.randn(5, 4, 3))
    assert totals[1] == totals[-1]


@pytest.mark.parametrize(
    "write",
    [
        lambda x, y: x.addr_(y[0], y[1], alpha=2),
        lambda x, y: x.relu_().heaviside_(y),
        lambda x, y: x.ldexp_(y.int()),
        lambda x, _: x.renorm_(2, 0, 0.5),
        lambda x, _: x.round_(decimals=1),
        lambda x, _: nn.init.eye_(x[1:]),
    ],
)
def test_a_write_with_no_row_only_records(write):
    x, y = torch.randn(2, 3, 3)
    ours = wrap(x)
    write(ours, wrap(y))
    assert count("syncs") == 0
    write(x, y)
    same(ours, x)


def test_a_number_that_eager_refuses_is_refused_after_others_passed():
    x = wrap(torch.ones(3, dtype=torch.int8))
    same(x.fill_(3) ** 4, torch.full((3,), 81, dtype=torch.int8))
    with pytest.raises(RuntimeError, match="overflow"):
        x.fill_(300)
    with pytest.raises(RuntimeError, match="negative integer powers"):
        x**-4


def test_random_draws_are_new_each_round_and_follow_the_seed():
    model = wrap(torch.empty(5, 5))
    products = []

    def draw(_round):
        product = torch.randn_like(model) @ torch.rand_like(model)
        assert product.tolist() == product.tolist()
        products.append(str(product.tolist()))

    torch.manual_seed(3)
    assert compiles_by_round(draw, range(10)) == [1] * 10
    assert len(set(products)) == 10
    torch.manual_seed(3)
    draw(0)
    assert products[-1] == products[0]


def test_dead_values_are_never_computed():
    table, bad = wrap(torch.ones(3, 2)), wrap(torch.tensor([9]))
    zeros = torch.zeros_like(table[bad])
    overwritten = table[bad].copy_(zeros + 1)
    sync()
    same(overwritten, torch.ones(1, 2))


def test_a_graph_that_is_never_synced_flushes_itself_with_few_compiles():
    x = wrap(torch.zeros(2, dtype=torch.int64))
    for _ in range(8000):
        x = (x + 3 - 1) * 1
    assert 3 <= count("syncs") <= 6
    assert count("compiles") <= 2
    assert "too much was pending" in lazy.report()
    same(x, [16000] * 2)


def test_memory_stays_flat_and_is_given_back():
    before = _native.bytes_in_use()
    x = wrap(torch.zeros(1 << 24))
    used = []
    for _ in range(4):
        x.add_(1)
        sync()
        used.append(_native.bytes_in_use())
    assert used[1] == used[-1]
    del x
    assert _native.bytes_in_use() - before < 40 << 20


def test_a_failure_names_its_line_and_spares_the_rest():
    table, total = wrap(torch.ones(3, 2)), wrap(torch.zeros(2))
    good = table * 2
    rows = table[wrap(torch.tensor([0, 3]))]
    line = sys._getframe().f_lineno - 1
    total += rows.sum(0)
    after = total + 1
    with pytest.raises(IndexError, match=rf"test_lazy.py:{line}\)"):
        sync()
    sync()
    same(good, torch.full((3, 2), 2.0))
    same(total, torch.zeros(2))
    for use in (rows.cpu, after.cpu, rows.sum):
        with pytest.raises(IndexError, match=rf"test_lazy.py:{line}\)"):
            use()


def test_a_failure_late_in_a_run_loses_no_large_input():
    big = wrap(torch.zeros(1 << 21))
    big += 1
    picked = (big * 2)[wrap(torch.tensor([1 << 22]))]
    with pytest.raises(IndexError):
        picked.cpu()
    same(big, torch.ones(1 << 21))


def test_a_shape_that_depends_on_values_syncs_and_goes_on():
    x = wrap(torch.tensor([1.0, -1, 2])) * 2
    y = x[x > 0] + 1
    assert count("syncs") == 1
    same(y, [3.0, 5])


def test_an_unsupported_operator_syncs_warns_once_and_is_counted():
    x = torch.randn(3, 3)
    with falls_back("linalg_matrix_exp"):
        for _ in range(2):
            same(torch.linalg.matrix_exp(wrap(x) * 2) + 1, torch.linalg.matrix_exp(x * 2) + 1)
    assert left_to_pytorch() == {"aten::linalg_matrix_exp": 2}


@pytest.mark.filterwarnings("ignore::rushlight.Warning")
@pytest.mark.parametrize(
    "program",
    [
        lambda x: torch.view_as_complex(x).conj().mul_(2j),
        lambda x: x.view(torch.int32).bitwise_and_(-65536),
        lambda x: x.t_().unsqueeze_(0)[0, 1].zero_(),
        lambda x: x.resize_(4, 2)[3].zero_(),
        lambda x: torch.add(x, 1, out=x.new_empty(0)),
        lambda x: x.new_empty(0).set_(x[1]).add_(1),
        lambda x: x.as_strided((2, 2), (1, 3), 1).neg_(),
        lambda x: x[:1].expand(3, 2).fill_(4),
        lambda x: x[:, 0].add_(x[:, 1]),
        lambda x: x.add_(x),
        lambda x: x.view([1] * 14 + [6]).add_(1),
        lambda x: x.apply_(abs),
        lambda x: x.to_sparse().mul_(2).to_dense(),
        lambda x: torch.tensor_split(x, (x[:1, 0] > 9).long() + 1)[1].zero_(),
    ],
)
def test_unusual_views_and_writes_alias_as_in_eager(program):
    x = torch.randn(3, 2)
    ours = wrap(x) * 1
    actual, expected = program(ours), program(x)
    torch.testing.assert_close(actual.cpu(), expected)
    same(ours, x)


@pytest.mark.parametrize(
    "write",
    [lambda x: x[1:].add_(x[:-1]), lambda x: x.add_(x.t()), lambda x: x[:1].expand(3, 3).add_(1)],
)
def test_a_write_that_eager_refuses_is_refused(write):
    x = wrap(torch.ones(3, 3))
    with pytest.raises(RuntimeError, match="single memory location"):
        write(x)
    same(x, torch.ones(3, 3))


def test_inference_mode_and_autocast_give_eagers_results():
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Dropout(), nn.Flatten(0)).eval()
    x, ours = torch.randn(2, 4), wrap(copy.deepcopy(model))
    for context in (torch.inference_mode(), torch.autocast("cpu")):
        with context:
            same(ours(wrap(x)), model(x))
            same(torch.einsum("ab,cb", ours[0].weight[1:], x), model[0].weight[1:] @ x.T)
    assert left_to_pytorch() == {}


def test_the_default_dtype_is_followed():
    x = wrap(torch.arange(3))
    assert (x / 2).dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert (x / 2).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_text_and_dot_show_what_is_pending_and_run_nothing():
    x = wrap(torch.ones(4, 3))
    y = (x * 0.25).tanh()[1:3]
    text = lazy.to_text(y)
    assert all(word in text for word in ("mul", "0.25", "tanh", "slice", "test_lazy.py"))
    assert _native.parse(text).outputs()[0][2] == (2, 3)
    assert (text.count("input"), text.count("detach")) == (1, 0)
    assert "tanh" in lazy.to_dot(x, y)
    assert rushlight.counters() == {}
    sync()
    assert "tanh" not in lazy.to_text(y)


def test_the_report_gives_the_line_and_cause_of_each_sync_and_compile():
    for rows in (13, 13, 17):
        total = wrap(torch.ones(rows, 7)).cos().sum()
        total.item()
    line = sys._getframe().f_lineno - 1
    report = lazy.report()
    assert "Syncs: 3\n      3 x item(), in test_the_report" in report
    assert f"(test_lazy.py:{line})" in report
    assert "Compiles: 2" in report
    assert "aten::cos of f32[17, 7]" in report
    assert "where an earlier graph has aten::cos of f32[13, 7]" in report
    rushlight.reset_counters()
    assert "test_lazy" not in lazy.report()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: wrap([1]), "not a list"),
        (lambda: wrap(torch.ones(2).to_sparse()), "sparse"),
        (lambda: wrap(nn.Linear(1, 1, device="meta")), "weight is a tensor on the device meta"),
        (lambda: lazy.to_text(torch.ones(1)), "lazy tensor"),
        (lambda: wrap(torch.ones(1)).data_ptr(), "no address"),
        (lambda: torch.empty(0).set_(wrap(torch.ones(1)).untyped_storage()), "materialize it"),
    ],
)
def test_a_wrong_argument_is_named(call, message):
    with pytest.raises(rushlight.Error, match=message):
        call()


@pytest.mark.filterwarnings("ignore::rushlight.Warning")
def test_compiled_functions_and_engines_take_lazy_tensors():
    x, model = torch.randn(4, 3), nn.Linear(3, 2)
    traced = rushlight.trace(model, x[1:])
    for function in (rushlight.compile(model), traced, rushlight.lower(traced)):
        for _ in range(2):
            function(x[1:])
            torch.testing.assert_close(function((wrap(x) + 0)[1:]).cpu(), model(x[1:]))


def test_an_engine_does_not_write_to_a_copy_of_a_lazy_argument():
    traced = rushlight.trace(lambda x: x.add_(1) * 2, torch.ones(2))
    with pytest.raises(rushlight.Error, match="'x' is written to, so it cannot be lazy"):
        traced(wrap(torch.ones(2)))


def test_threads_record_and_sync_at_once():
    results = {}

    def work(number):
        x = wrap(torch.zeros(64, 64))
        for _ in range(200):
            x = x + number
            if number % 2:
                sync()
        results[number] = x.sum().item()

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {number: 200 * 64 * 64 * number for number in range(4)}


SCRIPT = """
import sys, torch, rushlight
model = rushlight.lazy.wrap(torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.LayerNorm(3)))
model(torch.ones(2, 3)).relu().sum().backward()
rushlight.lazy.sync()
assert "torch._dynamo" not in sys.modules
"""


def test_it_does_not_import_dynamo():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True, timeout=300)
