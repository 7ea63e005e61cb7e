"""Results as Markdown, laid out so that it also reads well in a terminal."""

from collections.abc import Callable, Iterator
from statistics import geometric_mean, median, quantiles

from bench import batching, precision, targets, updates
from bench.peers import EVERY_PEER, PEERS, Peer
from bench.results import Engines, FirstAnswers, Generations, Measurement, Precisions, Race, Results

RIVALS = {
    "eager": ("eager",),
    "Inductor": ("inductor",),
    "ORT": targets.ORT,
    "OpenVINO": ("openvino",),
    "best": targets.BEST_PEER,
}


def markdown(results: Results, brief: bool) -> str:
    """The whole report, or if `brief`, only what someone tuning a kernel looks at."""
    sections = [_heading(results)]
    if races := results.races:
        sections += [_times(races, "call"), _speedups(races), _shares_of_peak(results)]
        sections += [_scaling(races), _avx2(results)]
        if not brief:
            sections += [_compile_times(races), _memory(races), _errors(races)]
            sections += [_cold_starts(results)]
    if steps := results.steps:
        sections += [_times(steps, "training step"), _step_speedups(steps), _step_memory(steps)]
        if not brief:
            sections += [_first_steps(steps), _gradient_errors(steps)]
    sections += [_hooks(results), *_engines(results.engines or Engines())]
    sections += map(_batching, results.batches)
    sections += map(_update, results.updates)
    sections += _precisions(results.precisions) if results.precisions else []
    sections += [_generation(results.generation or Generations())]
    sections += ["" if brief else _verdicts(results)]
    sections += [*_profiles(results), _failures(results)]
    return "\n\n".join(section for section in sections if section) + "\n"


def _table(title: str, note: str, rows: list[list[str]]) -> str:
    """The first row is the header; every column but the first is set to the right."""
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    lines = []
    for first, *rest in [rows[0], rule, *rows[1:]]:
        cells = [cell.rjust(width) for cell, width in zip(rest, widths[1:], strict=True)]
        lines.append(f"| {' | '.join([first.ljust(widths[0]), *cells])} |")
    return "\n".join([f"## {title}", "", note, "", *lines])


def _by_peer(races: list[Race], cell: Callable[[Race, Measurement], str]) -> list[list[str]]:
    def text(race: Race, peer: str) -> str:
        if peer not in race.peers:
            return ""
        return "failed" if race.peers[peer].failure else cell(race, race.peers[peer])

    peers = [peer for peer in PEERS if any(peer in race.peers for race in races)]
    header = ["workload", *(PEERS[peer].title for peer in peers)]
    rows = [[race.title, *(text(race, peer) for peer in peers)] for race in races]
    return [header, *rows]


def _figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def _wait(_: Race, each: Measurement) -> str:
    export = f"{each.export_seconds:.0f} + " if each.export_seconds else ""
    return export + _figure(each.compile_seconds) + (" cached" if each.compile_cached else "")


def _mebibytes(_: Race, each: Measurement) -> str:
    return f"{each.peak_bytes / 2**20:.0f}"


def _error(_: Race, each: Measurement) -> str:
    return f"{each.error:.0e}"


def _heading(results: Results) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    return (
        f"# Benchmark\n\n{results.machine}, {results.threads} threads, fp32. Measured FMA peak: "
        f"{results.peak.flops / 1e9:.0f} GFLOP/s with {results.peak.instruction_set}.\n{versions}."
    )


def _milliseconds(_: Race, each: Measurement) -> str:
    text = _figure(each.seconds * 1e3)
    if len(each.rounds) < 2:
        return text
    low, _middle, high = quantiles(each.rounds, method="inclusive")
    return f"{text} ±{(high - low) / 2 / each.seconds:.0%}"


def _times(races: list[Race], unit: str) -> str:
    note = "The median of the rounds, and half of their interquartile range."
    return _table(f"Milliseconds per {unit}", note, _by_peer(races, _milliseconds))


def _speedups(races: list[Race]) -> str:
    columns = [["workload", *(race.title for race in races), "geometric mean"]]
    for peer in ("live", "frozen"):
        for title, rival in RIVALS.items():
            ratios = [race.speedup(peer, *rival) for race in races]
            if known := [ratio for ratio in ratios if ratio]:
                ratios.append(geometric_mean(known))
                columns.append([f"{peer} / {title}", *(f"{r:.2f}" if r else "" for r in ratios)])
    if len(columns) == 1:
        return ""
    note = (
        "The median of the rounds' ratios: above 1, Rushlight is faster.\n"
        "ORT is the faster of ONNX Runtime's two exports, and best the fastest rival but eager."
    )
    return _table("Rushlight's speed", note, [list(row) for row in zip(*columns, strict=True)])


def _shares_of_peak(results: Results) -> str:
    peak = results.peak.flops
    rows = _by_peer(results.races, lambda race, each: f"{race.flops / each.seconds / peak:.0%}")
    work = ["GFLOP", *(f"{race.flops / 1e9:.3g}" for race in results.races)]
    for row, cell in zip(rows, work, strict=True):
        row.insert(1, cell)
    note = "Counts matmuls, direct convolutions and attention."
    return _table("Share of the FMA peak", note, rows)


def _scaling(races: list[Race]) -> str:
    rows = [
        [race.title, _milliseconds(race, race.peers["one_thread"]), f"{race.scaling:.2f}"]
        for race in races
        if race.scaling
    ]
    header = ["workload", "ms on one thread", "speed of two over one"]
    note = "Rushlight frozen. The ratio is the median of the rounds'."
    return _table("Threads", note, [header, *rows]) if rows else ""


def _avx2(results: Results) -> str:
    if not (peak := results.avx2_peak):
        return ""
    rows = [
        [race.title, _milliseconds(race, race.peers["avx2"]), f"{share:.0%}"]
        for race in results.races
        if (share := race.share_of_peak("avx2", peak))
    ]
    note = (
        f"Rushlight frozen, with RUSHLIGHT_ISA=avx2. That peak is {peak.flops / 1e9:.0f} GFLOP/s."
    )
    return _table("AVX2 alone", note, [["workload", "ms", "share of the AVX2 peak"], *rows])


def _compile_times(races: list[Race]) -> str:
    note = (
        "The compile and the first call. ORT and OpenVINO start from an ONNX file; if this run\n"
        "made it, the export's time stands before the plus sign."
    )
    return _table("Seconds to the first answer", note, _by_peer(races, _wait))


def _memory(races: list[Race]) -> str:
    note = (
        "The rise in the peak resident size of the peer's own process, from loading the model to\n"
        "the last call. The ONNX export and Inductor's C++ compiler are not counted."
    )
    return _table("Peak memory in MiB", note, _by_peer(races, _mebibytes))


def _errors(races: list[Race]) -> str:
    note = "The largest difference from eager's output, over that output's largest magnitude."
    return _table("Error", note, _by_peer(races, _error))


def _step_speedups(steps: list[Race]) -> str:
    rows = [["workload", "over eager", "over Inductor"]]
    for race in steps:
        ratios = [race.speedup("live", rival) for rival in ("eager", "inductor")]
        rows.append([race.title, *(f"{ratio:.2f}" if ratio else "" for ratio in ratios)])
    note = "The median of the rounds' ratios: above 1, Rushlight is faster."
    return _table("Rushlight's speed in training", note, rows)


def _step_memory(steps: list[Race]) -> str:
    note = (
        "The peak resident size of the peer's own process in the steps after the first, less\n"
        "libraries' code and the size before loading the model. Weights and gradients count."
    )
    return _table("Peak memory of a step in MiB", note, _by_peer(steps, _mebibytes))


def _first_steps(steps: list[Race]) -> str:
    note = "The compile, and the first forward and backward pass."
    return _table("Seconds to the first gradients", note, _by_peer(steps, _wait))


def _gradient_errors(steps: list[Race]) -> str:
    note = "The largest distance of a parameter's gradient from eager's, over its length."
    return _table("Error of the gradients", note, _by_peer(steps, _error))


def _hooks(results: Results) -> str:
    cost = results.hooks
    if cost is None or cost.failure:
        return ""
    low, extra, high = quantiles(cost.extras, method="inclusive")
    times = [_figure(median(seconds) * 1e3) for seconds in (cost.plain, cost.hooked)]
    rows = [
        ["workload", "ms without", "ms with", "cost", "its quartiles"],
        [cost.title, *times, f"{extra:+.1%}", f"{low:+.1%} to {high:+.1%}"],
    ]
    note = f"The cost is the median over {len(cost.plain)} pairs of calls in one process."
    return _table("A storing hook on each layer", note, rows)


def _cold_starts(results: Results) -> str:
    if not results.cold_starts:
        return ""
    rows = [["workload", "import", "compile and first call", "eager call", "limit", "system time"]]
    for start in results.cold_starts:
        times = start.import_seconds, start.first_seconds, start.eager_seconds, start.limit_seconds
        cells = [
            "failed" if start.failure else _figure(seconds * 1e3)
            for seconds in (*times, start.system_seconds)
        ]
        rows.append([f"{start.title}, {start.peer}", *cells])
    note = (
        "A fresh process with no compiler on PATH. The limit is two eager calls and 100 ms. The\n"
        "system time, of all threads in the compile and first call, goes mostly to page faults."
    )
    return _table("Cold start in milliseconds", note, rows)


def _engines(engines: Engines) -> Iterator[str]:
    if library := engines.library:
        size, needs = library.stripped_bytes / 1e6, ", ".join(library.needs)
        yield f"## The library\n\nStripped, it is {size:.2f} MB. It needs {needs}."
    if engines.first_answers:
        yield _first_answers(engines.first_answers)
    if engines.plannings:
        rows = [["model", "median", "slowest"]]
        for plans in engines.plannings:
            costs = median(plans.seconds), max(plans.seconds)
            rows.append([plans.title, *(_figure(seconds * 1e3) for seconds in costs)])
        note = "The time outside kernels in a shape's first run, less that in its second."
        yield _table("Milliseconds to plan a new shape", note, rows)
    if engines.speeds:
        rows = [["workload", "ms frozen", "engine's time over that", "its quartiles"]]
        for speed in engines.speeds:
            low, ratio, high = quantiles(speed.ratios, method="inclusive")
            frozen = _figure(median(speed.frozen) * 1e3)
            rows.append([speed.title, frozen, f"{ratio:.3f}", f"{low:.3f} to {high:.3f}"])
        note = "The median over pairs of samples in one process. The engine has dynamic sizes."
        yield _table("A loaded engine beside `freeze=True`", note, rows)


def _first_answers(first: FirstAnswers) -> str:
    rows = [["peer", "seconds", "peak MiB", "peak over the weights"]]
    for peer, rounds in first.seconds.items():
        title = PEERS[peer].title if peer in PEERS else "`rushlight run`"
        peak = first.peak_bytes[peer]
        memory = [f"{peak / 2**20:.0f}", f"{peak / first.weight_bytes:.2f}"]
        rows.append([title, _figure(median(rounds)), *memory])
    note = (
        "The executable's whole process, beside ONNX Runtime's creation of a session and one run,\n"
        "without Python's start and imports."
    )
    return _table(f"From a file to the first answer of {first.title}", note, rows)


def _batching(race: Race) -> str:
    return _beside(f"{race.title} on a ragged batch", race, batching.PEERS[race.name], "live")


def _update(race: Race) -> str:
    return _beside(race.title, race, [updates.PEERS[name] for name in race.peers], "lazy")


def _beside(title: str, race: Race, peers: list[Peer], ours: str) -> str:
    rows = [["peer", "ms", "ratio", "peak MiB", "first call, s", "error"]]
    for peer in peers:
        each, ratio = race.peers[peer.name], race.speedup(ours, peer.name)
        if each.failure:
            rows.append([peer.title, "failed", "", "", "", ""])
            continue
        time, *rest = (cell(race, each) for cell in (_milliseconds, _mebibytes, _wait, _error))
        rows.append([peer.title, time, f"{ratio:.2f}" if ratio else "", *rest])
    note = (
        "The median of the rounds with half of their interquartile range, and the median of each\n"
        "round's time over Rushlight's. Memory is the peak of the calls after the first."
    )
    return _table(title, note, rows)


def _precisions(results: Precisions) -> Iterator[str]:
    race = results.race
    rows = [["peer", "ms", "speed over Rushlight's fp32", "first call, s", "error"]]
    for peer in (peer for peer in precision.PEERS if peer.name in race.peers):
        each, ratio = race.peers[peer.name], race.speedup(peer.name, "fp32")
        if each.failure:
            rows.append([peer.title, "failed", "", "", ""])
            continue
        time, *rest = (cell(race, each) for cell in (_milliseconds, _wait, _error))
        rows.append([peer.title, time, f"{ratio:.2f}" if ratio else "", *rest])
    note = (
        f"This CPU has instructions for {' and '.join(results.native) or 'neither bf16 nor int8'}. "
        "The error is the largest\ndifference from eager's fp32 output, over its largest magnitude."
    )
    yield _table(f"{race.title} by precision", note, rows)
    rows = [["precision", "BERT-base's file, MB", "MiniLM's least cosine with fp32"]]
    for name, size in results.file_bytes.items():
        cosine = results.cosines.get(name)
        rows.append([name, _figure(size / 1e6), f"{cosine:.6f}" if cosine else ""])
    note = f"The embeddings are the pretrained model's, of {len(precision.SENTENCES)} sentences."
    yield _table("Size and accuracy by precision", note, rows)


def _generation(generation: Generations) -> str:
    if not generation.cases:
        return ""
    rows = [["workload", "tokens", "peer", "ms a token", "ms a step", "speed", "bandwidth used"]]
    for case in generation.cases:
        heading = [case.title, f"{case.prompt_tokens} + {case.new_tokens}"]
        for peer, steps in case.step_seconds.items():
            times = [_figure(each * 1e3) for each in (case.token_seconds(peer), median(steps))]
            share = case.bandwidth_share(peer)
            rows.append([*heading, peer, *times, f"{case.speedup(peer):.2f}", f"{share:.0%}"])
            heading = ["", ""]
    bandwidth = median(each for case in generation.cases for each in case.bandwidths)
    note = (
        "A token's time is the whole call's over the count of new tokens; a step leaves out the\n"
        "prompt. The speed over eager's, and the rate of reading weights over the "
        f"{bandwidth / 1e9:.1f} GB/s\nthat the threads can read, are of whole calls."
    )
    return _table("Text generation", note, rows)


def _verdicts(results: Results) -> str:
    words = {True: "met", False: "MISSED", None: "not measured"}
    lines = [
        f"- {verdict.target}: **{words[verdict.met]}**"
        + (f" ({verdict.detail})" if verdict.detail else "")
        for verdict in targets.judge(results)
    ]
    note = f"An inference workload at {targets.NEAR_PEAK:.0%} of the FMA peak has met its ratio."
    return "\n".join(["## Targets", "", *([note, ""] if results.races else []), *lines])


def _profiles(results: Results) -> Iterator[str]:
    narrow = [results.precisions.race] if results.precisions else []
    for race in results.races + results.steps + results.batches + narrow:
        for peer, each in race.peers.items():
            if each.profile:
                yield f"## {race.title}, {peer}\n\n```\n{each.profile.rstrip()}\n```"


def _failures(results: Results) -> str:
    lines = [
        f"- {race.title}, {EVERY_PEER[peer].title}: {each.failure}"
        for race in results.races + results.steps
        for peer, each in race.peers.items()
        if each.failure
    ]
    lines += [
        f"- {race.title}, {peer.title}: {race.peers[peer.name].failure}"
        for race in results.batches
        for peer in batching.PEERS[race.name]
        if race.peers[peer.name].failure
    ]
    lines += [
        f"- {race.title}, {updates.PEERS[peer].title}: {each.failure}"
        for race in results.updates
        for peer, each in race.peers.items()
        if each.failure
    ]
    lines += [
        f"- {start.title}, cold start, {start.peer}: {start.failure}"
        for start in results.cold_starts
        if start.failure
    ]
    if results.hooks and results.hooks.failure:
        lines.append(f"- {results.hooks.title}, hooks: {results.hooks.failure}")
    if narrow := results.precisions:
        ran = [(peer.title, narrow.race.peers.get(peer.name)) for peer in precision.PEERS]
        lines += [
            f"- {narrow.race.title}, {title}: {each.failure}"
            for title, each in [*ran, ("sizes and cosines", narrow)]
            if each and each.failure
        ]
    if results.engines and results.engines.failure:
        lines.append(f"- Engines: {results.engines.failure}")
    if results.generation and results.generation.failure:
        lines.append(f"- {results.generation.failure}")
    return "\n".join(["## Failures", "", *lines]) if lines else ""
