"""What a storing hook on each of BERT-base's layers costs a compiled model.

The difference is smaller than that between two processes, so one process calls both in turn.
"""

import copy
import time
from functools import partial

import torch
from torch import Tensor, nn

from bench.peers import check_native
from bench.store import Store
from bench.trial import checked_error

NAME = "hooks"
WORKLOAD = "bert"
PAIRS_PER_ROUND = 6


def add_hooks(model: nn.Module) -> dict[int, Tensor]:
    """Returns where each call leaves its layers' outputs."""
    stored: dict[int, Tensor] = {}

    def store(index: int, _layer: nn.Module, _inputs: object, output: Tensor) -> None:
        stored[index] = output

    for index, layer in enumerate(model.get_submodule("model.encoder.layer").children()):
        layer.register_forward_hook(partial(store, index))
    return stored


def time_pairs(store: Store, rounds: int) -> tuple[list[float], list[float]]:
    """The seconds of each call without hooks, and of its neighbour with them."""
    import rushlight

    plain, x = store.model(), store.example().input
    hooked = copy.deepcopy(plain, {id(weight): weight for weight in plain.parameters()})
    stored = add_hooks(hooked)
    hooked(x)
    expected = dict(stored)

    seconds: dict[nn.Module, list[float]] = {
        rushlight.compile(model, fullgraph=True): [] for model in (plain, hooked)
    }
    order = list(seconds)
    for fast in order:
        fast(x)
    compiles = rushlight.counters()["compiles"]
    pairs = rounds * PAIRS_PER_ROUND
    for _ in range(pairs):
        stored.clear()
        for fast in order:
            start = time.perf_counter()
            fast(x)
            seconds[fast].append(time.perf_counter() - start)
        order.reverse()

    check_native(compiles, 2 * pairs)
    checked_error(torch.stack(list(stored.values())), torch.stack(list(expected.values())))
    without, with_hooks = seconds.values()
    return without, with_hooks
