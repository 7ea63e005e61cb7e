"""What is made once for a workload and kept on disk: its model, eager's answer and ONNX exports."""

import hashlib
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from math import prod
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from bench import ragged, steps, workloads


@dataclass(frozen=True)
class Example:
    input: Any  # a tensor, or a ragged workload's list of them
    expected: Any  # the output, or a step's loss and gradients
    flops: int = 0  # not counted for a step


@dataclass(frozen=True)
class Store:
    folder: Path

    @classmethod
    def of(cls, workload: workloads.Workload, cache: Path) -> "Store":
        """The workload's folder in `cache`; a change to what its files come from renames it."""
        source = Path(workloads.__file__).read_text()
        if isinstance(workload, steps.Step):
            source += Path(steps.__file__).read_text()
        if isinstance(workload, ragged.Ragged):
            source += Path(ragged.__file__).read_text()
        makers = [version(package) for package in ("torch", "torchvision", "transformers")]
        digest = hashlib.sha256(repr((source, makers)).encode()).hexdigest()[:8]
        return cls(cache.resolve() / f"{workload.name}-{digest}")

    def fill(self, workload: workloads.Workload) -> int:
        """Save the model and its example unless they are there. Returns the FLOPs of a call."""
        if not (self.folder / "example.pt").exists():
            model, x = workload.build()
            if isinstance(workload, steps.Step):
                loss = steps.take_step(model, lambda: model(x))
                example = {"input": x, "expected": (loss, steps.gradients_of(model))}
                model.zero_grad()
            else:
                with torch.no_grad():
                    example = {"input": x, "expected": model(x), "flops": count_flops(model, x)}
            with self._writing("model.pt") as path:
                torch.save(model, path)
            with self._writing("example.pt") as path:
                torch.save(example, path)
        return self.example().flops

    def model(self) -> nn.Module:
        model: nn.Module = torch.load(self.folder / "model.pt", weights_only=False)
        return model

    def example(self) -> Example:
        return Example(**torch.load(self.folder / "example.pt"))

    def onnx_path(self, fused: bool) -> Path:
        return self.folder / ("fused.onnx" if fused else "standard.onnx")

    def exported(self) -> tuple[nn.Module, dict[str, Tensor], Any]:
        """The module to export, its inputs by name, and their dynamic shapes."""
        return self.model(), {"x": self.example().input}, None

    def export(self, fused: bool) -> float | None:
        """Export to ONNX. Returns the seconds that it took, or None if the file was there.

        The standard export keeps attention and GELU whole, as opset 23 allows. The fused one has
        ONNX Runtime's own transformer operators, whose rewrite rules start from opset 20.
        """
        if self.onnx_path(fused).exists():
            return None
        model, inputs, shapes = self.exported()
        start = time.perf_counter()
        with torch.no_grad():
            program = torch.onnx.export(
                model,
                tuple(inputs.values()),
                input_names=list(inputs),
                dynamic_shapes=shapes,
                opset_version=20 if fused else 23,
                verbose=False,
            )
        assert program is not None
        if fused:
            from onnxscript.rewriter.ort_fusions import optimize_for_ort

            program.model, _ = optimize_for_ort(program.model)
        with self._writing(self.onnx_path(fused).name) as path:
            program.save(path, external_data=False)
        return time.perf_counter() - start

    def quantised(self, export: Path) -> Path:
        """An export after ONNX Runtime's dynamic quantisation, which is done unless it is there."""
        import onnx
        from onnxruntime.quantization import quantize_dynamic

        name = f"quantised-{export.name}"
        if not (self.folder / name).exists():
            with self._writing(name) as path:
                # Shape inference does not know the types that the fused operators give.
                options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
                # By default it would also take ONNX's Attention for its own operator of that name.
                kinds = ["MatMul", "Gather"]
                quantize_dynamic(export, path, op_types_to_quantize=kinds, extra_options=options)
        return self.folder / name

    @contextmanager
    def _writing(self, name: str) -> Iterator[Path]:
        """A path to write that takes `name` once it is whole, so an interruption leaves no stub."""
        self.folder.mkdir(parents=True, exist_ok=True)
        partial = self.folder / f"partial-{name}"
        yield partial
        partial.replace(self.folder / name)


def count_flops(model: nn.Module, x: Tensor) -> int:
    """Two for each multiply-add of the model's matmuls, convolutions and attention."""
    attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    with FlopCounterMode(display=False, custom_mapping={attention: _attention_flops}) as counter:
        model(x)
    return int(counter.get_total_flops())


def _attention_flops(
    query: torch.Size,
    key: torch.Size,
    value: torch.Size,
    _dropout: float = 0.0,
    is_causal: bool = False,
    **_: Any,
) -> int:
    flops = 2 * prod(query[:-1]) * key[-2] * (query[-1] + value[-1])
    return flops // 2 if is_causal else flops
