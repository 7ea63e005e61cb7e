"""Hugging Face's `generate` on models of real shapes with seeded weights, beside eager's.

One process takes the peers in turn, so that all read the same weights from the same pages.
"""

import functools
import gc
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
# Of the benchmark's rounds, since a turn here takes seconds.
ROUNDS_PER_JUDGED_TURN, ROUNDS_PER_TURN = 3, 7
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
    prompt_tokens: int
    new_tokens: int
    settings: dict[str, Any] = field(default_factory=dict)


# It meets more lengths than a program keeps plans for, so each is planned in each call.
JUDGED = Case("GPT-2, greedy", 16, 80)
CASES = {
    gpt2: [
        JUDGED,
        Case("GPT-2, 4 beams", 16, 16, {"num_beams": 4}),
        Case("GPT-2, long prompt", 512, 16),
        Case("GPT-2, long prompt, static cache", 512, 16, {"cache_implementation": "static"}),
    ],
    llama: [Case("Llama 135M, greedy", 16, 24)],
}


def measure(scratch: Path, threads: int, rounds: int, *, quick: bool) -> Generations:
    meter = scratch / "read_bandwidth"
    machine.build_program(meter, "-march=native", "-fopenmp")
    results = Generations()
    for configuration, cases in ({gpt2: [JUDGED]} if quick else CASES).items():
        with Worker(Trial(configuration, meter), threads) as worker:
            for case in cases:
                progress(f"  {case.title}")
                share = ROUNDS_PER_JUDGED_TURN if case is JUDGED else ROUNDS_PER_TURN
                turns = max(1, rounds // share)
                try:
                    results.cases.append(worker.call(Trial.time_turns, case, turns))
                except WorkerError as error:
                    results.failure = f"{case.title}: {error}"
                    return results
    return results


def weight_bytes(model: nn.Module) -> int:
    """What a token must read. Of an embedding it reads one row, unless that is also the head."""
    layers = [layer for layer in model.modules() if not isinstance(layer, nn.Embedding)]
    return sum(weight.nbytes for layer in layers for weight in layer.parameters(recurse=False))


@dataclass
class Trial:
    """One model, whose cases share its compiled forms as a user's calls would."""

    configuration: Callable[[], Any]
    meter: Path

    @functools.cached_property
    def peers(self) -> dict[str, Any]:
        import transformers

        import rushlight

        torch.manual_seed(0)
        model: Any = transformers.AutoModelForCausalLM.from_config(self.configuration()).eval()
        return {
            "eager": model,
            "live": rushlight.compile(model, fullgraph=True),
            "frozen": rushlight.compile(model, freeze=True, fullgraph=True),
        }

    def read_bandwidth(self) -> float:
        environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
        return float(subprocess.check_output([self.meter], env=environment, text=True))

    def time_turns(self, case: Case, turns: int) -> Generation:
        import rushlight

        read = weight_bytes(self.peers["eager"])
        result = Generation(case.title, case.prompt_tokens, case.new_tokens, read)
        prompt = torch.randint(1, VOCABULARY, (1, case.prompt_tokens))
        inputs = {"input_ids": prompt, "attention_mask": torch.ones_like(prompt), **case.settings}
        _check_logits(list(self.peers.values()), inputs, case.new_tokens)
        gc.freeze()  # or a collection over all that was imported would fall to one peer
        rushlight.reset_counters()
        for _ in range(turns):
            texts = []
            for name, peer in self.peers.items():
                text, seconds, step_seconds = _time_call(peer, inputs, case.new_tokens)
                texts.append(text)
                result.seconds.setdefault(name, []).append(seconds)
                result.step_seconds.setdefault(name, []).append(step_seconds)
            result.bandwidths.append(self.read_bandwidth())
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
