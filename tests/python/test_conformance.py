"""The conformance harness finds faults that are put in on purpose; and what it has found before."""

import json
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import rushlight
from checks import as_in_eager, check_call, check_native, error_of
from rushlight.testing import assert_close, assert_equal

FAULTY_WAYS = """
import os, signal, sys, torch
from conformance import __main__ as command
from conformance.ways import WAYS, Way

def add(name, after):
    WAYS[name] = Way(lambda function: lambda *args: after(function(*args), *args))

def stale(function):
    results = []
    return lambda *args: (results.append(function(*args)), results[0])[1]

WAYS["right"], WAYS["stale"] = Way(), Way(stale)
add("value", lambda y, x: y * 1.0001)
add("dtype", lambda y, x: y.double())
add("shape", lambda y, x: y[None])
add("gradient", lambda y, x: y + (x - x.detach()))
add("write", lambda y, x: (x.detach().add_(1), y)[1])
add("error", lambda y, x: 1 / 0)
add("crash", lambda y, x: os.kill(os.getpid(), signal.SIGKILL))
sys.exit(command.main())
"""


def test_the_harness_reports_each_kind_of_fault_and_survives_a_crash(tmp_path, pytestconfig):
    faults = {
        "value": "call 1, results[0]",
        "stale": "call 2, results[0]",
        "dtype": "dtype torch.float64",
        "shape": "shape torch.Size([1,",
        "gradient": "gradients[0]",
        "write": "arguments[0]",
        "error": "ZeroDivisionError",
        "crash": "ended with SIGKILL",
    }
    results = tmp_path / "results.jsonl"
    options = ["exp", "--dtype=float32", "--mode=backward", "--processes=1", f"--results={results}"]
    ways = [f"--way={way}" for way in (*faults, "right", "compile", "lazy")]
    command = [sys.executable, "-c", FAULTY_WAYS, *options, *ways]
    assert subprocess.run(command, cwd=pytestconfig.rootpath, check=False).returncode == 1
    tallies = {tally["way"]: tally for tally in map(json.loads, results.read_text().splitlines())}
    for way, fault in faults.items():
        assert fault in tallies[way]["failures"][0]
    for way in ("right", "compile", "lazy"):
        assert tallies[way]["failures"] == []
        assert tallies[way]["native"] == tallies[way]["samples"] > 0


@pytest.mark.parametrize(
    "function",
    [
        lambda i: torch.logaddexp(i, i),
        lambda i: F.hardshrink(i),  # noqa: PLW0108
        lambda i: i.round(decimals=2),
        lambda i: i.hypot(i),
        lambda i: i.narrow_copy(1, 0, 1),
        lambda i: (i > 0).diag().trace(),
        lambda i: torch.take(i + 1, i, out=i),
        lambda i: torch.cat([i[:0] + 1, i], out=i),
    ],
)
@pytest.mark.parametrize("way", ["compile", "lazy"])
def test_what_pytorch_rejects_is_rejected(function, way):
    def ours(i):
        if way == "compile":
            return rushlight.compile(function)(i)
        return function(rushlight.lazy.wrap(i)).cpu()

    assert error_of(ours, torch.arange(3)) == error_of(function, torch.arange(3))


@pytest.mark.filterwarnings("ignore::rushlight.Warning")
@pytest.mark.parametrize("function", [torch.Tensor.add_, lambda a, b: torch.neg(a, out=b)])
def test_a_write_may_not_overlap_another_argument_in_part(function):
    fast, x = rushlight.compile(function), torch.arange(4)
    check_call(fast, function, x[:2].clone(), x[2:].clone())
    assert error_of(fast, x[:2], x[1:3]) == error_of(function, x[:2], x[1:3])
    check_call(rushlight.compile(function, fullgraph=True), function, x[:2], x[2:])


@pytest.mark.filterwarnings("ignore::rushlight.Warning")
@pytest.mark.usefixtures("gradients_on")
def test_a_gradient_that_pytorch_lacks_in_16_bits_raises():
    y = rushlight.compile(torch.special.i1)(torch.ones((), dtype=torch.bfloat16).requires_grad_())
    with pytest.raises(NotImplementedError, match="BFloat16"):
        y.backward()


def test_an_elementwise_operator_may_write_over_its_operand():
    check_native(lambda x: torch.add(x, x, out=x), torch.randn(3))


@pytest.mark.filterwarnings("ignore::rushlight.Warning")
@pytest.mark.parametrize("operator", ["batch_norm", "instance_norm"])
def test_running_statistics_move_when_a_norm_is_left_to_pytorch(operator):
    def function(x, mean, variance):
        return getattr(F, operator)(x, mean, variance, None, None, True)

    fast = rushlight.compile(function, exclude=f"aten::{operator}")
    for _ in range(2):
        check_call(fast, function, torch.randn(4, 3, 5), torch.zeros(3), torch.ones(3))


def test_batch_norm_trains_natively_with_16_bit_parameters():
    x, arguments = torch.randn(8, 3).bfloat16(), [torch.rand(3).bfloat16() for _ in range(4)]
    actual = rushlight.compile(F.batch_norm, fullgraph=True)(x, *arguments, True)
    expected = F.batch_norm(x.float(), *(each.float() for each in arguments), True)
    assert_close(actual, expected, check_dtype=False)


@pytest.mark.parametrize("mode", ["trunc", "floor"])
def test_a_16_bit_quotient_by_one_number_is_not_rounded_before_it_is_cut(mode):
    def function(x, y):
        return x.div(y, rounding_mode=mode), x.div(0.1, rounding_mode=mode), x // 0.3

    x, y = torch.linspace(-9, 9, 999).bfloat16(), torch.tensor(0.7).bfloat16()
    assert_equal(rushlight.compile(function, fullgraph=True)(x, y), function(x, y))


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
@as_in_eager(fullgraph=False)
def test_evenly_spaced_integers_start_from_an_integer_if_an_end_is_a_tensor(compile, dtype):
    fast = compile(lambda end: torch.linspace(4.3, end, 50, dtype=dtype))
    yield [fast(torch.tensor(end)) for end in (0, 9)]


@as_in_eager
def test_a_cosine_whose_gradient_cancels_in_16_bits_or_whose_norm_is_clamped(compile):
    x = torch.tensor(-5.125, dtype=torch.bfloat16, requires_grad=True)
    y = compile(F.cosine_similarity)(x, x.detach() - 1, dim=0)
    yield y, torch.autograd.grad(y, x, y.new_tensor(1.54))
    x = torch.tensor([[0.0, 0], [0.1, 0.2], [3, 4]], requires_grad=True)
    y = compile(F.cosine_similarity)(x, torch.randn(2), eps=0.5)
    yield y, torch.autograd.grad(y.sum(), x)


@as_in_eager
def test_the_gradient_of_nearest_pixels_ignores_the_scale_of_a_side_that_doubles(compile):
    x = torch.randn(1, 2, 54, 5, requires_grad=True)
    for image, scale in [(x, (2.015, 9.0)), (x[..., 0], 2.015)]:
        y = compile(F.interpolate)(image, scale_factor=scale)
        yield y, torch.autograd.grad(y, x, torch.randn(y.shape))


@pytest.mark.parametrize("test", ["eq_", "lt_", "logical_and_"])
@as_in_eager(fullgraph=False)
def test_a_comparison_in_place_keeps_its_place_in_autograd(compile, test):
    x = torch.randn(3, requires_grad=True)
    y = compile(lambda x: getattr(x * 2, test)(x))(x)
    yield y, torch.autograd.grad(y.sum(), x, allow_unused=True)


@pytest.mark.usefixtures("gradients_on")
def test_an_embedding_that_is_scaled_by_frequency_has_its_true_second_derivative():
    """Eager's leaves the scale out."""
    table, index = torch.randn(4, 3, requires_grad=True), torch.tensor([1, 1, 3, 1, 0])

    def spelt_out(table):
        rows = table[index]
        return rows.detach() + (rows - rows.detach()) / index.bincount()[index, None]

    def derivatives(look_up):
        (first,) = torch.autograd.grad((look_up(table) ** 3).sum(), table, create_graph=True)
        return first, torch.autograd.grad((first * first).sum(), table)

    fast = rushlight.compile(lambda table: F.embedding(index, table, scale_grad_by_freq=True))
    assert_close(derivatives(fast), derivatives(spelt_out))
