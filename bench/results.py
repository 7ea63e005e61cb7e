"""What a run measured."""

from dataclasses import dataclass, field
from statistics import median


@dataclass
class Measurement:
    """One peer on one workload. If `failure` is set, the figures mean nothing."""

    failure: str | None = None
    export_seconds: float | None = None  # None if there is no export, or an earlier run made it
    compile_seconds: float = 0.0  # with the first call
    compile_cached: bool = False
    rounds: list[float] = field(default_factory=list)  # each round's median seconds per call
    error: float = 0.0
    peak_bytes: int = 0
    profile: str = ""

    @property
    def seconds(self) -> float:
        return median(self.rounds)


@dataclass
class Race:
    """Every peer on one workload."""

    name: str
    title: str
    rows: int | None
    flops: int
    peers: dict[str, Measurement] = field(default_factory=dict)

    def _fastest(self, *peers: str) -> Measurement | None:
        """None if none of them ran and was right."""
        ran = [self.peers[name] for name in peers if name in self.peers]
        right = [each for each in ran if not each.failure]
        return min(right, key=lambda each: each.seconds, default=None)

    def seconds(self, *peers: str) -> float | None:
        fastest = self._fastest(*peers)
        return fastest.seconds if fastest else None

    def speedup(self, peer: str, *over: str) -> float | None:
        """The median of the ratios within each round, in which a slow spell cancels out."""
        ours, theirs = self._fastest(peer), self._fastest(*over)
        if ours is None or theirs is None:
            return None
        return median(b / a for a, b in zip(ours.rounds, theirs.rounds, strict=True))

    @property
    def scaling(self) -> float | None:
        """The speed of two threads over one's. A run on two threads needs no peer for them."""
        two = "two_threads" if "two_threads" in self.peers else "frozen"
        return self.speedup(two, "one_thread")

    def share_of_peak(self, peer: str, peak: "Peak") -> float | None:
        seconds = self.seconds(peer)
        return self.flops / seconds / peak.flops if seconds else None


@dataclass
class Peak:
    flops: float  # per second
    instruction_set: str


@dataclass
class ColdStart:
    """Rushlight's first answer in a fresh process. Times are in seconds."""

    title: str
    peer: str
    failure: str | None = None
    import_seconds: float = 0.0
    first_seconds: float = 0.0  # the compile and the first call
    eager_seconds: float = 0.0
    system_seconds: float = 0.0  # that all threads spent in the kernel before the first answer

    @property
    def limit_seconds(self) -> float:
        return 2 * self.eager_seconds + 0.1


@dataclass
class HookCost:
    """Seconds of pairs of neighbouring calls, one without hooks and one with them."""

    title: str
    failure: str | None = None
    plain: list[float] = field(default_factory=list)
    hooked: list[float] = field(default_factory=list)

    @property
    def extras(self) -> list[float]:
        """How much longer the hooked call took in each pair, as a fraction."""
        return [b / a - 1 for a, b in zip(self.plain, self.hooked, strict=True)]


@dataclass
class Soak:
    """The rise in resident memory over a long run of lazy steps."""

    title: str
    steps: int
    failure: str | None = None
    grown_bytes: int = 0


@dataclass
class Library:
    stripped_bytes: int
    needs: list[str]  # the shared libraries that it links


@dataclass
class FirstAnswers:
    """Fresh processes that each load a model's file and answer once. The dicts are by peer."""

    title: str
    weight_bytes: int
    seconds: dict[str, list[float]] = field(default_factory=dict)  # of each round
    peak_bytes: dict[str, int] = field(default_factory=dict)

    @property
    def share_of_rival(self) -> float:
        """The median of the executable's time over the fastest other peer's in the same round."""
        rivals = [rounds for peer, rounds in self.seconds.items() if peer != "engine"]
        pairs = zip(self.seconds["engine"], min(rivals, key=median), strict=True)
        return median(ours / theirs for ours, theirs in pairs)


@dataclass
class Planning:
    title: str
    seconds: list[float]  # what each new shape cost


@dataclass
class EngineSpeed:
    """Pairs of neighbouring samples, one of `freeze=True` and one of a loaded engine."""

    title: str
    frozen: list[float]  # seconds per call
    ratios: list[float]  # the engine's time over that


@dataclass
class Engines:
    """If `failure` is set, this holds what was measured before it."""

    failure: str | None = None
    library: Library | None = None
    first_answers: FirstAnswers | None = None
    plannings: list[Planning] = field(default_factory=list)
    speeds: list[EngineSpeed] = field(default_factory=list)


@dataclass
class Precisions:
    """The dicts are by precision. If `failure` is set, they hold what was measured before it."""

    race: Race
    native: list[str]  # those that the CPU has instructions for
    failure: str | None = None
    file_bytes: dict[str, int] = field(default_factory=dict)
    cosines: dict[str, float] = field(default_factory=dict)  # the least, of any sentence


@dataclass
class Generation:
    """Calls of `generate` by each peer in turn."""

    title: str
    prompt_tokens: int
    new_tokens: int
    weight_bytes: int  # that each token reads
    bandwidths: list[float] = field(default_factory=list)  # bytes a second, as of each turn
    seconds: dict[str, list[float]] = field(default_factory=dict)  # of each whole call
    step_seconds: dict[str, list[float]] = field(default_factory=dict)  # each call's median step

    def speedup(self, peer: str) -> float:
        pairs = zip(self.seconds["eager"], self.seconds[peer], strict=True)
        return median(theirs / ours for theirs, ours in pairs)

    def token_seconds(self, peer: str) -> float:
        """With its share of the prompt's pass, and of all that `generate` does in Python."""
        return median(self.seconds[peer]) / self.new_tokens

    def bandwidth_share(self, peer: str) -> float:
        pairs = zip(self.seconds[peer], self.bandwidths, strict=True)
        read = self.weight_bytes * self.new_tokens
        return median(read / seconds / bandwidth for seconds, bandwidth in pairs)


@dataclass
class Generations:
    """If `failure` is set, this holds what was measured before it."""

    failure: str | None = None
    cases: list[Generation] = field(default_factory=list)


@dataclass
class Results:
    machine: str
    threads: int
    versions: dict[str, str]
    peak: Peak
    races: list[Race] = field(default_factory=list)  # of inference
    cold_starts: list[ColdStart] = field(default_factory=list)
    steps: list[Race] = field(default_factory=list)
    hooks: HookCost | None = None
    engines: Engines | None = None
    precisions: Precisions | None = None
    batches: list[Race] = field(default_factory=list)  # of ragged examples
    updates: list[Race] = field(default_factory=list)  # of steps on lazy tensors
    soak: Soak | None = None
    generation: Generations | None = None
    avx2_peak: Peak | None = None
