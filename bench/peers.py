"""The contestants: how each is set up to run a workload at its best, in fp32."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bench.ort import create_session
from bench.store import Store


@dataclass(frozen=True)
class Setting:
    store: Store
    threads: int
    inductor_cache: Path


class Runner:
    """A workload as one peer runs it. The constructor loads the model; `compile` is timed."""

    part = slice(None)  # of the examples, which it computes
    tolerance: float | None = None  # of its output, if it is not in fp32

    def __init__(self, setting: Setting) -> None:
        self.setting = setting

    def compile(self, x: Tensor) -> Callable[[], Any]:
        """The call to time, which a user would write the same way."""
        raise NotImplementedError

    def output(self, result: Any) -> Tensor:
        """The tensor in what the call returned."""
        return torch.as_tensor(result)

    def check(self, calls: int) -> None:
        """Raise unless all `calls` so far were the peer's own work."""

    def profile(self) -> str:
        return ""


class Eager(Runner):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self.model = setting.store.model()

    def compile(self, x: Tensor) -> Callable[[], Any]:
        return partial(self.model, x)


class Inductor(Eager):
    def compile(self, x: Tensor) -> Callable[[], Any]:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(self.setting.inductor_cache)
        from torch._inductor import config

        config.freezing = True  # applies only where gradients are off
        return partial(torch.compile(self.model, fullgraph=True), x)


def check_native(compiles: int, calls: int, **others: int) -> None:
    """Raise if Rushlight has compiled again, or has left any of `calls` to PyTorch."""
    import rushlight

    counters = {key: count for key, count in rushlight.counters().items() if count}
    rest = dict(counters)
    if rest.pop("runs", 0) < calls or rest != {"compiles": compiles, **others}:
        raise RuntimeError(f"{calls} calls were not all native, after one compile: {counters}")


class Rushlight(Eager):
    def __init__(self, setting: Setting, freeze: bool) -> None:
        super().__init__(setting)
        self.freeze = freeze
        self.options: dict[str, Any] = {}

    def compile(self, x: Tensor) -> Callable[[], Any]:
        import rushlight

        self.fast = rushlight.compile(
            self.model, freeze=self.freeze, fullgraph=True, **self.options
        )
        return partial(self.fast, x)

    def check(self, calls: int) -> None:
        import rushlight

        if calls == 1:
            self.compiles = rushlight.counters().get("compiles", 0)
        check_native(self.compiles, calls)

    def profile(self) -> str:
        import rushlight

        return str(rushlight.explain(self.fast, profile=True))


class Restricted(Rushlight):
    """Frozen, with its own count of threads or a cap on the instruction set."""

    def __init__(self, setting: Setting, threads: int = 0, instruction_set: str = "") -> None:
        super().__init__(setting, freeze=True)
        torch.set_num_threads(threads or setting.threads)
        if instruction_set:
            os.environ["RUSHLIGHT_ISA"] = instruction_set


class OnnxRuntime(Runner):
    def __init__(self, setting: Setting, fused: bool) -> None:
        super().__init__(setting)
        self.path = setting.store.onnx_path(fused)

    def compile(self, x: Tensor) -> Callable[[], Any]:
        session = create_session(self.path, self.setting.threads)
        return partial(session.run, [session.get_outputs()[0].name], {"x": x.numpy()})

    def output(self, result: Any) -> Tensor:
        return torch.from_numpy(result[0])


class OpenVino(Runner):
    precision = "f32"  # its default is bf16 where the CPU has that

    def compile(self, x: Tensor) -> Callable[[], Any]:
        import openvino

        options = {
            "INFERENCE_PRECISION_HINT": self.precision,
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": self.setting.threads,
        }
        path = self.setting.store.onnx_path(fused=False)
        request = openvino.Core().compile_model(path, "CPU", options).create_infer_request()
        return partial(request.infer, x.numpy(), share_inputs=True, share_outputs=True)

    def output(self, result: Any) -> Tensor:
        return torch.from_numpy(result[0])


@dataclass(frozen=True)
class Peer:
    name: str
    title: str
    package: str  # imported before the clock starts
    runner: Callable[[Setting], Runner]
    reads_onnx: bool = False
    fused: bool = False  # reads the export with fused transformer operators


PEERS = {
    peer.name: peer
    for peer in [
        Peer("eager", "eager", "torch", Eager),
        Peer("inductor", "Inductor", "torch._dynamo", Inductor),
        Peer("ort", "ORT", "onnxruntime", partial(OnnxRuntime, fused=False), True),
        Peer("ort_fused", "ORT fused", "onnxruntime", partial(OnnxRuntime, fused=True), True, True),
        Peer("openvino", "OpenVINO", "openvino", OpenVino, True),
        Peer("live", "Rushlight live", "rushlight", partial(Rushlight, freeze=False)),
        Peer("frozen", "Rushlight frozen", "rushlight", partial(Rushlight, freeze=True)),
    ]
}
# These join the races of some workloads, and are compared only with Rushlight and the peak.
VARIANTS = {
    name: Peer(name, f"Rushlight frozen, {title}", "rushlight", runner)
    for name, title, runner in [
        ("one_thread", "one thread", partial(Restricted, threads=1)),
        ("two_threads", "two threads", partial(Restricted, threads=2)),
        ("avx2", "AVX2 alone", partial(Restricted, instruction_set="avx2")),
    ]
}
EVERY_PEER = PEERS | VARIANTS
