"""The processor's name, and its peak rate of multiply-adds as fma_peak.c measures it."""

import os
import platform
import re
import shlex
import subprocess
import tempfile
from pathlib import Path

from bench.results import Peak


def describe() -> str:
    cpuinfo = Path("/proc/cpuinfo").read_text()
    fields = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)$", cpuinfo, re.MULTILINE))
    if len(fields) < 3:
        return platform.machine()
    return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"


def flags() -> set[str]:
    """The processor's features, as Linux names them."""
    found = re.search(
        r"^(?:flags|Features)\s*:(.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE
    )
    return set(found[1].split()) if found else set()


def build_program(program: Path, *flags: str | Path) -> None:
    """Compiles this folder's C file of the same name."""
    compiler = shlex.split(os.environ.get("CC", "cc"))
    source = Path(__file__).with_name(f"{program.name}.c")
    subprocess.run([*compiler, "-O2", source, *flags, "-o", program], check=True)


class PeakMeter:
    def __init__(self, folder: Path, threads: int, target: str = "-march=native") -> None:
        """`target` holds the compiler's flags for the instruction set."""
        self.program = Path(tempfile.mkdtemp(dir=folder)) / "fma_peak"
        self.environment = os.environ | {"OMP_NUM_THREADS": str(threads), "OMP_PROC_BIND": "true"}
        build_program(self.program, *target.split(), "-ffp-contract=fast", "-fopenmp")

    def measure(self, earlier: Peak | None = None) -> Peak:
        """Keeps an earlier peak that is higher, since noise can only lower one."""
        output = subprocess.check_output([self.program], env=self.environment, text=True)
        flops, instruction_set = output.split()
        return Peak(max(float(flops), earlier.flops if earlier else 0), instruction_set)
