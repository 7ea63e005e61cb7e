"""One first answer from a model's file, by the executable or by ONNX Runtime. Prints its cost.

This runs as a small process of its own, since a child's peak memory is never below its parent's.
"""

import json
import resource
import subprocess
import sys
import time
from pathlib import Path

from bench.ort import create_session


def by_executable(
    executable: str, engine: str, x: str, answer: str, threads: str
) -> tuple[float, int]:
    """From before the process starts until it has ended."""
    command = [executable, "run", engine, "--input", x, "--output", "-", "--threads", threads]
    with Path(answer).open("wb") as output:
        start = time.perf_counter()
        process = subprocess.run(command, stdout=output, check=False)
        seconds = time.perf_counter() - start
    if process.returncode:
        sys.exit(process.returncode)
    return seconds, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024


def by_ort(model: str, x: str, answer: str, threads: str) -> tuple[float, int]:
    """Only the session's creation and its run count, and only the memory that they add."""
    import numpy as np
    import onnxruntime  # noqa: F401
    from safetensors.numpy import save_file

    feed = {"x": np.load(x)}
    before = resident_bytes("VmRSS")
    start = time.perf_counter()
    session = create_session(Path(model), int(threads))
    (output,) = session.run([session.get_outputs()[0].name], feed)
    seconds = time.perf_counter() - start
    save_file({"output": output}, answer)
    return seconds, resident_bytes("VmHWM") - before


def resident_bytes(field: str) -> int:
    status = Path("/proc/self/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) * 1024


if __name__ == "__main__":
    _, who, *arguments = sys.argv
    print(json.dumps(by_ort(*arguments) if who == "ort" else by_executable(*arguments)))
