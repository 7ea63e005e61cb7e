"""Narrow precisions: BERT-base beside its peers, the sizes of engines, and MiniLM's embeddings."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bench import machine, race
from bench.peers import Eager, OnnxRuntime, OpenVino, Peer, Rushlight, Setting
from bench.results import Precisions
from bench.store import Store
from bench.worker import Worker, WorkerError
from bench.workloads import WORKLOADS

NAME = "precision"
WORKLOAD = WORKLOADS["bert"]
NARROW = ("bf16", "fp16", "int8")
ROUNDS_MAX = 7  # without its instructions, a call of eager's bf16 takes seconds

# The flags of /proc/cpuinfo, any of which gives a precision instructions of its own.
INSTRUCTIONS = {
    "bf16": {"amx_bf16", "avx512_bf16"},
    "int8": {"amx_int8", "avx512_vnni", "avx_vnni"},
}
# Of the largest magnitude in fp32's output. They tell a wrong answer from a rounded one.
TOLERANCES = {"bf16": 0.1, "fp16": 0.01, "int8": 0.3}

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "The ferry leaves at dawn, unless the fog holds.",
    "How do I reset a password that I have forgotten?",
    "Quarterly revenue rose by 12%, though margins narrowed in Europe.",
    "She planted tomatoes, basil and two kinds of beans along the south wall.",
    "A compiler turns a program into something that a machine can run.",
    "No.",
    "The patient reported mild headaches for three days after the second dose.",
    (
        "If the court agrees to hear the appeal, a ruling is not expected before next summer, and "
        "the bridge will stay closed to heavy traffic until then."
    ),
]


class Narrowed(Rushlight):
    def __init__(self, setting: Setting, precision: str, freeze: bool) -> None:
        super().__init__(setting, freeze)
        self.options = {"precision": precision}
        self.tolerance = TOLERANCES[precision]


class InBfloat16(Eager):
    """The model is converted, as `model.bfloat16()` does."""

    tolerance = TOLERANCES["bf16"]

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self.model.bfloat16()

    def output(self, result: Any) -> Tensor:
        return torch.as_tensor(result).float()


class LiveInBfloat16(Rushlight):
    tolerance = TOLERANCES["bf16"]
    output = InBfloat16.output

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting, freeze=False)
        self.model.bfloat16()


class OpenVinoInBfloat16(OpenVino):
    precision = "bf16"
    tolerance = TOLERANCES["bf16"]


class DynamicallyQuantised(OnnxRuntime):
    tolerance = TOLERANCES["int8"]

    def __init__(self, setting: Setting, fused: bool) -> None:
        super().__init__(setting, fused)
        self.path = setting.store.quantised(self.path)


def _ours(name: str, title: str, runner: Callable[[Setting], Rushlight]) -> Peer:
    return Peer(name, f"Rushlight {title}", "rushlight", runner)


def _ort(name: str, title: str, fused: bool) -> Peer:
    return Peer(name, title, "onnxruntime", partial(DynamicallyQuantised, fused=fused), True, fused)


PEERS = [
    _ours("fp32", "fp32, frozen", partial(Rushlight, freeze=True)),
    _ours("bf16", "bf16, frozen", partial(Narrowed, precision="bf16", freeze=True)),
    _ours("bf16_live", "bf16, live", partial(Narrowed, precision="bf16", freeze=False)),
    _ours("bf16_model", "on a bf16 model, live", LiveInBfloat16),
    Peer("eager_bf16", "eager on a bf16 model", "torch", InBfloat16),
    Peer("openvino_bf16", "OpenVINO, asked for bf16", "openvino", OpenVinoInBfloat16, True),
    _ours("fp16", "fp16, frozen", partial(Narrowed, precision="fp16", freeze=True)),
    _ours("int8", "int8, frozen", partial(Narrowed, precision="int8", freeze=True)),
    _ours("int8_live", "int8, live", partial(Narrowed, precision="int8", freeze=False)),
    _ort("ort_int8", "ORT, dynamic quantisation", fused=False),
    _ort("ort_fused_int8", "ORT fused, dynamic quantisation", fused=True),
]


def measure(setting: Setting, scratch: Path, rounds: int, quick: bool, profile: bool) -> Precisions:
    """With `quick`, Rushlight runs alone."""
    peers = [peer for peer in PEERS if peer.package == "rushlight" or not quick]
    results = Precisions(
        race.run(WORKLOAD, peers, setting, min(rounds, ROUNDS_MAX), profile),
        [name for name, flags in INSTRUCTIONS.items() if flags & machine.flags()],
    )
    try:
        with Worker(setting.store, setting.threads) as worker:
            results.file_bytes = worker.call(file_sizes, scratch / "precision.rush")
        with Worker(ENCODER, setting.threads) as embedder:
            results.cosines = embedder.call(least_cosines)
    except WorkerError as error:
        results.failure = str(error)
    return results


def file_sizes(store: Store, path: Path) -> dict[str, int]:
    import rushlight

    traced, sizes = rushlight.trace(store.model(), store.example().input), {}
    for precision in ("fp32", *NARROW):
        rushlight.lower(traced, precision=precision, fullgraph=True).save(path)
        sizes[precision] = path.stat().st_size
        path.unlink()
    return sizes


def least_cosines(name: str) -> dict[str, float]:
    """Between each sentence's embedding at a precision and eager's in fp32."""
    from transformers import AutoModel, AutoTokenizer

    import rushlight

    model = AutoModel.from_pretrained(name).eval()
    tokens = dict(AutoTokenizer.from_pretrained(name)(SENTENCES, padding=True, return_tensors="pt"))

    def embed(encoder: Any) -> Tensor:
        states: Tensor = encoder(**tokens).last_hidden_state * tokens["attention_mask"][..., None]
        return states.double().sum(1)

    expected, cosines = embed(model), {}
    for precision in NARROW:
        fast = rushlight.compile(model, precision=precision, freeze=True, fullgraph=True)
        cosines[precision] = float(torch.cosine_similarity(embed(fast), expected).min())
    return cosines
