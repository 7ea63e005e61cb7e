"""The package's names, most of which are imported only when they are used."""

import subprocess
import sys

# Each module is imported first in a child of its own, as unpickling an object of it would.
SCRIPT = """
import importlib, os, sys
import torch
import rushlight

rushlight.compile(torch.sin)(torch.ones(1))
assert not {"rushlight._trace", "rushlight._split"} & sys.modules.keys()
assert set(rushlight.__all__) <= set(dir(rushlight))
assert not hasattr(rushlight, "absent")

def succeeds(action, *arguments):
    if (child := os.fork()) == 0:
        action(*arguments)
        os._exit(0)
    return os.waitpid(child, 0)[1] == 0

for name in rushlight.__all__:
    assert succeeds(getattr, rushlight, name), name
for name in ("_engine.engine", "_engine.traced", "_split.parts", "_batch.function"):
    assert succeeds(importlib.import_module, "rushlight." + name), name
"""


def test_compile_imports_only_what_it_needs_and_any_other_name_may_come_first():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True, timeout=300)
