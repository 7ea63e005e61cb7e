"""Small inputs that compilers tend to get wrong, on lazy tensors."""

import math

import pytest
import torch
from torch import nn

from checks import count
from rushlight.lazy import is_lazy, sync, wrap

pytestmark = pytest.mark.usefixtures("native_training")

NAN, INF = math.nan, math.inf


def shift(x):
    x[1:] = x[:-1].clone()
    return x[:, -1]


def write_to_a_quotient(x):
    y = x / 1.0
    y += 1
    return x


def logs(x):
    y = x.log()
    x.log_()
    return torch.cat([x, y])


def wrap_and_widen(x):
    x = x.to(torch.uint8)
    return (x + x).to(torch.int16)


CASES = {
    "shift": (shift, [[n] * 5000 for n in (1, 2, 3)], [1, 1, 2]),
    "quotient": (write_to_a_quotient, [3.0], [3]),
    "logs": (logs, [3.0], [math.log(3)] * 2),
    "flat argmax": (lambda x: x.t().argmax(), [[0, 9, 1], [2, 3, 4]], 2),
    "argmax of nan": (torch.argmax, [NAN, 4.6], 0),
    "times zero": (lambda x: x * 0, [INF, NAN], [NAN, NAN]),
    "beta of zero": (lambda x: torch.addmm(x * NAN, x, x, beta=0)[0], [[3.0]], [9]),
    "wrapping": (wrap_and_widen, [128], [0]),
    "real floor": (lambda x: x[0] // x[1], [1.0, 0.1], 9),
    "integer floor": (lambda x: x // 3, [-7, 7], [-3, 2]),
    "empty cat": (lambda x: torch.cat([x.new_empty(0), x], -2)[0, 0, 0], [[[[5.0]]]], [5]),
    "slices": (lambda x: torch.cat([x[3:4] * 1, x[2:3] * 1]), [0, 1, 2, 3], [3, 2]),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("is_pending", [False, True])
def test_a_case_gives_the_right_values_each_time(name, is_pending):
    function, given, expected = CASES[name]
    for _ in range(2):
        x = wrap(torch.tensor(given)) + 0
        if not is_pending:
            sync()
        result = function(x)
        assert is_lazy(result)
        assert result.tolist() == pytest.approx(expected, nan_ok=True)


def test_one_tensor_used_twice_does_not_tie_the_operands():
    ones, zeros = wrap(torch.ones(3)), wrap(torch.zeros(3))
    assert [(ones - other).tolist() for other in (ones, zeros)] == [[0] * 3, [1] * 3]


def test_an_index_past_an_embedding_raises_and_the_next_call_works():
    table = wrap(nn.Embedding(3, 2))
    with pytest.raises(IndexError):
        table(torch.tensor([3])).cpu()
    assert (table(torch.tensor([2])) * 1).tolist() == table.weight[2:].tolist()


class Double(nn.Module):
    def forward(self, x):
        return 2 * x


def test_hooks_see_and_change_values_and_gradients():
    module, seen = Double(), []
    module.register_forward_hook(lambda _m, _x, y: 2 * y)
    module.register_full_backward_hook(lambda _m, inner, outer: seen.extend((*inner, *outer)))
    x = wrap(torch.tensor(1.0, requires_grad=True))
    loss = 2 * module(x)
    loss.backward()
    assert [t.item() for t in (loss, *seen)] == [8, 8, 2]


def test_adding_and_removing_a_hook_stops_compiling():
    module, x, compiles = Double(), wrap(torch.ones(())), []
    for amount in range(20):
        with module.register_forward_pre_hook(lambda _m, given, n=amount: given[0] + n):
            assert module(x).item() == 2 + 2 * amount
        assert module(x).item() == 2
        compiles.append(count("compiles"))
    assert compiles[0] == compiles[-1]
