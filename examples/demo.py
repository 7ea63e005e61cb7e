"""Compiles pretrained all-MiniLM-L6-v2, ranks a few sentences with it, and times it."""

import time
import timeit
from collections.abc import Mapping
from statistics import median

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer

import rushlight

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
QUESTION = "How can I make my neural network run faster?"
SENTENCES = [
    "The bakery on the corner opens at seven.",
    "Fusing operators speeds up deep learning inference.",
    "Cheetahs are the fastest animals on land.",
    "A rushlight is a candle made from the pith of a rush.",
    "Smaller models take less time to compute.",
]


def embed(model: nn.Module, tokens: Mapping[str, Tensor]) -> Tensor:
    """One unit vector for each sentence, in the direction of the mean of its tokens' states."""
    states = model(**tokens).last_hidden_state
    return F.normalize((states * tokens["attention_mask"].unsqueeze(-1)).sum(dim=1), dim=-1)


def milliseconds_per_call(model: nn.Module, tokens: Mapping[str, Tensor]) -> float:
    return 1e3 * median(timeit.repeat(lambda: model(**tokens), number=1, repeat=30))


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModel.from_pretrained(MODEL).eval()
    tokens = tokenizer([QUESTION, *SENTENCES], padding=True, return_tensors="pt")

    start = time.perf_counter()
    fast = rushlight.compile(model, fullgraph=True)
    embed(fast, tokens)
    wait = 1e3 * (time.perf_counter() - start)

    vectors = embed(fast, tokens)
    scores = (vectors[1:] @ vectors[0]).tolist()
    print(f"\n{QUESTION}")
    for score, sentence in sorted(zip(scores, SENTENCES, strict=True), reverse=True):
        print(f"  {score:5.2f}  {sentence}")

    difference = (vectors - embed(model, tokens)).abs().max()
    eager, compiled = (milliseconds_per_call(each, tokens) for each in (model, fast))
    print(f"\nCompile and first call  {wait:6.1f} ms")
    print(f"A call, eager PyTorch   {eager:6.1f} ms")
    print(f"A call, Rushlight       {compiled:6.1f} ms, {eager / compiled:.1f} times as fast")
    print(f"The embeddings differ from eager's by at most {difference:.0e}.")


if __name__ == "__main__":
    with torch.no_grad():
        main()
