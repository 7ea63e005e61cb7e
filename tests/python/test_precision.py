"""`precision=` and `keep_fp32=`, through every way into the compiler."""

import copy
import io
import math
import pickle

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

import models
import rushlight
from bench.precision import least_cosines
from checks import count, falls_back
from engines import quietly, through_file, through_pickle
from precisions import (
    DTYPES,
    ERROR_MAX,
    NARROW,
    OWN_WAYS,
    WAYS,
    Language,
    error,
    exact_rows,
    rounded,
    with_rounded,
)
from rushlight import _native
from rushlight._compile import cache_of

each_precision = pytest.mark.parametrize("precision", NARROW)


@pytest.fixture(params=WAYS)
def way(request):
    if "backend" in request.param:
        request.getfixturevalue("_fresh_dynamo")
    return WAYS[request.param]


@pytest.fixture(params=OWN_WAYS)
def own_way(request):
    return WAYS[request.param]


def program_text(fast):
    return "\n".join(leg.program.to_text() for leg in cache_of(fast).entries[0].recording.legs)


def weight_dtypes(text):
    """Those of the second operands of a printed graph's products."""
    types, found = {}, []
    for line in text.splitlines():
        label, _, rest = line.strip().partition(" = ")
        if rest.startswith(("matmul(", "conv(")):
            found.append(types[rest.partition(", ")[2].partition(")")[0].partition(";")[0]])
        declared = rest.partition(" ")[2] if rest.startswith(("input", "constant")) else rest
        types[label] = declared.rpartition(" : ")[2].partition("[")[0]
    return found


def stored(engine):
    file = io.BytesIO()
    engine.save(file)
    return safetensors.torch.load(file.getvalue())


class Beside(nn.Module):
    """Each layer's rounding shows in columns of its own."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(32, 8), nn.Identity()) for _ in range(2)
        )
        self.head = Head(32, 8)

    def forward(self, x):
        return torch.cat([*(block(x) for block in self.blocks), self.head(x)], -1)


class Head(nn.Linear):
    pass


def assert_rounds(fast, model, precision, *names):
    """Exactly these layers are narrowed, and as the manual says."""
    expected = with_rounded(model, precision, *names)
    for _ in range(2):
        x = exact_rows(5, 32)
        assert error(fast(x), expected(x)) < 2e-6
        assert not names or error(fast(x), model(x)) > 2e-5


@each_precision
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


def test_layer_norm_of_large_values_does_not_overflow_in_fp16(way):
    fast = way(nn.LayerNorm(2), torch.tensor([[1.0, 2.0]]), precision="fp16")
    for sign in (1, -1):
        x = sign * torch.tensor([[300.0, -300.0]])
        torch.testing.assert_close(fast(x), sign * torch.tensor([[1.0, -1.0]]))


def test_sums_and_activations_may_pass_the_range_of_fp16(own_way):
    model = nn.Sequential(nn.Linear(64, 16), nn.Linear(16, 16), nn.LayerNorm(16))
    model[0].weight.abs_().mul_(100)
    x = 1000 * torch.rand(4, 64)
    assert model[0](x).min() > torch.finfo(torch.float16).max
    assert error(own_way(model, x, precision="fp16")(x), model(x)) < ERROR_MAX["fp16"]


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
def test_large_mask_constants_stay_in_fp32(own_way, precision, hidden):
    model, x = Masked(hidden), torch.randn(12, 16)
    assert error(own_way(model, x, precision=precision)(x), model(x)) < ERROR_MAX[precision]


def test_an_outlier_under_int8_harms_only_its_own_row_or_channel(own_way):
    model, x = nn.Linear(64, 16, bias=False), torch.randn(6, 64)
    model.weight[0, 5], x[0, 9] = 1e4, 1e6
    actual, expected = own_way(model, x, precision="int8")(x), model(x)
    assert error(actual[1:, 1:], expected[1:, 1:]) < ERROR_MAX["int8"]
    assert error(actual[0, 1:], expected[0, 1:]) < ERROR_MAX["int8"]
    assert error(actual[1:, 0], expected[1:, 0]) < ERROR_MAX["int8"]


def test_rows_and_channels_of_zeros_under_int8_give_the_bias(own_way):
    model, x = nn.Linear(64, 16), torch.randn(6, 64)
    model.weight[2], x[4] = 0, 0
    actual = own_way(model, x, precision="int8")(x)
    assert torch.equal(actual[4], model.bias)
    assert torch.equal(actual[:, 2], model.bias[2].expand(6))


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_int8_keeps_its_accuracy_at_any_scale(own_way, size):
    model, x = nn.Linear(64, 16, bias=False), torch.randn(6, 64) / size
    model.weight.mul_(size)
    assert error(own_way(model, x, precision="int8")(x), model(x)) < ERROR_MAX["int8"]


@each_precision
@pytest.mark.parametrize("odd", [math.nan, math.inf, -math.inf])
def test_what_is_not_finite_shows_and_does_not_spread(own_way, precision, odd):
    model, x = nn.Linear(64, 16), torch.randn(6, 64)
    model.weight[3, 7] = x[2, 11] = odd
    actual, expected = own_way(model, x, precision=precision)(x), model(x)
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


def test_products_of_few_terms_stay_in_fp32(own_way):
    """Such as the angles of a rotary embedding, which bf16 would put off by whole turns."""
    model, positions = nn.Linear(1, 32, bias=False), torch.arange(4000.0, 4008).unsqueeze(1)
    fast = own_way(model, positions, precision="bf16")
    torch.testing.assert_close(fast(positions), model(positions))


class Spelt(nn.Module):
    """A weight that reaches its product in some other way than a linear layer's."""

    def __init__(self, shape, product):
        super().__init__()
        self.weight, self.product = nn.Parameter(torch.randn(shape)), product

    def forward(self, x):
        return self.product(x, self.weight)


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


def test_a_weight_that_is_computed_is_narrowed_once_it_has_been(own_way):
    model = nn.utils.parametrizations.weight_norm(nn.Linear(32, 8))
    x = exact_rows(5, 32)
    expected = F.linear(x, rounded(model.weight, "fp16"), model.bias)
    assert (
        error(own_way(model, x, precision="fp16")(x), expected) < 2e-5 < error(model(x), expected)
    )


def test_a_matrix_that_is_an_argument_is_narrowed_and_attention_is_not():
    x, w = exact_rows(5, 32), torch.randn(8, 32)
    fast = rushlight.compile(F.linear, precision="int8")
    assert error(fast(x, w), F.linear(x, rounded(w, "int8"))) < 2e-6
    q, k = torch.randn(2, 2, 16, 16)
    torch.testing.assert_close(rushlight.compile(torch.matmul, precision="int8")(q, k), q @ k)


@each_precision
def test_a_table_is_rounded_by_row_and_a_buffer_is_not(own_way, precision):
    class Tables(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(20, 16, padding_idx=0)
            self.register_buffer("angles", torch.randn(20, 16))

        def forward(self, tokens):
            return torch.cat([self.table(tokens), self.angles[tokens]], -1)

    model, tokens = Tables(), torch.arange(20)
    expected = with_rounded(model, precision, "table")(tokens)
    assert torch.equal(own_way(model, tokens, precision=precision)(tokens), expected)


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


@pytest.mark.parametrize(
    ("keep", "narrowed"),
    [
        (lambda _: "head", ["blocks.0.0", "blocks.1.0"]),
        (lambda _: ["head.weight", "blocks.1"], ["blocks.0.0"]),
        (lambda _: ["blocks.*.0"], ["head"]),
        (lambda _: ["blocks.0.1"], ["blocks.0.0", "blocks.1.0", "head"]),
        (lambda _: [Head], ["blocks.0.0", "blocks.1.0"]),
        (lambda _: nn.Sequential, ["head"]),
        (lambda model: model.blocks, ["head"]),
        (lambda model: [model], []),
    ],
)
def test_keep_fp32_takes_names_globs_classes_and_instances(own_way, keep, narrowed):
    model = Beside()
    fast = own_way(model, exact_rows(5, 32), precision="int8", keep_fp32=keep(model))
    assert_rounds(fast, model, "int8", *narrowed)


def test_every_way_keeps_a_module_that_it_is_given(way):
    model = Beside()
    fast = way(model, exact_rows(5, 32), precision="int8", keep_fp32=[model.blocks[0]])
    assert_rounds(fast, model, "int8", "blocks.1.0", "head")


def test_a_function_keeps_the_classes_that_it_reaches(own_way):
    model = Beside()
    fast = own_way(lambda x: model(x), exact_rows(5, 32), precision="int8", keep_fp32=[Head])  # noqa: PLW0108
    assert_rounds(fast, model, "int8", "blocks.0.0", "blocks.1.0")


@pytest.mark.parametrize("name", ["table", "head"])
def test_keeping_a_tied_weight_keeps_all_its_uses(own_way, name):
    model, tokens = Language(), torch.randint(96, (12,))
    fast = own_way(model, tokens, precision="int8", keep_fp32=[name, "layers"])
    assert error(fast(tokens), model(tokens)) < ERROR_MAX["fp32"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int4"}, "precision='int4' is none of"),
        ({"precision": torch.float64}, "precision=torch.float64 is none of"),
        ({"precision": ["bf16"]}, "is none of"),
        ({"keep_fp32": ["head"]}, "keep_fp32 needs a precision"),
        ({"precision": "int8", "keep_fp32": ["haed"]}, "no submodule or weight 'haed'.*'head'"),
        ({"precision": "int8", "keep_fp32": ["blocks.*.7"]}, "no submodule or weight"),
        ({"precision": "int8", "keep_fp32": [3]}, "keep_fp32 takes modules"),
        ({"precision": "int8", "keep_fp32": [nn.Linear(8, 8)]}, "this Linear is no part"),
    ],
)
def test_wrong_options_are_errors_at_once(own_way, options, message):
    with pytest.raises(rushlight.Error, match=message):
        own_way(Beside(), exact_rows(5, 32), **options)


@pytest.mark.usefixtures("_fresh_dynamo")
def test_names_and_classes_are_refused_where_they_are_not_known():
    model, x = Beside(), exact_rows(5, 32)
    with pytest.raises(rushlight.Error, match="a function has no submodule 'head'"):
        rushlight.compile(torch.sin, precision="int8", keep_fp32=["head"])
    with pytest.raises(Exception, match="takes only modules themselves"):
        WAYS["backend"](model, x, precision="int8", keep_fp32=["head"])(x)
    with pytest.raises(rushlight.Error, match="give their names"):
        rushlight.lower(WAYS["loaded"](model, x), precision="int8", keep_fp32=[Head])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_keeps_its_precision(duplicate):
    model = Beside()
    fast = rushlight.compile(model, precision="int8", keep_fp32=[model.head])
    assert_rounds(duplicate(fast), model, "int8", "blocks.0.0", "blocks.1.0")


@each_precision
def test_a_file_shrinks_and_holds_a_tied_weight_once(precision):
    model, tokens = Language(2000, 256), torch.randint(2000, (12,))
    traced, files = rushlight.trace(model, tokens), (io.BytesIO(), io.BytesIO())
    engine = rushlight.lower(traced, precision=precision)
    engine.save(files[0])
    traced.save(files[1])
    ratio = len(files[0].getvalue()) / len(files[1].getvalue())
    assert ratio < DTYPES[precision].itemsize / 4 + 0.01

    tensors = safetensors.torch.load(files[0].getvalue())
    matrices = ["layers.0.weight", "layers.1.weight", "table.weight"]
    assert sorted(n for n, t in tensors.items() if t.dtype != torch.float32) == matrices
    for name in matrices:
        held = tensors[name].float() * tensors.get(f"{name}.scale", 1)
        assert torch.equal(held, rounded(model.get_parameter(name), precision))
    for again in (through_file(engine), through_pickle(engine)):
        assert torch.equal(again(tokens), engine(tokens))


def test_an_engine_holds_only_its_narrow_weights():
    traced = rushlight.trace(nn.Linear(1024, 1024), torch.randn(1, 1024))
    before = _native.bytes_in_use()
    engine = rushlight.lower(traced, precision="int8")
    assert _native.bytes_in_use() - before < 2.5 * 1024 * 1024
    assert engine.input_specs[0].dtype == engine.output_specs[0].dtype == torch.float32


def test_a_weight_with_two_forms_is_stored_in_both():
    model = Spelt((24, 32), lambda x, w: F.linear(x, w).relu() @ w + w.sum(0))
    x = torch.randn(8, 32)
    engine = WAYS["loaded"](model, x, precision="int8")
    assert error(engine(x), model(x)) < ERROR_MAX["int8"]
    assert torch.equal(stored(engine)["weight"], model.weight)


def test_an_engine_can_be_narrowed_once():
    model, x = Beside(), exact_rows(5, 32)
    wide = WAYS["loaded"](model, x)
    wide.metadata["units"] = "eV"
    narrow = rushlight.lower(wide, precision="int8", keep_fp32=["head"])
    assert_rounds(narrow, model, "int8", "blocks.0.0", "blocks.1.0")
    assert_rounds(wide, model, "int8")
    assert narrow.metadata == {"units": "eV"}
    assert_rounds(
        rushlight.lower(narrow, precision="int8"), model, "int8", "blocks.0.0", "blocks.1.0", "head"
    )
    with pytest.raises(rushlight.Error, match="in int8 already"):
        rushlight.lower(narrow, precision="bf16")


def test_a_split_is_lowered_at_a_precision():
    model, x = Beside(), exact_rows(5, 32)
    parts = rushlight.split(rushlight.trace(model, x), exclude=[torch.ops.aten.cat])
    engine = quietly(rushlight.lower, parts, precision="int8", keep_fp32=["blocks.1"])
    assert_rounds(engine, model, "int8", "blocks.0.0", "head")


def transformer_layer():
    return nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, batch_first=True).eval()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_fp32_computes_a_16_bit_model_in_fp32(own_way, dtype):
    model, x = transformer_layer().to(dtype), torch.randn(2, 9, 32).to(dtype)
    expected = copy.deepcopy(model).float()(x.float())
    actual = own_way(model, x, precision="fp32")(x)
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


def test_the_report_ranks_layers_by_the_error_that_each_causes():
    model, tokens = Language(), torch.randint(96, (12,))
    model.layers[1].weight[:, 0] = 30  # which leaves the rest of each row few steps
    model.table.weight[:, 0] = model.layers[0].weight[0] = model.layers[0].bias[0] = 0
    report = rushlight.precision_report(model, tokens, precision="int8")
    assert report.worst() == ["layers.1"]
    assert sorted(report.layers) == ["layers.0", "layers.1", "table"]
    assert list(report.layers.values()) == sorted(report.layers.values(), reverse=True)
    assert f"{report.layers['layers.1']:.2e}  layers.1" in str(report)

    def error_with(kept):
        fast = rushlight.compile(model, precision="int8", keep_fp32=kept)
        return error(fast(tokens), model(tokens))

    assert report.error == pytest.approx(error_with([]), rel=0.01)
    assert report.layers["layers.0"] == pytest.approx(error_with(["table", "layers.1"]), rel=0.01)
    assert error_with(report.worst()) < report.error / 3

    rest = rushlight.precision_report(model, tokens, precision="int8", keep_fp32=report.worst())
    assert sorted(rest.layers) == ["layers.0", "table"]
    assert rest.error == pytest.approx(error_with(report.worst()), rel=0.01)


def test_the_report_leaves_the_model_alone_and_draws_alike_in_each_run():
    model = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 4))
    x, before, state = torch.randn(8, 16), copy.deepcopy(model.state_dict()), torch.get_rng_state()
    report = rushlight.precision_report(model, {"input": x}, precision=torch.float16)
    assert 0 < report.error < ERROR_MAX["fp16"]
    assert sorted(report.layers) == ["0", "3"]
    torch.testing.assert_close(model.state_dict(), before)
    assert torch.equal(torch.get_rng_state(), state)


def test_the_report_blames_the_layer_that_overflows():
    model, x = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 4)), torch.randn(8, 16)
    model[1].weight[0, 0] = 1e6
    report = rushlight.precision_report(model, x, precision="fp16")
    assert (report.worst(), report.error) == (["1"], math.inf)


def test_minilm_keeps_its_embeddings():
    cosines = least_cosines(models.MINILM)
    assert 0.999 < cosines["bf16"] < cosines["fp16"] < 1
    assert 0.99 < cosines["int8"] < cosines["bf16"]
