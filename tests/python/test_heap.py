"""Steady training steps use the same pages again."""

import os
import platform
import subprocess
import sys

import pytest

# In a process of its own, since the heap's thresholds only ever rise.
STEPS = """
import resource, torch, rushlight

torch.manual_seed(0)
model = torch.nn.Sequential(*[torch.nn.Linear(512, 512) for _ in range(40)])
x = torch.randn(2, 512)
fast = rushlight.compile(lambda x: model(x).sum(), fullgraph=True)
for _ in range(12):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    fast(x).backward()
    model.zero_grad()
    print((resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before) * resource.getpagesize())
"""


@pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc" or "LD_PRELOAD" in os.environ, reason="needs glibc's malloc"
)
def test_steps_do_not_fault_in_their_40_mib_of_gradients():
    command = [sys.executable, "-c", STEPS]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    faulted = sorted(map(int, printed.split()[4:]))
    assert faulted[len(faulted) // 2] < 4 << 20
