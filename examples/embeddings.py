"""Sentence embeddings from the unmodified all-MiniLM-L6-v2, with no padding and no mask."""

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModel, AutoTokenizer

import rushlight

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "What did people use for light before electricity?",
    "Yes.",
    "The train to the coast leaves at nine, and calls at every village on its way down the valley.",
    "Poor households burned rushes dipped in fat, since candles and oil lamps cost too much.",
    "Padding wastes arithmetic.",
]


@torch.no_grad()
def main() -> tuple[str, float]:
    """Returns the sentence nearest to the first, and the largest difference from the loop."""
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL)

    def embed(tokens: Tensor) -> Tensor:
        states = model(tokens[None]).last_hidden_state[0]
        return F.normalize(states.mean(dim=0), dim=0)

    sentences = rushlight.BatchTensor(map(torch.tensor, tokenizer(SENTENCES).input_ids))
    vectors = rushlight.batch(embed, fullgraph=True)(sentences).data

    scores = vectors @ vectors[0]
    for score, length, sentence in zip(scores, sentences.lengths, SENTENCES, strict=True):
        print(f"{score:5.2f}  {length:2} tokens  {sentence}")
    error = (vectors - torch.stack([embed(tokens) for tokens in sentences])).abs().max().item()
    print(f"They differ from those of one sentence at a time by at most {error:.0e}.")
    return SENTENCES[1 + int(scores[1:].argmax())], error


if __name__ == "__main__":
    main()
