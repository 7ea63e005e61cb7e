"""Hooks that raise, and hooks that run whatever is raised."""

import pytest
import torch
from torch import nn

from checks import as_in_eager, count, error_of
from small_nets import Net, sample, step


@as_in_eager
def test_a_hook_that_raises_ends_the_call_after_the_hooks_that_always_run(compiler):
    model, seen, failing = Net(), [], [False]

    def fail(*_):
        seen.append("fail")
        if failing[0]:
            raise KeyError("stop here")

    model.first.register_forward_hook(lambda *_: seen.append("early"))
    model.second.norm.register_forward_hook(fail)
    model.second.norm.register_forward_hook(lambda *_: seen.append("skipped"))
    model.second.norm.register_forward_hook(lambda *a: seen.append(a[2]), always_call=True)
    model.second.register_forward_hook(lambda *a: seen.append(a[1:]), always_call=True)
    fast = compiler(model)
    for failing[0] in (True, False, True, False):
        yield error_of(fast, sample()) if failing[0] else step(fast), seen


@as_in_eager
def test_a_hook_that_always_runs_does_when_a_kernel_fails(compiler):
    model, seen = nn.Sequential(nn.Identity(), nn.Embedding(3, 2)), []
    model[0].register_forward_hook(lambda *_: seen.append("before"))
    model[1].register_forward_hook(lambda *a: seen.append(a[2]), always_call=True)
    fast = compiler(model)
    for index in (5, 1, 5, 2):
        x = torch.tensor([index])
        yield error_of(fast, x)[1] if index > 2 else fast(x), seen


class Stop(Exception):  # noqa: N818
    pass


@pytest.mark.parametrize("caught", [False, True])
@as_in_eager
def test_a_hook_that_stops_each_call_early_costs_one_compile(compiler, caught):
    model, cleaned = Net(), torch.zeros(())

    def stop(_, __, y):
        error = Stop("enough")
        error.output = y
        raise error

    def function(x):
        try:
            return model(x)
        except Stop as error:
            if caught:
                return error.output * 2
            raise
        finally:
            cleaned.add_(1)

    model.second.norm.register_forward_hook(stop)
    fast = compiler(function)
    for _ in range(4):
        yield fast(sample()) if caught else error_of(fast, sample()), cleaned
    assert count("compiles") == (fast is not function)
    yield compiler(torch.neg)(cleaned)


@as_in_eager
def test_an_interrupt_in_a_hook_unwinds_forward(compiler):
    model, interrupts = Net(), [False, False, True]

    def interrupt(*_):
        if interrupts.pop(0):
            raise KeyboardInterrupt

    def function(x):
        with model.first.register_forward_hook(interrupt):
            return model(x)

    fast = compiler(function)
    yield fast(sample()), fast(sample())
    with pytest.raises(KeyboardInterrupt):
        fast(sample())
    yield len(model.first._forward_hooks)
