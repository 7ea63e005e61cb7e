"""Seeded runs that add and remove random hooks see eager's events, values and gradients."""

import random

import pytest
import torch
from torch import nn
from torch.nn.modules import module as everywhere

from checks import as_in_eager, gradients
from small_nets import Net, sample

pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook is firing")


def _random_hook(rng, model, log):
    name, module = rng.choice(list(model.named_modules()))
    factor, prepend = rng.choice([None, 0.5, -1.5]), rng.random() < 0.5

    def note(kind, *seen):
        log.append((kind, name, [t if t is None else t.detach().clone() for t in seen]))

    def changed(tensor):
        return None if factor is None or tensor is None else tensor * factor

    def each(kind, tensors):
        note(kind, *tensors)
        return None if factor is None else tuple(map(changed, tensors))

    def forward(_, args, y):
        note("forward", *args, y)
        return changed(y)

    def watch(_, __, y):
        if y.requires_grad:
            y.register_hook(lambda g: note("gradient", g) or changed(g))

    def with_keywords(_, args, kwargs):
        note(repr(kwargs), *args)
        return args, {key: value * 2 for key, value in kwargs.items()}

    linear = rng.choice([m for m in model.modules() if isinstance(m, nn.Linear)])
    return rng.choice(
        [
            lambda: module.register_forward_hook(forward, prepend=prepend),
            lambda: module.register_forward_hook(watch, prepend=prepend),
            lambda: module.register_forward_pre_hook(lambda _, a: each("pre", a), prepend=prepend),
            lambda: module.register_forward_pre_hook(with_keywords, with_kwargs=True),
            lambda: module.register_full_backward_hook(
                lambda _, i, o: note("out", *o) or each("in", i)
            ),
            lambda: module.register_full_backward_pre_hook(lambda _, out: each("early", out)),
            lambda: linear.weight.register_hook(lambda g: note("weight", g) or changed(g)),
            lambda: linear.bias.register_post_accumulate_grad_hook(lambda p: note("bias", p.grad)),
            lambda: everywhere.register_module_forward_hook(lambda m, _, y: note(str(m), y)),
        ]
    )()


@pytest.mark.parametrize("seed", range(12))
@as_in_eager
def test_random_hooks_on_random_modules_see_eagers_events(compiler, seed):
    rng, model, log, handles = random.Random(seed), Net().double(), [], []
    model.first.act.inplace = model.second.act.inplace = False
    fast = compiler(model)
    try:
        for _ in range(16):
            if handles and rng.random() < 0.35:
                handles.pop(rng.randrange(len(handles))).remove()
            elif rng.random() < 0.8:
                handles.append(_random_hook(rng, model, log))
            x = sample(rng.choice([2, 3, 5])).double().detach().requires_grad_()
            model.zero_grad()
            with torch.set_grad_enabled(rng.random() < 0.8):
                y = fast(x)
            if y.requires_grad:
                y.square().sum().backward()
            yield y, x.grad, gradients(model), log
            log.clear()
    finally:
        for handle in handles:
            handle.remove()
