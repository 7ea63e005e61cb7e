"""What the tests of traced modules and engines share."""

import copy
import io
import pickle
import warnings

import torch
from torch import nn

import rushlight
from checks import check_call, count, left_to_pytorch

BATCH = torch.export.Dim("batch", min=1, max=8)


def mlp():
    return nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 3)).eval()


class Tally(nn.Module):
    """Adds each argument to a buffer."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.randn(3))
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        self.total += x.detach()
        return self.total * self.scale


def through_file(module):
    file = io.BytesIO()
    module.save(file)
    return rushlight.load(file.getvalue())


def through_pickle(module):
    return pickle.loads(pickle.dumps(module))


def through_torch_save(module):
    file = io.BytesIO()
    torch.save(module, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


COPIES = [through_pickle, through_torch_save, copy.deepcopy]

# From a trace, each kind of module that runs one.
FORMS = {"traced": lambda traced: traced, "lowered": rushlight.lower, "loaded": through_file}


def quietly(function, *args, **kwargs):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", rushlight.Warning)
        return function(*args, **kwargs)


def check_one_run(fast, function, *args, **kwargs):
    """The call is as in eager, and is one native run."""
    runs, left = count("runs"), left_to_pytorch()
    result = check_call(fast, function, *args, **kwargs)
    assert (count("runs"), left_to_pytorch()) == (runs + 1, left)
    return result
