"""Hugging Face's `generate` on models of real shapes with seeded weights, beside eager's.

One process takes the peers in turn, so that all read the same weights from the same pages.
"""

import itertools
import os
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn

from bench import machine
from bench.race import progress
from bench.results import Generation, Generations
from bench.trial import checked_error
from bench.worker import Worker, WorkerError

NAME = "generation"
ROUNDS_PER_TURN = 3  # of the benchmark's, since a turn here takes seconds
OTHER_TURNS = 2  # of the cases that have no target
CHECKED_TOKENS = 4  # whose logits are compared too, and which compile every graph
VOCABULARY = 49152


def gpt2() -> Any:
    import transformers

    return transformers.GPT2Config(eos_token_id=None, pad_token_id=0)


def llama() -> Any:
    """Has the sizes of SmolLM2-135M."""
    import transformers

    return transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
        eos_token_id=None,
        pad_token_id=0,
    )


@dataclass(frozen=True)
class Case:
    title: str
    configuration: Callable[[], Any]
    prompt_tokens: int
    new_tokens: int
    settings: dict[str, Any] = field(default_factory=dict)


# The first has the targets. It meets more lengths than a program keeps plans for.
CASES = [
    Case("GPT-2, greedy", gpt2, 16, 96),
    Case("GPT-2, 4 beams", gpt2, 16, 16, {"num_beams": 4}),
    Case("GPT-2, long prompt", gpt2, 512, 24),
    Case("GPT-2, long prompt, static cache", gpt2, 512, 24, {"cache_implementation": "static"}),
    Case("Llama 135M, greedy", llama, 16, 32),
]


def measure(scratch: Path, threads: int, rounds: int, *, quick: bool) -> Generations:
    meter = scratch / "read_bandwidth"
    machine.build_program(meter, "-march=native", "-fopenmp")
    turns = max(1, rounds // ROUNDS_PER_TURN)
    results = Generations()
    for case in CASES[:1] if quick else CASES:
        progress(f"  {case.title}")
        try:
            with Worker(case, threads) as worker:
                results.cases.append(
                    worker.call(
                        time_turns, turns if case is CASES[0] else min(turns, OTHER_TURNS), meter
                    )
                )
        except WorkerError as error:
            results.failure = f"{case.title}: {error}"
            break
    return results


def weight_bytes(model: nn.Module) -> int:
    """What a token must read. Of an embedding it reads one row, unless that is also the head."""
    layers = [layer for layer in model.modules() if not isinstance(layer, nn.Embedding)]
    return sum(weight.nbytes for layer in layers for weight in layer.parameters(recurse=False))


def read_bandwidth(meter: Path) -> float:
    environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    return float(subprocess.check_output([meter], env=environment, text=True))


def time_turns(case: Case, turns: int, meter: Path) -> Generation:
    import transformers

    import rushlight

    torch.manual_seed(0)
    model: Any = transformers.AutoModelForCausalLM.from_config(case.configuration()).eval()
    prompt = torch.randint(1, VOCABULARY, (1, case.prompt_tokens))
    inputs = {"input_ids": prompt, "attention_mask": torch.ones_like(prompt), **case.settings}
    peers = {"eager": model}
    for name in ("live", "frozen"):
        peers[name] = rushlight.compile(model, freeze=name == "frozen", fullgraph=True)
    _check_logits(list(peers.values()), inputs, case.new_tokens)

    rushlight.reset_counters()
    result = Generation(case.title, case.prompt_tokens, case.new_tokens, weight_bytes(model))
    for _ in range(turns):
        texts = []
        for name, peer in peers.items():
            text, seconds, step_seconds = _time_call(peer, inputs, case.new_tokens)
            texts.append(text)
            result.seconds.setdefault(name, []).append(seconds)
            result.step_seconds.setdefault(name, []).append(step_seconds)
        result.bandwidths.append(read_bandwidth(meter))
        if not all(torch.equal(text, texts[0]) for text in texts):
            raise ValueError("the tokens are not eager's")
    counters = {name: count for name, count in rushlight.counters().items() if count}
    if counters != {"runs": 2 * turns * case.new_tokens}:
        raise RuntimeError(f"the tokens were not all native, with no compile: {counters}")
    return result


def _check_logits(peers: list[Any], inputs: dict[str, Any], new_tokens: int) -> None:
    """Stops early by a criterion, so that a static cache has the size that it will be timed at."""
    end = inputs["input_ids"].shape[1] + CHECKED_TOKENS

    def is_done(text: Tensor, _scores: Tensor) -> Tensor:
        return torch.full(text.shape[:1], text.shape[1] >= end)

    settings = {"output_logits": True, "return_dict_in_generate": True}
    expected, *others = (
        peer.generate(**inputs, **settings, max_new_tokens=new_tokens, stopping_criteria=[is_done])
        for peer in peers
    )
    for found in others:
        checked_error(torch.stack(found.logits), torch.stack(expected.logits))


def _time_call(peer: Any, inputs: dict[str, Any], new_tokens: int) -> tuple[Tensor, float, float]:
    """The tokens, the seconds of the whole call, and the median from one token to the next."""
    stamps: list[float] = []

    def stamp(_text: Tensor, scores: Tensor) -> Tensor:
        stamps.append(time.perf_counter())
        return scores

    start = time.perf_counter()
    text = peer.generate(**inputs, max_new_tokens=new_tokens, logits_processor=[stamp])
    seconds = time.perf_counter() - start
    return text, seconds, median(b - a for a, b in itertools.pairwise(stamps))
