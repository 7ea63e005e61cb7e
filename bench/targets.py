"""The speed that Rushlight promises, and whether a run's results reach it."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import geometric_mean, median

from bench.peers import PEERS
from bench.results import Engines, Generations, HookCost, Peak, Precisions, Race, Results, Soak
from bench.steps import STEPS
from bench.updates import UPDATES
from bench.workloads import WORKLOADS

ORT = ("ort", "ort_fused")  # the faster of the two counts
NEAR_PEAK = 0.85  # a workload at this share of the FMA peak has met its ratio
COMPILERS = {"ONNX Runtime": ORT, "OpenVINO": ("openvino",), "Inductor": ("inductor",)}
BEST_PEER = tuple(peer for peers in COMPILERS.values() for peer in peers)
MEAN_OVER_ORT = 1.4
MEAN_OVER_BEST = 1.15
PEAK_WORKLOADS, PEAK_SHARE = ("bert", "vit"), 0.8
AVX2_WORKLOAD, AVX2_SHARE = "bert", 0.75
LARGE = ("minilm_batch", "bert", "gpt2", "vit", "resnet18", "resnet50")  # over 1 GFLOP
SCALING = 1.8  # of two threads over one
HOOK_COST = 0.05
GENERATION_SPEEDUP = 2
BANDWIDTH_SHARE = 0.7
LIBRARY_BYTES = 3_000_000
SYSTEM_LIBRARY = re.compile(r"lib(c|m|pthread|gomp|omp)\.so|ld-linux")
FIRST_ANSWER_SHARE = 0.5
MEMORY_OVER_WEIGHTS = 1.2
PLANNING_SECONDS = 0.002
UNEVEN_COST = 1.25  # of a batch whose lengths are far apart, over an even one of as many rows
# For each ragged workload: a rival, the peers of which the fastest counts, and the least speed-up.
BATCHING_RIVALS: dict[str, list[tuple[str, tuple[str, ...], float]]] = {
    "lstm_ragged": [
        ("the eager loop", ("loop",), 10),
        ("the best hand-batched PyTorch", ("packed", "padded", "sorted", "shrinking"), 1.5),
    ],
    "minilm_ragged": [
        ("padded ONNX Runtime", ("padded", "padded_fused"), 4),
        ("ONNX Runtime on length-sorted batches of 8", ("sorted", "sorted_fused"), 1.5),
    ],
}
# A precision, a rival, the peers of which the fastest counts, and the least speed-up.
PRECISION_RIVALS: list[tuple[str, str, tuple[str, ...], float]] = [
    ("bf16", "eager bf16", ("eager_bf16",), 1.5),
    ("bf16", "OpenVINO's bf16", ("openvino_bf16",), 1),
    ("int8", "ONNX Runtime's dynamic quantisation", ("ort_int8", "ort_fused_int8"), 1.3),
]
LEAST_COSINES = {"bf16": 0.999, "int8": 0.99}
FLAT_BYTES = 1 << 20  # over 10,000 steps, which a leak of one small object in each would pass
ENGINE_NOISE = 0.03  # how far two copies of one program can differ, by where their weights lie


@dataclass(frozen=True)
class Verdict:
    target: str
    met: bool | None  # None if the run has too little to say
    detail: str


@dataclass(frozen=True)
class Check:
    """One workload's part in a target."""

    met: bool | None
    detail: str


def judge(results: Results) -> Iterator[Verdict]:
    if results.races:
        yield from _judge_inference(results)
    for race in results.steps:
        yield from _judge_step(race)
    if results.hooks:
        yield _judge_hooks(results.hooks)
    if results.engines:
        yield from _judge_engines(results.engines)
    if results.precisions:
        yield from _judge_precisions(results.precisions)
    for race in results.batches:
        yield from _judge_rivals(race) if race.name in BATCHING_RIVALS else _judge_uneven(race)
    yield from map(_judge_update, results.updates)
    if results.soak:
        yield _judge_soak(results.soak)
    if results.generation:
        yield from _judge_generation(results.generation)


def _judge_update(race: Race) -> Verdict:
    most = 1 / UPDATES[race.name].speedup
    target = f"{race.title}: a lazy step takes at most {most:.2f} times eager's time"
    speedup = race.speedup("lazy", "eager")
    if speedup is None:
        return Verdict(target, False, "it failed")
    return Verdict(target, 1 / speedup <= most, f"{1 / speedup:.2f}")


def _judge_soak(soak: Soak) -> Verdict:
    target = f"{soak.title}: memory rises by under 1 MiB in {soak.steps:,} lazy steps"
    if soak.failure:
        return Verdict(target, False, soak.failure)
    return Verdict(target, soak.grown_bytes < FLAT_BYTES, f"{soak.grown_bytes // 1024:+} KiB")


def _judge_generation(generation: Generations) -> Iterator[Verdict]:
    for case, peer in itertools.product(generation.cases[:1], ("live", "frozen")):
        name, speedup = f"{case.title}, {peer}", case.speedup(peer)
        target = f"{name}: at least {GENERATION_SPEEDUP} times eager's speed"
        yield Verdict(target, speedup >= GENERATION_SPEEDUP, f"{speedup:.2f}")
        share = case.bandwidth_share(peer)
        target = f"{name}: weights are read at {BANDWIDTH_SHARE:.0%} of the memory's bandwidth"
        yield Verdict(target, share >= BANDWIDTH_SHARE, f"{share:.0%}")


def _judge_precisions(results: Precisions) -> Iterator[Verdict]:
    race = results.race
    for name, title, rivals, least in PRECISION_RIVALS:
        target = f"{race.title}: frozen {name} is at least {least:g} times as fast as {title}"
        speedup = race.speedup(name, *rivals)
        if race.peers[name].failure:
            yield Verdict(target, False, "it failed")
        elif speedup is None:
            yield Verdict(target, None, "")
        elif name in results.native:
            yield Verdict(target, speedup >= least, f"{speedup:.2f}")
        else:
            yield Verdict(target, None, f"this CPU lacks the instructions; {speedup:.2f} without")
    for name, least in LEAST_COSINES.items():
        target = f"MiniLM's embeddings in {name} keep a cosine of {least} with fp32's"
        cosine = results.cosines.get(name)
        if cosine is None:
            yield Verdict(target, False, "it failed")
        else:
            yield Verdict(target, cosine >= least, f"{cosine:.6f}")


def _judge_rivals(race: Race) -> Iterator[Verdict]:
    for title, rivals, least in BATCHING_RIVALS[race.name]:
        target = f"{race.title}: `batch` is at least {least:g} times as fast as {title}"
        live, frozen = (race.speedup(peer, *rivals) for peer in ("live", "frozen"))
        if race.peers["live"].failure:
            yield Verdict(target, False, "it failed")
        elif live is None:
            yield Verdict(target, None, "")
        else:
            engine = f", and its engine {frozen:.2f}" if frozen else ""
            yield Verdict(target, live >= least, f"{live:.2f}{engine}")


def _judge_uneven(race: Race) -> Iterator[Verdict]:
    target = f"{race.title}: uneven lengths take at most {UNEVEN_COST} times the {{}} of even ones"
    time = race.speedup("even", "live")
    if time is None:
        yield Verdict(target.format("time and memory"), False, "it failed")
        return
    memory = race.peers["live"].peak_bytes / race.peers["even"].peak_bytes
    for what, ratio in [("time", time), ("memory", memory)]:
        yield Verdict(target.format(what), ratio <= UNEVEN_COST, f"{ratio:.2f}")


def _judge_step(race: Race) -> Iterator[Verdict]:
    step, ours = STEPS[race.name], race.peers.get("live")
    rivals = " and ".join(PEERS[rival].title for rival in step.rivals)
    speed = f"{race.title}: a step is at least {step.speedup:g} times as fast as {rivals}"
    memory = f"{race.title}: a step takes no more memory than eager's"
    unknown = (False, "it failed") if ours and ours.failure else (None, "")

    speedup = race.speedup("live", *step.rivals)
    if speedup and (speedup < step.speedup or all(map(race.seconds, step.rivals))):
        yield Verdict(speed, speedup >= step.speedup, f"{speedup:.2f}")
    else:
        yield Verdict(speed, *unknown)

    if not step.bounds_memory:
        return
    if ours and race.speedup("live", "eager"):
        share = ours.peak_bytes / race.peers["eager"].peak_bytes
        yield Verdict(memory, share <= 1, f"{share:.0%} of it")
    else:
        yield Verdict(memory, *unknown)


def _judge_hooks(cost: HookCost) -> Verdict:
    target = f"{cost.title}: a storing hook on each layer costs under {HOOK_COST:.0%}"
    if cost.failure:
        return Verdict(target, False, "it failed")
    extra = median(cost.extras)
    return Verdict(target, extra < HOOK_COST, f"{extra:+.1%}")


def _judge_engines(engines: Engines) -> Iterator[Verdict]:
    if engines.failure:
        yield Verdict("Engines: each is saved, loaded and right", False, "one failed")
        return
    assert engines.library
    assert engines.first_answers
    size = engines.library.stripped_bytes
    foreign = [name for name in engines.library.needs if not SYSTEM_LIBRARY.match(name)]
    yield Verdict(
        f"The stripped library is under {LIBRARY_BYTES / 1e6:g} MB, and needs only libc, libm and "
        "OpenMP",
        size < LIBRARY_BYTES and not foreign,
        ", and needs ".join([f"{size / 1e6:.2f} MB", *foreign]),
    )
    first = engines.first_answers
    yield Verdict(
        f"{first.title}: the executable's first answer takes at most {FIRST_ANSWER_SHARE:.0%} of "
        "ONNX Runtime's time",
        first.share_of_rival <= FIRST_ANSWER_SHARE,
        f"{first.share_of_rival:.0%}",
    )
    memory = first.peak_bytes["engine"] / first.weight_bytes
    yield Verdict(
        f"{first.title}: the executable's memory is under {MEMORY_OVER_WEIGHTS} times the weights",
        memory < MEMORY_OVER_WEIGHTS,
        f"{memory:.2f}",
    )
    costs = {each.title: median(each.seconds) for each in engines.plannings}
    yield _every(
        f"Planning a new shape costs under {PLANNING_SECONDS * 1e3:g} ms",
        [Check(s < PLANNING_SECONDS, f"{title} {s * 1e3:.2f} ms") for title, s in costs.items()],
    )
    extras = {each.title: median(each.ratios) - 1 for each in engines.speeds}
    yield _every(
        f"An engine is as fast as `freeze=True`, to within {ENGINE_NOISE:.0%}",
        [Check(x <= ENGINE_NOISE, f"{title} takes {x:.0%} longer") for title, x in extras.items()],
    )


def _judge_inference(results: Results) -> Iterator[Verdict]:
    races = results.races
    transformers = [(race, race.rows) for race in races if race.rows]
    yield _mean_speedup(results, "ONNX Runtime's", ORT, MEAN_OVER_ORT)
    yield _every(
        "Frozen: no workload is slower than the fastest of ONNX Runtime, OpenVINO and Inductor",
        [_ratio(results, race, "frozen", BEST_PEER, 1.0) for race in races],
    )
    yield _mean_speedup(results, "that fastest peer's", BEST_PEER, MEAN_OVER_BEST)
    for name in PEAK_WORKLOADS:
        yield _share_of_peak(results, name, "frozen", "the FMA peak", results.peak, PEAK_SHARE)
    avx2 = "the AVX2 peak with AVX2 alone"
    yield _share_of_peak(results, AVX2_WORKLOAD, "avx2", avx2, results.avx2_peak, AVX2_SHARE)
    yield _every(
        f"Frozen: two threads are at least {SCALING} times as fast as one on the large workloads",
        [_scaling(race) for race in races if race.name in LARGE],
    )
    yield _every(
        "Live: transformers take at most 15% longer than frozen, or 35% below 128 rows",
        [
            _ratio(results, race, "live", ("frozen",), 1 / (1.15 if rows >= 128 else 1.35))
            for race, rows in transformers
        ],
    )
    for rival, title in [("eager", "eager"), ("inductor", "Inductor")]:
        yield _every(
            f"Live: every workload beats {title}",
            [_ratio(results, race, "live", (rival,), 1.0) for race in races],
        )
    yield _every(
        "Cold start: the compile and first call take at most two eager calls and 100 ms",
        [
            Check(
                not start.failure and start.first_seconds <= start.limit_seconds,
                f"{start.title} {start.peer}",
            )
            for start in results.cold_starts
        ],
    )


def _near_peak(results: Results, race: Race, peer: str) -> bool:
    return (race.share_of_peak(peer, results.peak) or 0) >= NEAR_PEAK


def _ratio(results: Results, race: Race, peer: str, over: tuple[str, ...], least: float) -> Check:
    if peer in race.peers and race.peers[peer].failure:
        return Check(False, f"{race.title} failed")
    speedup = race.speedup(peer, *over)
    if speedup is None:
        return Check(None, race.title)
    met = speedup >= least or _near_peak(results, race, peer)
    if met and not _all_entered(race, over):
        return Check(None, race.title)
    return Check(met, f"{race.title} takes {1 / speedup - 1:.0%} longer")


def _all_entered(race: Race, rivals: tuple[str, ...]) -> bool:
    """Whether none was left out of the run. One that failed has lost."""
    return all(rival in race.peers or PEERS[rival].fused for rival in rivals)


def _share_of_peak(
    results: Results, name: str, peer: str, title: str, peak: Peak | None, least: float
) -> Verdict:
    target = f"Frozen: {WORKLOADS[name].title} reaches {least:.0%} of {title}"
    race = next((race for race in results.races if race.name == name), None)
    if race is None or peer not in race.peers or peak is None:
        return Verdict(target, None, "")
    share = race.share_of_peak(peer, peak)
    if share is None:
        return Verdict(target, False, "it failed")
    return Verdict(target, share >= least, f"{share:.1%} of {peak.flops / 1e9:.0f} GFLOP/s")


def _scaling(race: Race) -> Check:
    if "one_thread" not in race.peers:
        return Check(None, race.title)
    if race.scaling is None:
        return Check(False, f"{race.title} failed")
    return Check(race.scaling >= SCALING, f"{race.title} {race.scaling:.2f}")


def _every(target: str, checks: list[Check]) -> Verdict:
    missed = [check.detail for check in checks if check.met is False]
    unknown = [check.detail for check in checks if check.met is None]
    if missed:
        return Verdict(target, False, "; ".join(missed))
    if len(unknown) == len(checks):
        return Verdict(target, None, "")
    if unknown:
        return Verdict(target, None, "nothing to compare for " + "; ".join(unknown))
    return Verdict(target, True, f"on {len(checks)} of {len(checks)}")


def _mean_speedup(results: Results, whose: str, rivals: tuple[str, ...], least: float) -> Verdict:
    target = f"Frozen: the geometric mean is at least {least} times {whose} speed"
    measured, credited = [], []
    for race in results.races:
        if (speedup := race.speedup("frozen", *rivals)) and _all_entered(race, rivals):
            measured.append(speedup)
            near_peak = _near_peak(results, race, "frozen")
            credited.append(max(speedup, least) if near_peak else speedup)
    if len(measured) < len(WORKLOADS):
        return Verdict(target, None, f"{len(measured)} of {len(WORKLOADS)} workloads compared")
    mean = geometric_mean(credited)
    detail = f"{geometric_mean(measured):.2f}"
    if credited != measured:
        detail += f", or {mean:.2f} counting {least} for those at {NEAR_PEAK:.0%} of peak"
    return Verdict(target, round(mean, 9) >= least, detail)
