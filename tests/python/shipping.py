"""What may be done to a trace before it is called, none of which may change what it does."""

import tempfile
from pathlib import Path

import rushlight


def saved_and_loaded(traced):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.rush"
        rushlight.lower(traced).save(path)
        return rushlight.load(path)


STAGES = {"traced": lambda traced: traced, "loaded": saved_and_loaded}
