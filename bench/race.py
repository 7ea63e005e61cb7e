"""Runs the peers on one workload, in turns, so that a noisy moment falls on all of them alike."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from operator import methodcaller
from statistics import median

from bench import hooks, updates
from bench.peers import Peer, Setting
from bench.ragged import Ragged
from bench.results import HookCost, Measurement, Race, Soak
from bench.steps import Step
from bench.store import Store
from bench.trial import SteadyTrial, StepTrial, Trial
from bench.updates import Update, UpdateTrial
from bench.worker import Worker, WorkerError
from bench.workloads import Workload


def progress(message: str, end: str = "\n") -> None:
    print(message, end=end, file=sys.stderr, flush=True)


def run(
    workload: Workload, peers: list[Peer], setting: Setting, rounds: int, profile: bool
) -> Race:
    with Worker(setting.store, setting.threads) as maker:
        race = Race(workload.name, workload.title, workload.rows, maker.call(Store.fill, workload))
    with ExitStack() as stack:
        workers = {}
        for peer in peers:
            trial = _trial(workload, peer, setting)
            if trial is None:
                continue
            worker = stack.enter_context(Worker(trial, setting.threads))
            race.peers[peer.name] = _compile(peer, worker, setting)
            if not race.peers[peer.name].failure:
                workers[peer.name] = worker
        _take_turns(race, workers, rounds)
        for name, worker in workers.items():
            _finish(race.peers[name], worker, profile)
    return race


def run_hooks(workload: Workload, store: Store, threads: int, rounds: int) -> HookCost:
    with Worker(store, threads) as maker:
        maker.call(Store.fill, workload)
    cost = HookCost(workload.title)
    with Worker(store, threads) as worker, _noting_failure(cost):
        cost.plain, cost.hooked = worker.call(hooks.time_pairs, rounds)
    return cost


def run_soak(workload: Update, setting: Setting) -> Soak:
    soak = Soak(workload.title, updates.SOAK_STEPS)
    trial = UpdateTrial(updates.PEERS["lazy"], setting, workload)
    with Worker(trial, setting.threads) as worker, _noting_failure(soak):
        soak.grown_bytes = worker.call(UpdateTrial.soak)
    return soak


def _trial(workload: Workload, peer: Peer, setting: Setting) -> Trial | None:
    """None if the peer has no part in this workload."""
    if isinstance(workload, Ragged):
        return SteadyTrial(peer, setting)
    if isinstance(workload, Update):
        return UpdateTrial(peer, setting, workload) if peer.name in workload.peers else None
    if isinstance(workload, Step):
        trains = peer.name in (*workload.rivals, "live")
        return StepTrial(peer, setting, workload.tolerance) if trains else None
    return None if peer.fused and workload.rows is None else Trial(peer, setting)


@contextmanager
def _noting_failure(measurement: Measurement | HookCost | Soak) -> Iterator[None]:
    try:
        yield
    except WorkerError as error:
        measurement.failure = measurement.failure or str(error)


def _compile(peer: Peer, worker: Worker[Trial], setting: Setting) -> Measurement:
    progress(f"  {peer.title}: ", end="")
    measurement = Measurement()
    measurement.compile_cached = peer.name == "inductor" and setting.inductor_cache.exists()
    with _noting_failure(measurement):
        if peer.reads_onnx:
            with Worker(setting.store, setting.threads) as exporter:
                measurement.export_seconds = exporter.call(Store.export, peer.fused)
        measurement.compile_seconds = worker.call(methodcaller("compile"))
    progress(measurement.failure or f"ready in {measurement.compile_seconds:.3f} s")
    return measurement


def _take_turns(race: Race, workers: dict[str, Worker[Trial]], rounds: int) -> None:
    progress("  timing ", end="")
    order = list(workers)
    for _ in range(rounds):
        for name in order:
            with _noting_failure(race.peers[name]):
                race.peers[name].rounds.append(median(workers[name].call(Trial.take_turn)))
        order = order[1:] + order[:1]
        progress(".", end="")
    progress("")


def _finish(measurement: Measurement, worker: Worker[Trial], profile: bool) -> None:
    with _noting_failure(measurement):
        measurement.peak_bytes = worker.call(methodcaller("peak_bytes"))  # checking takes memory
        measurement.error = worker.call(methodcaller("verify"))
        if profile:
            measurement.profile = worker.call(Trial.profile)
