"""Times Rushlight beside its peers and prints a report. Fails if Rushlight was wrong or not native.

Examples:
  python -m bench                           everything
  python -m bench training                  the training steps, and the cost of hooks
  python -m bench engines                   engine files, the C library and the executable
  python -m bench batching                  code for one example, on ragged batches
  python -m bench lazy                      whole training steps on lazy tensors
  python -m bench precision                 bf16, fp16 and int8
  python -m bench generation                GPT-2 and a Llama, token by token
  python -m bench bert --quick --profile    one workload against ONNX Runtime, kernel by kernel

"""

import argparse
import json
import math
import os
import sys
import tempfile
from dataclasses import asdict
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

from bench import (
    batching,
    chart,
    cold_start,
    engines,
    generation,
    hooks,
    machine,
    precision,
    race,
    report,
    targets,
    updates,
    worker,
)
from bench.peers import EVERY_PEER, PEERS, Peer, Setting
from bench.ragged import RAGGED, Ragged
from bench.results import Race, Results
from bench.steps import STEPS
from bench.store import Store
from bench.updates import UPDATES, Update
from bench.workloads import WORKLOADS

NAMED = {**WORKLOADS, **STEPS, hooks.NAME: WORKLOADS[hooks.WORKLOAD], **RAGGED, **UPDATES}
GROUPS = {
    "inference": list(WORKLOADS),
    "training": [*STEPS, hooks.NAME],
    engines.NAME: [],
    precision.NAME: [],
    batching.NAME: list(RAGGED),
    updates.NAME: list(UPDATES),
    generation.NAME: [],
}
QUICK_PEERS = ["ort", "ort_fused", "live", "frozen"]
QUICK_TRAINING_PEERS = ["eager", "live"]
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
    names = ", ".join([*GROUPS, *NAMED])
    add("workloads", nargs="*", metavar="WORKLOAD", help=f"of {names}; default all")
    add(
        "--peers", nargs="+", choices=EVERY_PEER, metavar="PEER", help=f"of {', '.join(EVERY_PEER)}"
    )
    add("--quick", action="store_true", help="for tuning: Rushlight and one rival, 3 rounds")
    add("--threads", type=positive, default=torch.get_num_threads(), help="default %(default)s")
    add(
        "--rounds", type=positive, help="turns that each peer takes; default 15, or 9 for inference"
    )
    add("--profile", action="store_true", help="show Rushlight's time by kernel")
    add("--markdown", type=Path, metavar="FILE", help="also write the report here")
    add("--chart", type=Path, metavar="FILE", help="write the inference ratios here, as SVG")
    add("--json", type=Path, metavar="FILE", help="write the measurements here")
    add(
        "--cache",
        type=Path,
        metavar="FOLDER",
        default=os.environ.get("RUSHLIGHT_BENCH_CACHE", "build/bench"),
        help="keeps models and ONNX exports; default $RUSHLIGHT_BENCH_CACHE or build/bench",
    )
    add(
        "--build",
        type=Path,
        metavar="FOLDER",
        default="build/release",
        help="holds the shared library and the executable; default %(default)s",
    )
    add(
        "--reuse-inductor",
        action="store_true",
        help="keep Inductor's code in the cache too, and mark its compile times as cached",
    )
    options = parser.parse_args()
    chosen = [each for name in options.workloads or GROUPS for each in GROUPS.get(name, [name])]
    if unknown := [name for name in chosen if name not in NAMED]:
        parser.error(f"no workload is named {unknown[0]}; choose from {names}")
    options.engines = engines.NAME in (options.workloads or GROUPS)
    options.precision = precision.NAME in (options.workloads or GROUPS)
    options.generation = generation.NAME in (options.workloads or GROUPS)
    options.workloads = list(dict.fromkeys(chosen))
    options.inference_rounds = options.rounds or (3 if options.quick else 9)
    options.rounds = options.rounds or (3 if options.quick else 15)
    return options


def installed_version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "(not installed)"


def measure(options: argparse.Namespace, scratch: Path) -> Results:
    workloads = [NAMED[name] for name in options.workloads]
    used = workloads + (engines.MODELS if options.engines else [])
    used += [precision.WORKLOAD] if options.precision else []
    worker.preload(["bench.race", "bench.batching", *(workload.module for workload in used)])
    meter = machine.PeakMeter(scratch, options.threads)
    entered = {peer.name for name in options.workloads for peer in choose_peers(options, name)}
    avx2_meter = None
    if "avx2" in entered:
        avx2_meter = machine.PeakMeter(scratch, options.threads, "-mavx2 -mfma")
    results = Results(
        machine=machine.describe(),
        threads=options.threads,
        versions={package: installed_version(package) for package in PACKAGES},
        peak=meter.measure(),
    )
    for number, (name, workload) in enumerate(zip(options.workloads, workloads, strict=True), 1):
        race.progress(f"[{number}/{len(workloads)}] {name}: {workload.title}")
        if isinstance(workload, Ragged):
            results.batches.append(race_ragged(workload, options, scratch))
            continue
        store = Store.of(workload, options.cache)
        if isinstance(workload, Update):
            race_update(workload, Setting(store, options.threads, scratch), options.rounds, results)
            continue
        if name == hooks.NAME:
            results.hooks = race.run_hooks(workload, store, options.threads, options.rounds)
            continue
        inductor_cache = store.folder if options.reuse_inductor else scratch / name
        setting = Setting(store, options.threads, inductor_cache / "inductor")
        peers = choose_peers(options, name)
        rounds = options.rounds if name in STEPS else options.inference_rounds
        finished = race.run(workload, peers, setting, rounds, options.profile)
        (results.steps if name in STEPS else results.races).append(finished)
        # Again after each workload, in case the earlier moments were noisy.
        results.peak = meter.measure(results.peak)
        if avx2_meter:
            results.avx2_peak = avx2_meter.measure(results.avx2_peak)
        if name in cold_start.WORKLOADS and not options.quick:
            for peer in (peer.name for peer in peers if peer.name in cold_start.PEERS):
                race.progress(f"  cold start, {peer}")
                start = cold_start.measure(workload, peer, store, options.threads)
                results.cold_starts.append(start)
    if options.precision:
        race.progress(f"Precisions: {precision.WORKLOAD.title}")
        setting = Setting(Store.of(precision.WORKLOAD, options.cache), options.threads, scratch)
        results.precisions = precision.measure(
            setting, scratch, options.rounds, options.quick, options.profile
        )
    if options.engines:
        race.progress("Engines")
        bench = engines.Bench(
            options.build, options.cache, scratch, options.threads, options.rounds
        )
        results.engines = engines.measure(bench)
    if options.generation:
        race.progress("Generation")
        results.generation = generation.measure(
            scratch, options.threads, options.rounds, quick=options.quick
        )
    return results


def race_ragged(workload: Ragged, options: argparse.Namespace, scratch: Path) -> Race:
    setting = Setting(batching.RaggedStore.of(workload, options.cache), options.threads, scratch)
    rounds = math.ceil(options.rounds / workload.slowness)
    return race.run(workload, batching.PEERS[workload.name], setting, rounds, options.profile)


def race_update(workload: Update, setting: Setting, rounds: int, results: Results) -> None:
    peers = list(updates.PEERS.values())
    results.updates.append(race.run(workload, peers, setting, rounds, profile=False))
    if workload.name == updates.SOAKED:
        results.soak = race.run_soak(workload, setting)


def choose_peers(options: argparse.Namespace, name: str) -> list[Peer]:
    usual = list(PEERS)
    if options.quick:
        usual = QUICK_TRAINING_PEERS if name in STEPS else QUICK_PEERS
    elif name in targets.LARGE:
        usual += ["one_thread"]
        usual += ["avx2"] if name == targets.AVX2_WORKLOAD and "avx2" in machine.flags() else []
    chosen = set(options.peers or usual)
    if "one_thread" in chosen:
        chosen.add("frozen" if options.threads == 2 else "two_threads")
    return [peer for peer in EVERY_PEER.values() if peer.name in chosen]


def rushlight_failed(results: Results) -> bool:
    ours = [
        measurement
        for each in results.races + results.steps
        for peer, measurement in each.peers.items()
        if EVERY_PEER[peer].package == "rushlight"
    ]
    ours += [
        each.peers[peer.name]
        for each in results.batches
        for peer in batching.PEERS[each.name]
        if peer.package == "rushlight"
    ]
    ours += [each.peers["lazy"] for each in results.updates]
    if results.precisions:
        names = [peer.name for peer in precision.PEERS if peer.package == "rushlight"]
        ours += [results.precisions.race.peers[name] for name in names]
    groups = results.hooks, results.engines, results.precisions, results.soak, results.generation
    return any(each and each.failure for each in (*ours, *results.cold_starts, *groups))


def main() -> int:
    options = parse_arguments()
    with tempfile.TemporaryDirectory(prefix="rushlight-bench-") as scratch:
        results = measure(options, Path(scratch))
    text = report.markdown(results, brief=options.quick)
    print(f"\n{text}", end="")
    if options.markdown:
        options.markdown.write_text(text)
    if options.chart:
        options.chart.write_text(chart.svg(results))
    if options.json:
        options.json.write_text(json.dumps(asdict(results), indent=2) + "\n")
    return int(rushlight_failed(results))


if __name__ == "__main__":
    sys.exit(main())
