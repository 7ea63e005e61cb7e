"""Times Rushlight's compile and first call in a fresh process that has no compiler on PATH."""

import json
import os
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path
from statistics import median

import torch

from bench.peers import Rushlight, Setting
from bench.results import ColdStart
from bench.store import Store
from bench.trial import checked_error
from bench.workloads import Workload

WORKLOADS = ("bert", "resnet50")
PEERS = ("live", "frozen")


def measure(workload: Workload, peer: str, store: Store, threads: int) -> ColdStart:
    with tempfile.TemporaryDirectory() as empty:
        process = subprocess.run(
            [sys.executable, "-m", "bench.cold_start", store.folder, peer, str(threads)],
            env=os.environ | {"PATH": empty},
            capture_output=True,
            text=True,
            check=False,
        )
    if process.returncode:
        lines = process.stderr.splitlines() or [f"ended with status {process.returncode}"]
        return ColdStart(workload.title, peer, failure=lines[-1])
    return ColdStart(workload.title, peer, **json.loads(process.stdout))


def _time_first_call(store: Store, peer: str, threads: int) -> dict[str, float]:
    torch.set_num_threads(threads)
    runner = Rushlight(Setting(store, threads, Path()), freeze=peer == "frozen")
    example = store.example()
    start = time.perf_counter()
    import rushlight  # noqa: F401

    imported = time.perf_counter()
    system = os.times().system
    output = runner.compile(example.input)()
    answered = time.perf_counter()
    system = os.times().system - system
    runner.check(calls=1)
    checked_error(output, example.expected)
    # Eager comes second, so that it warms nothing up, and its own slow first call is left out.
    eager = timeit.repeat(lambda: runner.model(example.input), number=1, repeat=6)[1:]
    return {
        "import_seconds": imported - start,
        "first_seconds": answered - imported,
        "eager_seconds": median(eager),
        "system_seconds": system,
    }


if __name__ == "__main__":
    with torch.no_grad():
        print(json.dumps(_time_first_call(Store(Path(sys.argv[1])), sys.argv[2], int(sys.argv[3]))))
