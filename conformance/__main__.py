"""The command: `python -m conformance [ENTRY...]`."""

from __future__ import annotations

import argparse
import dataclasses
import fnmatch
import itertools
import json
import os
import random
import sys
import time
import warnings
from pathlib import Path

import torch

from conformance import pool, report
from conformance.cases import DTYPES, ENTRIES, FURTHER_MODES, MODES, Job, exists
from conformance.checking import Settings, Tally
from conformance.ways import WAYS

_FAILURES_SHOWN = 2  # of each job and way


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m conformance",
        description="Compare Rushlight with eager on the samples of PyTorch's OpInfo database.",
    )
    add = parser.add_argument
    add("entries", nargs="*", default=["*"], help="names or patterns, as in add '*.conv*'")
    add("--way", action="append", choices=WAYS, help="default: compile and lazy")
    add("--dtype", action="append", choices=DTYPES, help="default: all")
    add("--mode", action="append", choices=MODES + FURTHER_MODES, help="default: the first five")
    add("--samples", type=int, help="try this many samples of each entry, dtype and mode")
    add("--share", type=float, default=1, help="try this share of the entries, dtypes and modes")
    add("--seed", type=int, default=0, help="of the values, and of both choices")
    add("--processes", type=int, default=len(os.sched_getaffinity(0)))
    add("--results", type=Path, help="add to this file, and skip what it already holds")
    add("--page", type=Path, help="write the manual's page here, from a whole run")
    add("--left", action="store_true", help="list what each entry leaves to PyTorch")
    add("--verbose", action="store_true", help="show every failure")
    options = parser.parse_args()
    for pattern in options.entries:
        if not fnmatch.filter(ENTRIES, pattern):
            parser.error(f"no entry matches {pattern}")
    if not 0 < options.share <= 1 or options.processes < 1:
        parser.error("--share must be above 0 and at most 1, and --processes at least 1")
    choices = "entries", "way", "dtype", "mode", "samples", "share"
    if options.page and any(getattr(options, name) != parser.get_default(name) for name in choices):
        parser.error("--page needs a whole run")
    return options


def choose_jobs(options: argparse.Namespace) -> list[Job]:
    names = [n for n in ENTRIES if any(fnmatch.fnmatchcase(n, p) for p in options.entries)]
    choices = itertools.product(names, options.dtype or DTYPES, options.mode or MODES)
    jobs = filter(exists, map(Job._make, choices))
    dice = random.Random(options.seed)
    return [job for job in jobs if dice.random() < options.share]


def read_results(path: Path | None) -> list[Tally]:
    lines = path.read_text().splitlines() if path and path.exists() else []
    return [Tally(**json.loads(line)) for line in lines]


def show_failures(tally: Tally, *, verbose: bool) -> None:
    if tally.failures:
        share = f"{len(tally.failures)} of {tally.samples}"
        print(f"FAIL {tally.entry} {tally.dtype} {tally.mode} {tally.way}: {share}", flush=True)
    for failure in tally.failures[: None if verbose else _FAILURES_SHOWN]:
        print(f"    {failure}")


def show_left(tallies: list[Tally]) -> None:
    left: dict[tuple[str, str], set[str]] = {}
    for tally in tallies:
        left.setdefault((tally.entry, tally.way), set()).update(tally.left)
    for (entry, way), names in sorted(left.items()):
        if names:
            print(f"LEFT {entry} {way}: {' '.join(sorted(names)).replace('aten::', '')}")


def main() -> int:
    options = parse()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    start = time.monotonic()
    settings = Settings(tuple(options.way or ("compile", "lazy")), options.seed, options.samples)
    tallies = read_results(options.results)
    done = {Job(tally.entry, tally.dtype, tally.mode) for tally in tallies}
    jobs = (job for job in choose_jobs(options) if job not in done)
    for batch in pool.run(jobs, settings, options.processes):
        tallies += batch
        for tally in batch:
            show_failures(tally, verbose=options.verbose)
        if options.results:
            with options.results.open("a") as file:
                file.writelines(json.dumps(dataclasses.asdict(tally)) + "\n" for tally in batch)
    if options.left:
        show_left(tallies)
    if options.page:
        options.page.write_text(report.page(tallies))
    failures = sum(len(tally.failures) for tally in tallies)
    checks = sum(tally.samples for tally in tallies)
    print(f"{checks} checks, {failures} failed, in {time.monotonic() - start:.0f} s")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
