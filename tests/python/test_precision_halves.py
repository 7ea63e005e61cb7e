"""Models that are in bf16 or fp16 already, or under autocast."""

import copy

import pytest
import torch
from torch import nn

import rushlight
from precisions import (
    ERROR_MAX,
    each_own_way,
    error,
    program_text,
    weight_dtypes,
)


def transformer_layer():
    return nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, batch_first=True).eval()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@each_own_way
def test_fp32_computes_a_16_bit_model_in_fp32(way, dtype):
    model, x = transformer_layer().to(dtype), torch.randn(2, 9, 32).to(dtype)
    expected = copy.deepcopy(model).float()(x.float())
    actual = way(model, x, precision="fp32")(x)
    assert actual.dtype == dtype
    assert (actual == expected.to(dtype)).float().mean() > 0.99
    assert (model(x) == expected.to(dtype)).float().mean() < 0.9


def test_a_16_bit_cache_is_not_widened_for_a_write():
    layer = nn.Linear(16, 16, dtype=torch.bfloat16)

    def remember(cache, x, position):
        cache.index_copy_(0, position, layer(x))
        cache[0] = 1

    cache, x = torch.zeros(50, 16, dtype=torch.bfloat16), torch.randn(1, 16).bfloat16()
    fast, expected = rushlight.compile(remember, precision="int8", fullgraph=True), cache.clone()
    for position in torch.tensor([[3], [7]]):
        fast(cache, x, position)
        remember(expected, x, position)
    assert error(cache, expected) < ERROR_MAX["int8"]
    assert "f32[50, 16]" not in program_text(fast)


def test_fp32_carries_a_16_bit_loops_state_in_fp32():
    def total(x):
        result = x.new_zeros(())
        for item in x:
            result = result + item
        return result

    xs = rushlight.BatchTensor([torch.ones(n, dtype=torch.bfloat16) for n in (512, 3)])
    assert torch.stack(rushlight.batch(total)(xs).unbind()).tolist() == [256, 3]
    assert torch.stack(rushlight.batch(total, precision="fp32")(xs).unbind()).tolist() == [512, 3]


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize(("dtype", "name"), [(torch.bfloat16, "bf16"), (torch.float16, "f16")])
def test_16_bit_weights_reach_their_products_as_they_are(dtype, name, freeze):
    model = nn.Sequential(nn.Conv1d(9, 9, 3, padding=1), transformer_layer()).to(dtype)
    x = torch.randn(2, 9, 32).to(dtype)
    fast = rushlight.compile(model, freeze=freeze, fullgraph=True)
    assert error(fast(x), model(x)) < 4 * torch.finfo(dtype).eps
    assert set(weight_dtypes(program_text(fast))) == {name}


@pytest.mark.parametrize("freeze", [False, True])
def test_autocast_reaches_the_narrow_kernels(freeze):
    model, x = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 8)), torch.randn(5, 32)
    fast = rushlight.compile(model, freeze=freeze, fullgraph=True)
    with torch.autocast("cpu"):
        assert error(fast(x), model(x)) < torch.finfo(torch.bfloat16).eps
    assert weight_dtypes(program_text(fast)) == ["bf16"] * 2


def test_fp32_activations_are_not_rounded_for_a_bf16_weight():
    x, w = torch.randn(5, 32), torch.randn(32, 8).bfloat16()
    fast = rushlight.compile(lambda x, w: x @ w.float())
    torch.testing.assert_close(fast(x, w), x @ w.float())
    assert weight_dtypes(program_text(fast)) == ["f32"]
