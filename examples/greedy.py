"""A recurrent network learns some words, then finishes a batch of them. Each stops by itself."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import rushlight

WORDS = ["ash", "beeswax", "candlestick", "ember", "flame", "lantern", "rushlight", "tallow"]
LETTERS = ".abcdefghijklmnopqrstuvwxyz"
END, LONGEST, WIDTH = 0, 20, 48


class Speller(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(len(LETTERS), WIDTH)
        self.cell = nn.GRUCell(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, len(LETTERS))

    def read(self, letters: Tensor) -> Tensor:
        """The state after each letter."""
        state, states = torch.zeros(WIDTH), []
        for vector in self.embed(letters):
            state = self.cell(vector, state)
            states.append(state)
        return torch.stack(states)

    def loss(self, word: Tensor) -> Tensor:
        return F.cross_entropy(self.head(self.read(word[:-1])), word[1:])

    def finish(self, start: Tensor) -> Tensor:
        """The likeliest letters to follow, one at a time, up to and with the end mark."""
        state, letters = self.read(start)[-1], []
        for _ in range(LONGEST):
            letter = self.head(state).argmax()
            letters.append(letter)
            if letter == END:
                break
            state = self.cell(self.embed(letter), state)
        return torch.stack(letters)


def encode(texts: list[str]) -> rushlight.BatchTensor:
    return rushlight.BatchTensor([torch.tensor([LETTERS.index(c) for c in t]) for t in texts])


def main(steps: int = 60) -> list[str]:
    """Returns the words that it makes from their first one or two letters."""
    torch.manual_seed(0)
    speller = Speller()
    losses = rushlight.batch(speller.loss, fullgraph=True)
    optimizer = torch.optim.Adam(speller.parameters(), lr=2e-2)
    words = encode([f"{word}." for word in WORDS])
    for _ in range(steps):
        losses(words).data.mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    starts = [word[: 1 + index % 2] for index, word in enumerate(WORDS)]
    with torch.no_grad():
        endings = rushlight.batch(speller.finish, fullgraph=True)(encode(starts))
    rests = ["".join(LETTERS[letter] for letter in ending[:-1]) for ending in endings]
    for start, rest in zip(starts, rests, strict=True):
        print(f"{start:>2}|{rest}")
    return [start + rest for start, rest in zip(starts, rests, strict=True)]


if __name__ == "__main__":
    main()
