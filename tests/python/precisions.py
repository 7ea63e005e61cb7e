"""What the tests of precisions share: every way into the compiler, and rounding done by hand."""

import copy

import torch
from torch import nn

import rushlight
from engines import through_file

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
