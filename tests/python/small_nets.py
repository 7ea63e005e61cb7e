"""Small modules to put hooks on."""

import torch
from torch import nn

from checks import gradients


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.act = nn.Linear(4, 4), nn.LayerNorm(4), nn.ReLU(inplace=True)

    def forward(self, x, scale=1.0):
        return x + self.act(self.linear(self.norm(x))) * scale


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = Block(), Block(), nn.Linear(4, 2)

    def forward(self, x):
        rows = x.shape[0]
        hidden = self.second(self.first(x.tanh()), scale=0.5)
        return self.head(hidden[:, :]).reshape(rows * 2)


def sample(rows=3):
    return torch.randn(rows, 4, requires_grad=True)


def step(fast, rows=3):
    x = sample(rows)
    y = fast(x)
    y.square().sum().backward()
    return y, x.grad, gradients(fast)
