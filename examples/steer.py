"""Collects distilgpt2's activations with one hook, and steers what it writes with another."""

from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import rushlight

MODEL = "distilbert/distilgpt2"
LAYER = 3
STRENGTH = 0.8
PROMPT = "Last weekend we went to see"
TOWARDS = "It was all about the ocean, waves, ships, sailors, whales and the beach"
AWAY_FROM = "It was all about the thing, stuff, parts, people, matters and the rest"


@torch.no_grad()
def main(tokens: int = 24) -> tuple[str, str]:
    """Returns the prompt's plain continuation, and its steered one."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = rushlight.compile(AutoModelForCausalLM.from_pretrained(MODEL), fullgraph=True)
    layer = model.transformer.h[LAYER]

    def activation(text: str) -> Tensor:
        """The layer's mean output, less the first token's, which is huge whatever the text."""
        collected: list[Tensor] = []
        with layer.register_forward_hook(lambda _layer, _inputs, output: collected.append(output)):
            model(**tokenizer(text, return_tensors="pt"))
        return collected[0][0, 1:].mean(dim=0)

    def write() -> Any:
        prompt = tokenizer(PROMPT, return_tensors="pt")
        settings = {"no_repeat_ngram_size": 2, "pad_token_id": tokenizer.eos_token_id}
        return tokenizer.decode(model.generate(**prompt, max_new_tokens=tokens, **settings)[0])

    push = STRENGTH * (activation(TOWARDS) - activation(AWAY_FROM))
    plain = write()
    with layer.register_forward_hook(lambda _layer, _inputs, output: output + push):
        steered = write()

    print(f"plain:    {plain!r}\nsteered:  {steered!r}")
    return plain, steered


if __name__ == "__main__":
    main()
