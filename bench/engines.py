"""Engine files: the library's size, the first answer, new shapes, and speed beside freezing."""

import json
import os
import re
import subprocess
import sys
import time
import timeit
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch.export import Dim

from bench import machine
from bench.peers import check_native
from bench.race import progress
from bench.results import Engines, EngineSpeed, FirstAnswers, Library, Planning
from bench.store import Store
from bench.trial import SAMPLE_SECONDS, checked_error
from bench.worker import Worker, WorkerError
from bench.workloads import WORKLOADS, Workload

NAME = "engines"
MODELS = [WORKLOADS[name] for name in ("mlp", "minilm", "bert", "resnet18")]
STARTED = "bert"
ROUNDS_PER_START = 3
TURN_SECONDS = 0.1

_SENTENCES = [f"{1 + i % 2}x{16 + i * 37 % 64}" for i in range(16)]
_PICTURES = [f"{1 + i % 2}x3x{128 + i * 37 % 128}x{128 + i * 59 % 128}" for i in range(16)]
NEW_SHAPES = {"minilm": _SENTENCES, "bert": _SENTENCES, "resnet18": _PICTURES}


@dataclass(frozen=True)
class Bench:
    """What one run of this part works with."""

    build: Path  # CMake's folder, with the shared library and the executable
    cache: Path
    scratch: Path
    threads: int
    rounds: int

    @property
    def library(self) -> Path:
        return self.build.resolve() / "librushlight.so"

    def engine(self, workload: Workload) -> Path:
        return self.scratch / f"{workload.name}.rush"


def measure(bench: Bench) -> Engines:
    results = Engines()
    try:
        results.library = _inspect_library(bench)
        for workload in MODELS:
            _measure_model(bench, workload, results)
    except subprocess.CalledProcessError as error:
        results.failure = error.stderr.strip().rpartition("\n")[2] or str(error)
    except (WorkerError, ValueError) as error:
        results.failure = str(error)
    return results


def _measure_model(bench: Bench, workload: Workload, results: Engines) -> None:
    progress(f"  {workload.title}")
    store = Store.of(workload, bench.cache)
    with Worker(store, bench.threads) as maker:
        maker.call(Store.fill, workload)
        weight_bytes = maker.call(save_engine, bench.engine(workload))
    with Worker(store, bench.threads) as worker:
        ratios, frozen = worker.call(time_pairs, bench.engine(workload), bench.rounds)
    results.speeds.append(EngineSpeed(workload.title, frozen, ratios))
    if workload.name in NEW_SHAPES:
        results.plannings.append(_time_new_shapes(bench, workload))
    if workload.name == STARTED:
        results.first_answers = _time_first_answers(bench, workload, weight_bytes)


def _output_of(*command: Any, **environment: str) -> str:
    options: dict[str, Any] = {"env": os.environ | environment, "capture_output": True}
    return str(subprocess.run(list(map(str, command)), check=True, text=True, **options).stdout)


def _inspect_library(bench: Bench) -> Library:
    stripped = bench.scratch / "stripped.so"
    _output_of("strip", "-o", stripped, bench.library)
    needs = re.findall(r"\(NEEDED\).*\[(.*)\]", _output_of("readelf", "--dynamic", stripped))
    return Library(stripped.stat().st_size, needs)


def save_engine(store: Store, path: Path) -> int:
    """Saves an engine whose batch, length and image size are dynamic. Returns its weights' size."""
    import rushlight

    model, x = store.model(), store.example().input
    sizes = {0: Dim("batch", min=1, max=64)}
    if not x.is_floating_point():
        sizes[1] = Dim("length", min=1, max=512)
    if x.ndim == 4:
        sizes |= {2: Dim("height", min=32, max=1024), 3: Dim("width", min=32, max=1024)}
    traced = rushlight.trace(model, (x,), dynamic_shapes=(sizes,))
    rushlight.lower(traced, fullgraph=True).save(path)
    return sum(weight.nbytes for weight in model.state_dict().values())


def time_pairs(store: Store, path: Path, rounds: int) -> tuple[list[float], list[float]]:
    """For each pair of samples, the engine's time over the frozen model's, and the latter."""
    import rushlight

    example = store.example()
    frozen = rushlight.compile(store.model(), freeze=True, fullgraph=True)
    order = [partial(each, example.input) for each in (frozen, rushlight.load(path))]
    for call in order:
        checked_error(call(), example.expected)
    compiles = rushlight.counters()["compiles"]
    loop = max(1, round(SAMPLE_SECONDS / min(timeit.repeat(order[0], number=1, repeat=3))))

    seconds: dict[partial[Any], list[float]] = {call: [] for call in order}
    frozen_seconds, engine_seconds = seconds.values()
    end = time.perf_counter() + rounds * TURN_SECONDS
    while len(frozen_seconds) < 2 * rounds or time.perf_counter() < end:
        for call in order:
            seconds[call].append(timeit.timeit(call, number=loop) / loop)
        order.reverse()
    check_native(compiles, 2 * len(frozen_seconds) * loop)
    return [b / a for a, b in zip(frozen_seconds, engine_seconds, strict=True)], frozen_seconds


def _time_new_shapes(bench: Bench, workload: Workload) -> Planning:
    program = bench.scratch / "new_shape"
    if not program.exists():
        include = Path(__file__).parents[1] / "include"
        rpath = f"-Wl,-rpath,{bench.library.parent}"
        machine.build_program(program, f"-I{include}", bench.library, rpath)
    shapes = NEW_SHAPES[workload.name]
    lines = _output_of(program, bench.engine(workload), *shapes, OMP_NUM_THREADS=str(bench.threads))
    return Planning(workload.title.split()[0], [float(line) for line in lines.split()])


def _time_first_answers(bench: Bench, workload: Workload, weight_bytes: int) -> FirstAnswers:
    from safetensors.torch import load_file

    store = Store.of(workload, bench.cache)
    example = store.example()
    x, answer = bench.scratch / "x.npy", bench.scratch / "answer.safetensors"
    np.save(x, example.input.numpy())
    starts = {"engine": ["engine", bench.build / "cli" / "rushlight", bench.engine(workload)]}
    for peer, fused in [("ort", False), ("ort_fused", True)]:
        with Worker(store, bench.threads) as exporter:
            exporter.call(Store.export, fused)
        starts[peer] = ["ort", store.onnx_path(fused)]

    results = FirstAnswers(workload.title, weight_bytes)
    # Round 0 is not counted: it brings each file into the page cache.
    for number in range(1 + max(1, bench.rounds // ROUNDS_PER_START)):
        for peer, start in starts.items():
            command = [sys.executable, "-m", "bench.first_answer", *start, x, answer, bench.threads]
            seconds, peak_bytes = json.loads(_output_of(*command))
            checked_error(load_file(answer)["output"], example.expected)
            answer.unlink()
            if number > 0:
                results.seconds.setdefault(peer, []).append(seconds)
                results.peak_bytes[peer] = max(results.peak_bytes.get(peer, 0), peak_bytes)
    return results
