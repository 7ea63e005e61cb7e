"""The contestants of auto-batching. Each is handed the examples in the form that suits it best."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_sequence, pad_sequence

from bench import ragged
from bench.ort import create_session
from bench.peers import Eager, Peer, Runner, Rushlight, Setting
from bench.store import Store

NAME = "batching"
SENTENCES_PER_BUCKET = 8
SEQUENCES_PER_BUCKET = 16


def buckets(examples: Sequence[Tensor], size: int) -> tuple[list[list[Tensor]], Tensor]:
    """Groups of like length, and the index that puts their results back in order."""
    order = torch.tensor(list(map(len, examples))).argsort(stable=True)
    return [[examples[i] for i in part] for part in order.split(size)], order.argsort()


class Batched(Rushlight):
    """`rushlight.batch` on live weights, or if frozen, an engine that is lowered from it."""

    def __init__(self, setting: Setting, freeze: bool, part: slice = slice(None)) -> None:
        super().__init__(setting, freeze)
        self.part = part

    def compile(self, x: Any) -> Callable[[], Any]:
        import rushlight

        examples = rushlight.BatchTensor(x[self.part], dims=[a == 0 for a in range(x[0].ndim)])
        self.fast = rushlight.batch(self.model.get_submodule("single"), fullgraph=True)
        if not self.freeze:
            return partial(self.fast, examples)
        engine: Any = rushlight.lower(rushlight.trace(self.fast, examples[:4]), fullgraph=True)
        return partial(engine, examples)

    def output(self, result: Any) -> Tensor:
        return torch.as_tensor(result.data)

    def profile(self) -> str:
        return "" if self.freeze else super().profile()


class BuiltInLSTM(Eager):
    """`nn.LSTM` with the same weights, on a PackedSequence or else on padded buckets."""

    def __init__(self, setting: Setting, bucket_size: int | None) -> None:
        super().__init__(setting)
        self.bucket_size = bucket_size
        ours: Any = self.model.single
        self.lstm = nn.LSTM(ragged.WIDTH, ragged.WIDTH).eval()
        weights = (ours.w_x.T, ours.w_h.T, ours.bias, torch.zeros_like(ours.bias))
        self.lstm.load_state_dict(dict(zip(self.lstm.state_dict(), weights, strict=True)))

    def compile(self, x: Any) -> Callable[[], Any]:
        if self.bucket_size is None:
            packed = pack_sequence(x, enforce_sorted=False)
            return lambda: self.lstm(packed)[1][0][0]
        groups, restore = buckets(x, self.bucket_size)
        padded = [pad_sequence(group) for group in groups]
        ends = [(torch.tensor(list(map(len, g))) - 1, torch.arange(len(g))) for g in groups]

        def call() -> Tensor:
            states = [self.lstm(data)[0][end] for data, end in zip(padded, ends, strict=True)]
            return torch.cat(states)[restore]

        return call


class ShrinkingLSTM(Eager):
    """By hand: one matmul for all the inputs, and then steps over the sequences that are left."""

    def compile(self, x: Any) -> Callable[[], Any]:
        ours: Any = self.model.single
        packed = pack_sequence(x, enforce_sorted=False)
        counts = packed.batch_sizes.tolist()

        def call() -> Any:
            h, c = torch.zeros(2, len(x), ragged.WIDTH)
            for inputs in torch.addmm(ours.bias, packed.data, ours.w_x).split(counts):
                left = len(inputs)
                h[:left], c = ragged.lstm_step(inputs.addmm_(h[:left], ours.w_h), c[:left])
            return h[packed.unsorted_indices]

        return call


class PaddedOnnxRuntime(Runner):
    def __init__(self, setting: Setting, fused: bool, bucket_size: int) -> None:
        super().__init__(setting)
        self.path, self.bucket_size = setting.store.onnx_path(fused), bucket_size

    def compile(self, x: Any) -> Callable[[], Any]:
        session = create_session(self.path, self.setting.threads)
        groups, self.restore = buckets(x, self.bucket_size)
        feeds = [{name: each.numpy() for name, each in _padded(g).items()} for g in groups]
        return lambda: [session.run(None, feed)[0] for feed in feeds]

    def output(self, result: Any) -> Tensor:
        return torch.cat(list(map(torch.from_numpy, result)))[self.restore]


def _padded(sentences: list[Tensor]) -> dict[str, Tensor]:
    ones = list(map(torch.ones_like, sentences))
    return {"x": pad_sequence(sentences, True), "mask": pad_sequence(ones, True)}


class _MaskedEmbedder(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor, mask: Tensor) -> Any:
        states, weights = self.model(x, mask).last_hidden_state, mask[..., None].float()
        return (states * weights).sum(dim=1) / weights.sum(dim=1)


class RaggedStore(Store):
    def exported(self) -> tuple[nn.Module, dict[str, Tensor], Any]:
        model = _MaskedEmbedder(self.model().get_submodule("single.encoder.model")).eval()
        inputs = _padded(self.example().input[:3])
        sizes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=512)}
        return model, inputs, (sizes, sizes)


def _ort(name: str, title: str, bucket_size: int) -> list[Peer]:
    return [
        Peer(
            name + "_fused" * fused,
            f"ORT{' fused' * fused}, {title}",
            "onnxruntime",
            partial(PaddedOnnxRuntime, fused=fused, bucket_size=bucket_size),
            reads_onnx=True,
            fused=fused,
        )
        for fused in (False, True)
    ]


def _torch(name: str, title: str, runner: Callable[..., Runner], **options: Any) -> Peer:
    return Peer(name, title, "torch", partial(runner, **options))


def _ours(name: str, title: str, **options: Any) -> Peer:
    return Peer(name, title, "rushlight", partial(Batched, **options))


_OURS = [
    _ours("live", "`rushlight.batch`", freeze=False),
    _ours("frozen", "its engine", freeze=True),
]
_CUT = len(ragged.UNEVEN)

# By workload.
PEERS = {
    "lstm_ragged": [
        _torch("loop", "the eager loop", Eager),
        _torch("packed", "`nn.LSTM`, packed", BuiltInLSTM, bucket_size=None),
        _torch("padded", "`nn.LSTM`, padded", BuiltInLSTM, bucket_size=ragged.EXAMPLES),
        _torch("sorted", "`nn.LSTM`, sorted by 16", BuiltInLSTM, bucket_size=SEQUENCES_PER_BUCKET),
        _torch("shrinking", "by hand, packed", ShrinkingLSTM),
        *_OURS,
    ],
    "minilm_ragged": [
        *_ort("padded", "padded", ragged.EXAMPLES),
        *_ort("sorted", "sorted by 8", SENTENCES_PER_BUCKET),
        *_OURS,
    ],
    "pooling_ragged": [
        _ours("even", "1,000 of 20 rows", freeze=False, part=slice(_CUT, None)),
        _ours("live", "1 of 10,000 and 1,000 of 10", freeze=False, part=slice(_CUT)),
    ],
}
