"""An LSTM written for one sequence, from mm, sigmoid and tanh, runs on 64 of any lengths."""

import timeit

import torch
from torch import Tensor, nn

import rushlight


class LSTM(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.w_x = nn.Parameter(torch.randn(width, 4 * width) / width**0.5)
        self.w_h = nn.Parameter(torch.randn(width, 4 * width) / width**0.5)
        self.bias = nn.Parameter(torch.zeros(4 * width))

    def forward(self, x: Tensor) -> Tensor:
        """From `[length, width]` to the state after each step."""
        h = c = x.new_zeros(1, x.shape[1])
        states = []
        for t in range(len(x)):
            gates = torch.mm(x[t : t + 1], self.w_x) + torch.mm(h, self.w_h) + self.bias
            write, keep, news, show = gates.chunk(4, dim=1)
            c = torch.sigmoid(keep) * c + torch.sigmoid(write) * torch.tanh(news)
            h = torch.sigmoid(show) * torch.tanh(c)
            states.append(h[0])
        return torch.stack(states)


@torch.no_grad()
def main(width: int = 256, count: int = 64) -> float:
    """Returns the largest difference from the loop over the sequences."""
    torch.manual_seed(0)
    lstm = LSTM(width)
    lengths = torch.empty(count).log_normal_(3, 0.7).clamp(1, 128).long()
    sequences = rushlight.BatchTensor([torch.randn(n, width) for n in lengths.tolist()])
    batched = rushlight.batch(lstm, fullgraph=True)

    states = batched(sequences)
    print(states)
    error = (states.values - torch.cat([lstm(x) for x in sequences])).abs().max().item()
    loop = min(timeit.repeat(lambda: [lstm(x) for x in sequences], number=1, repeat=3))
    ours = min(timeit.repeat(lambda: batched(sequences), number=1, repeat=3))
    print(f"The loop takes {loop * 1e3:.0f} ms and the batch {ours * 1e3:.1f} ms.")
    print(f"Their states differ by at most {error:.0e}.")
    return float(error)


if __name__ == "__main__":
    main()
