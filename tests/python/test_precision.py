"""What `precision=` narrows, and how, through every way into the compiler."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import models
import rushlight
from bench.precision import least_cosines
from checks import count, falls_back
from engines import through_file
from precisions import (
    DTYPES,
    ERROR_MAX,
    WAYS,
    Beside,
    Language,
    Spelt,
    assert_rounds,
    each_own_way,
    each_precision,
    each_way,
    error,
    exact_rows,
    program_text,
    rounded,
    stored,
    weight_dtypes,
    with_rounded,
)
from rushlight import _native


@each_precision
@each_way
@pytest.mark.usefixtures("_fresh_dynamo")
def test_weights_are_rounded_alike_in_every_way(way, precision):
    model = Beside()
    fast = way(model, exact_rows(5, 32), precision=precision)
    assert_rounds(fast, model, precision, "blocks.0.0", "blocks.1.0", "head")


@pytest.mark.parametrize("precision", DTYPES)
def test_a_dtype_names_a_precision(precision):
    model, x = Beside(), torch.randn(3, 32)
    by_name, by_dtype = (
        rushlight.compile(model, precision=each)(x) for each in (precision, DTYPES[precision])
    )
    assert torch.equal(by_name, by_dtype)
    assert error(by_name, model(x)) < ERROR_MAX[precision]


def test_explain_names_the_precision():
    model, x = Beside(), torch.randn(3, 32)
    fast, batched = (way(model, precision="int8") for way in (rushlight.compile, rushlight.batch))
    fast(x)
    batched(rushlight.BatchTensor([x, x]))
    assert "live weights in int8: 1 graph" in rushlight.explain(fast)
    assert " in int8: 1 graph" in rushlight.explain(batched)


@each_way
@pytest.mark.usefixtures("_fresh_dynamo")
def test_layer_norm_of_large_values_does_not_overflow_in_fp16(way):
    fast = way(nn.LayerNorm(2), torch.tensor([[1.0, 2.0]]), precision="fp16")
    for sign in (1, -1):
        x = sign * torch.tensor([[300.0, -300.0]])
        torch.testing.assert_close(fast(x), sign * torch.tensor([[1.0, -1.0]]))


@each_own_way
def test_sums_and_activations_may_pass_the_range_of_fp16(way):
    model = nn.Sequential(nn.Linear(64, 16), nn.Linear(16, 16), nn.LayerNorm(16))
    model[0].weight.abs_().mul_(100)
    x = 1000 * torch.rand(4, 64)
    assert model[0](x).min() > torch.finfo(torch.float16).max
    assert error(way(model, x, precision="fp16")(x), model(x)) < ERROR_MAX["fp16"]


class Masked(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.project = nn.Linear(16, 48)
        self.register_buffer("mask", torch.full((12, 12), hidden).triu(1))
        self.mask[3] = hidden  # which is uniform only while the constant is finite

    def forward(self, x):
        q, k, v = self.project(x).chunk(3, -1)
        mask = self.mask[torch.arange(12)]
        return ((q @ k.T) / 4 + mask).softmax(-1) @ v + F.scaled_dot_product_attention(
            q[None], k[None], v[None], mask
        )[0]


@each_precision
@pytest.mark.parametrize("hidden", [-1e9, torch.finfo(torch.float32).min])
@each_own_way
def test_large_mask_constants_stay_in_fp32(way, precision, hidden):
    model, x = Masked(hidden), torch.randn(12, 16)
    assert error(way(model, x, precision=precision)(x), model(x)) < ERROR_MAX[precision]


@each_own_way
def test_an_outlier_under_int8_harms_only_its_own_row_or_channel(way):
    model, x = nn.Linear(64, 16, bias=False), torch.randn(6, 64)
    model.weight[0, 5], x[0, 9] = 1e4, 1e6
    actual, expected = way(model, x, precision="int8")(x), model(x)
    assert error(actual[1:, 1:], expected[1:, 1:]) < ERROR_MAX["int8"]
    assert error(actual[0, 1:], expected[0, 1:]) < ERROR_MAX["int8"]
    assert error(actual[1:, 0], expected[1:, 0]) < ERROR_MAX["int8"]


def vocabulary_head():
    """As in GPT-2's, a few terms are alike in all channels, and have very large activations."""
    head, x = nn.Linear(256, 4096, bias=False), torch.randn(5, 256)
    head.weight[:, [3, 100, 255]] = 0.05 + 1e-4 * torch.randn(4096, 3)
    x[:, [3, 100, 255]] += 300
    return head, x


def centred(scores):
    return scores - scores.mean(-1, keepdim=True)


@pytest.mark.parametrize("precision", ["bf16", "int8"])
@each_own_way
def test_outliers_that_move_all_of_a_vocabularys_scores_do_not_swamp_them(way, precision):
    head, x = vocabulary_head()
    fast = way(head, x, precision=precision)
    for rows in (x, x.flip(0)):
        assert error(centred(fast(rows)), centred(head(rows))) < ERROR_MAX[precision] / 2


def test_a_vocabulary_keeps_its_exact_terms_in_a_loop_and_in_its_file():
    head, x = vocabulary_head()

    def total(rows):
        scores = rows.new_zeros(4096)
        for row in rows:
            scores = scores + head(row + scores[:256].sin() / 100)
        return centred(scores)

    xs, expected = rushlight.BatchTensor([x, x[:2]]), torch.stack([total(x), total(x[:2])])
    live = rushlight.batch(total, precision="int8", fullgraph=True)
    engine = rushlight.lower(rushlight.trace(rushlight.batch(total), xs), precision="int8")
    for fast in (live, through_file(engine), rushlight.lower(engine, precision="int8")):
        assert error(torch.stack(fast(xs).unbind()), expected) < ERROR_MAX["int8"]
    sizes = {name.rpartition(".")[2]: t.nbytes // 4096 for name, t in stored(engine).items()}
    assert sizes == {"weight": 256, "scale": 4, "exact": 7 * 4}


@pytest.mark.parametrize("name", ["live", "frozen"])
@pytest.mark.usefixtures("native_training")
def test_gradients_pass_through_a_vocabularys_exact_terms(name):
    head, x, seed = nn.Linear(256, 4096), torch.randn(5, 256).requires_grad_(), torch.randn(5, 4096)
    (actual,) = torch.autograd.grad(WAYS[name](head, x, precision="int8")(x), x, seed)
    assert error(actual, seed @ head.weight.detach()) < ERROR_MAX["int8"] / 2


@each_own_way
def test_rows_and_channels_of_zeros_under_int8_give_the_bias(way):
    model, x = nn.Linear(64, 16), torch.randn(6, 64)
    model.weight[2], x[4] = 0, 0
    actual = way(model, x, precision="int8")(x)
    assert torch.equal(actual[4], model.bias)
    assert torch.equal(actual[:, 2], model.bias[2].expand(6))


@pytest.mark.parametrize("size", [1e-30, 1e30])
@each_own_way
def test_int8_keeps_its_accuracy_at_any_scale(way, size):
    model, x = nn.Linear(64, 16, bias=False), torch.randn(6, 64) / size
    model.weight.mul_(size)
    assert error(way(model, x, precision="int8")(x), model(x)) < ERROR_MAX["int8"]


@each_precision
@pytest.mark.parametrize("odd", [math.nan, math.inf, -math.inf])
@each_own_way
def test_what_is_not_finite_shows_and_does_not_spread(way, precision, odd):
    model, x = nn.Linear(64, 16), torch.randn(6, 64)
    model.weight[3, 7] = x[2, 11] = odd
    actual, expected = way(model, x, precision=precision)(x), model(x)
    finite = expected.isfinite()
    assert torch.equal(actual.isfinite(), finite)
    assert error(actual[finite], expected[finite]) < ERROR_MAX[precision]


def test_a_stored_weight_that_fp16_cannot_hold_stays_in_fp32():
    model, x = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16)), torch.randn(3, 16)
    model[0].weight[0, 0] = 1e6
    engine = WAYS["lowered"](model, x, precision="fp16")
    assert error(engine(x), model(x)) < ERROR_MAX["fp16"]
    tensors = stored(engine)
    assert (tensors["0.weight"].dtype, tensors["1.weight"].dtype) == (torch.float32, torch.float16)


@each_own_way
def test_products_of_few_terms_stay_in_fp32(way):
    """Such as the angles of a rotary embedding, which bf16 would put off by whole turns."""
    model, positions = nn.Linear(1, 32, bias=False), torch.arange(4000.0, 4008).unsqueeze(1)
    fast = way(model, positions, precision="bf16")
    torch.testing.assert_close(fast(positions), model(positions))


SPELLINGS = {
    "columns": ((32, 24), lambda x, w: x @ w),
    "on the left": ((24, 32), lambda x, w: (w @ x.T).T),
    "by a vector": ((24, 32), lambda x, w: torch.mv(w, x[0])),
    "in slices": ((48, 32), lambda x, w: F.linear(x, w[:24]) * F.linear(x, w[24:])),
    "in part": ((24, 40), lambda x, w: F.linear(x, w[:, 8:])),
    "flattened": ((24, 2, 4, 4), lambda x, w: F.linear(x, w.flatten(1))),
    "of experts": ((3, 24, 32), lambda x, w: F.linear(x, w[0]) + F.linear(x, w[2])),
    "in a batch": ((3, 32, 24), lambda x, w: x @ w),
    "expanded": ((32, 24), lambda x, w: torch.bmm(x.view(2, 4, 32), w.expand(2, 32, 24))),
    "by einsum": ((4, 32, 6), lambda x, w: torch.einsum("rd,hde->rhe", x, w)),
    "in a conv1d": ((6, 8, 3), lambda x, w: F.conv1d(x[None], w, padding=1)),
    "in a conv2d": ((6, 4, 3, 3), lambda x, w: F.conv2d(x.view(1, 8, 4, 8), w, groups=2)),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("precision", ["bf16", "int8"])
def test_a_weight_is_narrowed_however_it_reaches_its_product(spelling, precision):
    model, x = Spelt(*SPELLINGS[spelling]), torch.randn(8, 32)
    engine = WAYS["loaded"](model, x, precision=precision)
    assert 1e-4 < error(engine(x), model(x)) < ERROR_MAX[precision]
    assert error(WAYS["live"](model, x, precision=precision)(x), engine(x)) < 1e-5
    tensors = stored(engine)
    assert tensors.pop("weight").dtype == DTYPES[precision]
    assert list(tensors) == (["weight.scale"] if precision == "int8" else [])


@each_own_way
def test_a_weight_that_is_computed_is_narrowed_once_it_has_been(way):
    model = nn.utils.parametrizations.weight_norm(nn.Linear(32, 8))
    x = exact_rows(5, 32)
    expected = F.linear(x, rounded(model.weight, "fp16"), model.bias)
    assert error(way(model, x, precision="fp16")(x), expected) < 2e-5 < error(model(x), expected)


def test_a_matrix_that_is_an_argument_is_narrowed_and_attention_is_not():
    x, w = exact_rows(5, 32), torch.randn(8, 32)
    fast = rushlight.compile(F.linear, precision="int8")
    assert error(fast(x, w), F.linear(x, rounded(w, "int8"))) < 2e-6
    q, k = torch.randn(2, 2, 16, 16)
    torch.testing.assert_close(rushlight.compile(torch.matmul, precision="int8")(q, k), q @ k)


@each_precision
@each_own_way
def test_a_table_is_rounded_by_row_unless_it_is_a_buffer_or_tiny(way, precision):
    class Tables(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(20, 16, padding_idx=0)
            self.types = nn.Embedding(2, 16)
            self.register_buffer("angles", torch.randn(20, 16))

        def forward(self, tokens):
            return torch.cat([self.table(tokens), self.types(tokens % 2), self.angles[tokens]], -1)

    model, tokens = Tables(), torch.arange(20)
    expected = with_rounded(model, precision, "table")(tokens)
    assert torch.equal(way(model, tokens, precision=precision)(tokens), expected)


@each_precision
def test_every_write_to_a_live_weight_is_seen(precision):
    model = Beside()
    live, batched = (WAYS[name](model, None, precision=precision) for name in ("live", "batched"))
    for _ in range(3):
        model.head.weight.data.normal_()  # which moves no version
        for fast in (live, batched):
            assert_rounds(fast, model, precision, "blocks.0.0", "blocks.1.0", "head")
    assert count("compiles") == 2


@pytest.mark.parametrize(
    ("dtype", "precision"), [(torch.float32, "int8"), (torch.bfloat16, "fp32")]
)
def test_the_graphs_of_a_frozen_model_share_its_converted_weights(dtype, precision):
    model = nn.Linear(512, 512, dtype=dtype)
    fast = rushlight.compile(model, freeze=True, dynamic=False, precision=precision)
    fast(torch.randn(1, 512, dtype=dtype))
    before = _native.bytes_in_use()
    for rows in (2, 3, 4, 5):
        fast(torch.randn(rows, 512, dtype=dtype))
    assert count("compiles") == 5
    assert _native.bytes_in_use() - before < 2 * 512 * 512


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.up, self.down = (nn.Linear(16, 16) for _ in range(3))

    def forward(self, x):
        state = x.new_zeros(16)
        for row in x:
            state = self.cell(state + row).tanh()
            state = self.up(state) if row[0] > 0 else self.down(state)
        return state


@each_precision
def test_weights_are_narrowed_in_loops_and_branches(precision):
    model, examples = Recurrent(), [torch.randn(length, 16) for length in (3, 5, 2)]
    xs, expected = rushlight.BatchTensor(examples), torch.stack(list(map(model, examples)))
    batched = rushlight.batch(model, precision=precision, fullgraph=True)
    actual = torch.stack(batched(xs).unbind())
    assert 1e-5 < error(actual, expected) < ERROR_MAX[precision]

    traced = rushlight.trace(rushlight.batch(model), xs)
    engine = through_file(rushlight.lower(traced, precision=precision))
    assert error(torch.stack(engine(xs).unbind()), actual) < 1e-5
    weights = {t.dtype for name, t in stored(engine).items() if t.numel() > 16}
    assert weights == {DTYPES[precision]}


def test_a_live_weight_is_converted_ahead_of_its_loop():
    batched = rushlight.batch(Recurrent(), precision="int8", fullgraph=True)
    batched(rushlight.BatchTensor([torch.randn(length, 16) for length in (3, 5)]))
    text = batched.__call__._cache.entries[0].executable.blueprint.graph.to_text(True)
    conversions = [line for line in text.splitlines() if "= round(" in line]
    assert len(conversions) == 3
    assert not any(line.startswith(" ") for line in conversions)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_host_nodes_and_hooks_see_the_models_dtypes(dtype):
    model = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16), nn.Linear(16, 4))
    model, x, seen = model.to(dtype), torch.randn(4, 16, dtype=dtype), []
    model[2].register_forward_hook(lambda _, args, out: seen.append((args[0].dtype, out.dtype)))
    fast = rushlight.compile(model, precision="int8", exclude=[torch.ops.aten.tanh])
    with falls_back("excluded"):
        fast(x)
    assert 1e-4 < error(fast(x), model(x)) < ERROR_MAX["int8"]
    assert seen == [(dtype, dtype)] * 3
    assert weight_dtypes(program_text(fast)) == ["i8"] * 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_python_reads_the_values_that_the_precision_gives(dtype):
    first, second = nn.Linear(16, 16, dtype=dtype), nn.Linear(16, 16, dtype=dtype)

    def function(x):
        y = first(x)
        if y.sum() == 0:
            return y
        y = second(y)
        return y * y[0].tolist()[0] + y.max().item()

    fast, x = rushlight.compile(function, precision="int8", fullgraph=True), torch.randn(4, 16)
    assert error(fast(x.to(dtype)), function(x.to(dtype))) < 2 * ERROR_MAX["int8"]


@each_precision
@pytest.mark.parametrize("name", ["live", "batched"])
@pytest.mark.usefixtures("native_training")
def test_gradients_are_those_of_fp32_at_the_narrow_activations(name, precision):
    model, tokens, seed = Language(), torch.randint(96, (12,)), torch.randn(12, 96)
    for layer in model.layers:
        layer.bias.data.add_(3)  # so that no rounding changes the side of a relu
    weights = list(model.parameters())
    # So small that fp16 would hold none of them.
    expected = torch.autograd.grad(model(tokens), weights, seed * 1e-12)
    fast = WAYS[name](model, tokens, precision=precision)
    actual = torch.autograd.grad(fast(tokens), weights, seed * 1e-12)
    assert max(map(error, actual, expected)) < ERROR_MAX[precision]


@each_precision
@pytest.mark.parametrize("name", ["frozen", "loaded"])
@pytest.mark.usefixtures("native_training")
def test_an_input_gets_its_gradient_through_narrow_constants(name, precision):
    model, x, seed = nn.Linear(32, 8), torch.randn(5, 32, requires_grad=True), torch.randn(5, 8)
    (actual,) = torch.autograd.grad(WAYS[name](model, x, precision=precision)(x), x, seed)
    assert error(actual, seed @ rounded(model.weight.detach(), precision)) < 1e-6


def test_minilm_keeps_its_embeddings():
    cosines = least_cosines(models.MINILM)
    assert 0.999 < cosines["bf16"] < cosines["fp16"] < 1
    assert 0.99 < cosines["int8"] < cosines["bf16"]
