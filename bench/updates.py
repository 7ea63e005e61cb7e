"""Whole training steps, the optimiser's included, on lazy tensors and beside their rivals."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from bench import steps, workloads
from bench.peers import Eager, Peer, Setting, check_native
from bench.trial import SteadyTrial, allocated_bytes, checked_error
from bench.workloads import Workload

NAME = "lazy"
BATCHES = 64  # different ones, so that the gradients do not die away while the clock runs
SETTLING_STEPS = 3  # after which nothing may compile
CHECKED_STEPS = 6
LOSS_TOLERANCE = 1e-3  # Adam turns a gradient that is only rounding into a whole step
SOAKED, SOAK_STEPS, SOAK_START = "mlp_adam", 10_000, 500


@dataclass(frozen=True, kw_only=True)
class Update(Workload):
    optimiser: Callable[..., torch.optim.Optimizer]
    peers: tuple[str, ...]
    speedup: float  # promised over eager


def _mlp() -> nn.Module:
    return steps.Classifier(workloads.mlp(), 10, batch=32)


UPDATES = {
    update.name: update
    for update in [
        Update(
            SOAKED,
            "MLP 64-128-128-10, batch 32, Adam",
            _mlp,
            (32, 64),
            "torch.nn",
            optimiser=torch.optim.Adam,
            peers=("eager", "fused", "torchscript", "lazy"),
            speedup=1 / 1.5,
        ),
        Update(
            "minilm_adamw",
            f"MiniLM-L6 {steps.BATCH}x64, AdamW",
            steps.minilm,
            (steps.BATCH, 64),
            workloads.WORKLOADS["minilm"].module,
            takes_tokens=True,
            optimiser=torch.optim.AdamW,
            peers=("eager", "fused", "lazy"),
            speedup=1.2,
        ),
    ]
}


class Loop(Eager):
    """A training loop as its user writes it."""

    fused: bool | None = None

    def start(self, x: Tensor, update: Update) -> Callable[[], Tensor]:
        order = torch.Generator().manual_seed(0)
        shuffled = (x.take(torch.randperm(x.numel(), generator=order)) for _ in range(BATCHES))
        batches = itertools.cycle([self.move(batch.view_as(x)) for batch in shuffled])
        model = self.move(self.model.train())
        self.optimiser = optimiser = update.optimiser(model.parameters(), lr=1e-4, fused=self.fused)
        finish = self.finisher()

        def step() -> Tensor:
            optimiser.zero_grad()
            with torch.enable_grad():
                loss: Tensor = model(next(batches))
                loss.backward()
            optimiser.step()
            finish()
            return loss

        return step

    def move(self, value: Any) -> Any:
        return value

    def finisher(self) -> Callable[[], None]:
        """What ends each step, and waits for its results."""
        return lambda: None


class FusedLoop(Loop):
    fused = True


class TorchScriptLoop(Loop):
    def __init__(self, setting: Setting) -> None:
        from torch._lazy import ts_backend

        super().__init__(setting)
        ts_backend.init()

    def move(self, value: Any) -> Any:
        return value.to("lazy")

    def finisher(self) -> Callable[[], None]:
        return lambda: torch._lazy.mark_step(wait=True)


class LazyLoop(Loop):
    def move(self, value: Any) -> Any:
        from rushlight import lazy

        return lazy.wrap(value)

    def finisher(self) -> Callable[[], None]:
        from rushlight import lazy

        return lazy.sync

    def check(self, calls: int) -> None:
        import rushlight

        if calls <= SETTLING_STEPS:
            self.compiles = rushlight.counters()["compiles"]
        check_native(self.compiles, calls, syncs=calls)


PEERS = {
    peer.name: peer
    for peer in [
        Peer("eager", "eager", "torch", Loop),
        Peer("fused", "eager, with `fused=True`", "torch", FusedLoop),
        Peer("torchscript", "`torch._lazy`", "torch._lazy", TorchScriptLoop),
        Peer("lazy", "`rushlight.lazy`", "rushlight", LazyLoop),
    ]
}


class UpdateTrial(SteadyTrial):
    """Peers take different numbers of steps, so it is the first few losses that are compared."""

    def __init__(self, peer: Peer, setting: Setting, update: Update) -> None:
        super().__init__(peer, setting)
        self.update = update
        self.losses: list[Tensor] = []

    def verify(self) -> float:
        while len(self.losses) < CHECKED_STEPS:
            self.runner.check(self.calls)
            self.losses.append(self.result.detach().cpu())
            self._time(1)
        self.runner.check(self.calls)
        if self.calls == CHECKED_STEPS + 1:
            step = Loop(self.setting).start(self.example.input, self.update)
            self.expected = torch.stack([step() for _ in self.losses])
        return checked_error(torch.stack(self.losses), self.expected, LOSS_TOLERANCE)

    def soak(self) -> int:
        """How far memory rises over many steps, in each of which the learning rate is new."""
        self.compile()
        assert isinstance(self.runner, Loop)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(self.runner.optimiser, SOAK_STEPS)
        for step in range(SOAK_START + SOAK_STEPS):
            if step == SOAK_START:
                before = allocated_bytes()
            self._time(1)
            schedule.step()
        self.verify()
        return allocated_bytes() - before

    def _baseline(self) -> int:
        import torch._dynamo  # noqa: F401 - every optimiser imports it, which is no peer's wait

        return super()._baseline()

    def _compile(self) -> Callable[[], Any]:
        assert isinstance(self.runner, Loop)
        return self.runner.start(self.example.input, self.update)
