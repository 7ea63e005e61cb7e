"""Times Rushlight beside its peers and prints a report. Fails if Rushlight was wrong or not native.

Examples:
  python -m bench                           everything
  python -m bench bert --quick --profile    one workload against ONNX Runtime, kernel by kernel

"""

import argparse
import json
import os
import sys
import tempfile
from dataclasses import asdict
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

from bench import cold_start, machine, race, report, worker
from bench.peers import PEERS, Setting
from bench.results import Results
from bench.store import Store
from bench.workloads import WORKLOADS

QUICK_PEERS = ["ort", "ort_fused", "live", "frozen"]
PACKAGES = ["torch", "transformers", "onnxruntime", "openvino"]


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m bench",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(WORKLOADS)}; default all")
    add("--peers", nargs="+", choices=PEERS, metavar="PEER", help=f"of {', '.join(PEERS)}")
    add("--quick", action="store_true", help="for tuning: ORT and Rushlight, 3 rounds, times only")
    add("--threads", type=positive, default=torch.get_num_threads(), help="default %(default)s")
    add("--rounds", type=positive, help="turns that each peer takes; default 15")
    add("--profile", action="store_true", help="show Rushlight's time by kernel")
    add("--markdown", type=Path, metavar="FILE", help="also write the report here")
    add("--json", type=Path, metavar="FILE", help="write the measurements here")
    add(
        "--cache",
        type=Path,
        metavar="FOLDER",
        default=os.environ.get("RUSHLIGHT_BENCH_CACHE", "build/bench"),
        help="keeps models and ONNX exports; default $RUSHLIGHT_BENCH_CACHE or build/bench",
    )
    add(
        "--reuse-inductor",
        action="store_true",
        help="keep Inductor's code in the cache too, and mark its compile times as cached",
    )
    options = parser.parse_args()
    if unknown := [name for name in options.workloads if name not in WORKLOADS]:
        parser.error(f"no workload is named {unknown[0]}; choose from {', '.join(WORKLOADS)}")
    chosen = options.peers or (QUICK_PEERS if options.quick else PEERS)
    options.peers = [name for name in PEERS if name in chosen]
    options.workloads = list(dict.fromkeys(options.workloads or WORKLOADS))
    options.rounds = options.rounds or (3 if options.quick else 15)
    return options


def installed_version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "(not installed)"


def measure(options: argparse.Namespace, scratch: Path) -> Results:
    workloads = [WORKLOADS[name] for name in options.workloads]
    peers = [PEERS[name] for name in options.peers]
    worker.preload(["bench.race", *(workload.module for workload in workloads)])
    meter = machine.PeakMeter(scratch, options.threads)
    peaks = [meter.measure()]  # and again after each workload, in case this was a noisy moment
    races, cold_starts = [], []
    for number, workload in enumerate(workloads, 1):
        race.progress(f"[{number}/{len(workloads)}] {workload.title}")
        store = Store.of(workload, options.cache)
        inductor_cache = store.folder if options.reuse_inductor else scratch / workload.name
        setting = Setting(store, options.threads, inductor_cache / "inductor")
        races.append(race.run(workload, peers, setting, options.rounds, options.profile))
        peaks.append(meter.measure())
        if workload.name in cold_start.WORKLOADS and not options.quick:
            for peer in (peer for peer in cold_start.PEERS if peer in options.peers):
                race.progress(f"  cold start, {peer}")
                cold_starts.append(cold_start.measure(workload, peer, store, options.threads))
    return Results(
        machine=machine.describe(),
        threads=options.threads,
        versions={package: installed_version(package) for package in PACKAGES},
        peers=options.peers,
        peak=max(peaks, key=lambda peak: peak.flops),
        races=races,
        cold_starts=cold_starts,
    )


def rushlight_failed(results: Results) -> bool:
    return any(start.failure for start in results.cold_starts) or any(
        measurement.failure
        for each in results.races
        for peer, measurement in each.peers.items()
        if PEERS[peer].package == "rushlight"
    )


def main() -> int:
    options = parse_arguments()
    with tempfile.TemporaryDirectory(prefix="rushlight-bench-") as scratch:
        results = measure(options, Path(scratch))
    text = report.markdown(results, brief=options.quick)
    print(f"\n{text}", end="")
    if options.markdown:
        options.markdown.write_text(text)
    if options.json:
        options.json.write_text(json.dumps(asdict(results), indent=2) + "\n")
    return int(rushlight_failed(results))


if __name__ == "__main__":
    sys.exit(main())
