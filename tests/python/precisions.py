"""What the tests of precisions share: every way into the compiler, and rounding done by hand."""

import copy
import io

import pytest
import safetensors.torch
import torch
from torch import nn

import rushlight
from engines import through_file
from rushlight._compile import cache_of

NARROW = ["bf16", "fp16", "int8"]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "int8": torch.int8}
# Of a small network's output, relative to its norm.
ERROR_MAX = {"fp32": 1e-5, "bf16": 1e-2, "fp16": 2e-3, "int8": 3e-2}


def _live(model, _example, **options):
    return rushlight.compile(model, fullgraph=True, **options)


def _frozen(model, _example, **options):
    return rushlight.compile(model, fullgraph=True, freeze=True, **options)


def _backend(model, _example, **options):
    return torch.compile(model, backend="rushlight", options={"fullgraph": True, **options})


def _frozen_backend(model, example, **options):
    return _backend(model, example, freeze=True, **options)


def _lowered(model, example, **options):
    return rushlight.lower(rushlight.trace(model, example), fullgraph=True, **options)


def _loaded(model, example, **options):
    return through_file(_lowered(model, example, **options))


def _exported(model, example, **options):
    return rushlight.lower(torch.export.export(model, (example,)), fullgraph=True, **options)


def _batched(model, _example, **options):
    batched = rushlight.batch(model, fullgraph=True, **options)
    return lambda x: batched(rushlight.BatchTensor([x, x.flip(0)])).unbind()[0]


# Each takes a model, one example and options, and gives a function of one tensor.
WAYS = {
    "live": _live,
    "frozen": _frozen,
    "backend": _backend,
    "frozen backend": _frozen_backend,
    "lowered": _lowered,
    "loaded": _loaded,
    "exported": _exported,
    "batched": _batched,
}
OWN_WAYS = ["live", "frozen", "loaded", "batched"]  # which need no Dynamo

each_precision = pytest.mark.parametrize("precision", NARROW)
each_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
each_own_way = pytest.mark.parametrize("way", [WAYS[name] for name in OWN_WAYS], ids=OWN_WAYS)


def error(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def rounded(weight, precision):
    """As a precision holds it. Its first axis is the channels."""
    if precision != "int8":
        return weight.to(DTYPES[precision]).to(weight.dtype)
    scales = weight.abs().amax(tuple(range(1, weight.ndim)), keepdim=True) / 127
    return (weight / scales).round().nan_to_num() * scales


def with_rounded(model, precision, *names):
    """A copy, in which the weights of these layers are rounded."""
    model = copy.deepcopy(model)
    for name in names:
        weight = model.get_submodule(name).weight
        weight.copy_(rounded(weight, precision))
    return model


def exact_rows(count, width):
    """Integers from 0 to 255, with both in each row, which no precision's kernels need round."""
    rows = torch.randint(256, (count, width)).float()
    rows[:, 0], rows[:, 1] = 0, 255
    return rows


class Language(nn.Module):
    """Its table is also its head."""

    def __init__(self, entries=96, width=64):
        super().__init__()
        self.table = nn.Embedding(entries, width)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(2))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, entries, bias=False)
        self.head.weight = self.table.weight

    def forward(self, tokens):
        x = self.table(tokens)
        for layer in self.layers:
            x = x + layer(x).relu()
        return self.head(self.norm(x))


def program_text(fast):
    return "\n".join(leg.program.to_text() for leg in cache_of(fast).entries[0].recording.legs)


def weight_dtypes(text):
    """Those in which a printed graph's matmuls take their weights. A conv's depends on the CPU."""
    types, found = {}, []
    for line in text.splitlines():
        label, _, rest = line.strip().partition(" = ")
        if rest.startswith("matmul("):
            weights, _, narrowed_to = rest.partition(", ")[2].partition(")")[0].partition("; ")
            found.append(narrowed_to or types[weights])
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


class Spelt(nn.Module):
    """A weight that reaches its product in some other way than a linear layer's."""

    def __init__(self, shape, product):
        super().__init__()
        self.weight, self.product = nn.Parameter(torch.randn(shape)), product

    def forward(self, x):
        return self.product(x, self.weight)
