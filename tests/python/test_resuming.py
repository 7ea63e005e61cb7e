"""A call that stops fitting its graph after a hook has run goes on, and does nothing twice."""

import pytest
import torch
from torch import nn

import rushlight
from checks import as_in_eager, count, error_of, gradients


class Stateful(nn.Module):
    """Has effects of each kind before its hook, and does as it is told after."""

    def __init__(self, afterwards):
        super().__init__()
        self.norm, self.first, self.last = nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, 4)
        self.afterwards, self.scale, self.latest = afterwards, 1.0, samples(3)[0]
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        rows, scale, parts = x.shape[0], self.scale, [self.norm(x) * self.calls]
        self.latest = parts[0].detach()
        hidden = self.first(parts[0])
        parts.append(self.afterwards(self, hidden))
        return self.last(sum(parts) * scale * self.scale).view(rows, -1)


def run(compiler, afterwards, hook, inputs):
    model, seen = Stateful(afterwards).double(), []

    def watch(_, __, y):
        y.register_hook(seen.append)
        return hook(model, y)

    model.norm.register_forward_hook(lambda *_: seen.append("norm"))
    model.first.register_forward_hook(watch)
    model.last.register_forward_hook(lambda _, __, y: seen.append(y))
    fast = compiler(model)
    for x in inputs:
        y = fast(x)
        y.square().mean().backward()
        yield y, seen, gradients(model), dict(model.state_dict()), model.latest


def samples(*rows):
    return [torch.randn(count, 4, dtype=torch.float64) for count in rows]


SIZES = pytest.mark.parametrize("rows", [(3,) * 6, (3, 4, 5, 6, 7, 8)], ids=["fixed", "varying"])


@SIZES
@as_in_eager
def test_a_branch_after_a_hook_has_a_graph_for_each_side(compiler, rows):
    signs = iter([1, -1, 1, -1, -1, 1] * 2)
    yield from run(
        compiler,
        lambda _, h: h.sin() if h.sum() > 0 else h.cos(),
        lambda _, y: y.abs() * next(signs),
        samples(*rows, *rows),
    )
    assert count("compiles") <= (2 if len(set(rows)) == 1 else 4)


@SIZES
@as_in_eager
def test_a_hook_may_return_another_shape_each_time(compiler, rows):
    kept = iter([1, 1, 2, 3, 1, 2])
    yield from run(compiler, lambda _, h: h.sum(0), lambda _, y: y[: next(kept)], samples(*rows))


@SIZES
@as_in_eager
def test_an_attribute_is_read_as_it_is_before_and_after_a_hook_changes_it(compiler, rows):
    scales = iter([1.0, 1.0, 2.0, 1.0, 1.0, 3.0])
    yield from run(
        compiler, lambda _, h: h, lambda m, _: setattr(m, "scale", next(scales)), samples(*rows)
    )


@SIZES
@as_in_eager
def test_a_hook_may_replace_a_later_layer_on_some_calls(compiler, rows):
    replaces = iter([False, False, True, False, True, False])

    def replace(model, _):
        if next(replaces):
            model.last.weight = nn.Parameter(model.last.weight.detach() * 2)

    yield from run(compiler, lambda _, h: h, replace, samples(*rows))


@SIZES
@as_in_eager(fullgraph=False)
def test_pytorch_takes_over_where_the_rest_cannot_be_recorded(compiler, rows):
    signs = iter([1, 1, -1, 1, -1, 1])

    def afterwards(_, h):
        return h if h.sum() > 0 else h * float(h.detach().numpy().max())

    yield from run(compiler, afterwards, lambda _, y: y.abs() * next(signs), samples(*rows))


@as_in_eager(fullgraph=False)
def test_a_value_that_never_repeats_ends_with_pytorch(compiler):
    yield from run(compiler, lambda _, h: h * h.sum().item(), lambda *_: None, samples(*[3] * 12))
    assert count("compiles") <= 8


@as_in_eager
def test_forward_may_catch_what_a_hook_raises(compiler):
    layer, calls = nn.Linear(4, 4).double(), []

    def fail(_, __, y):
        calls.append(y)
        if len(calls) % 2:
            raise LookupError

    def function(x):
        x = x.clone().requires_grad_()
        early = x.exp()
        try:
            late = layer(early)
        except LookupError:
            late = early * 2
        return torch.autograd.grad(late.sum(), x)

    layer.register_forward_hook(fail)
    fast = compiler(function)
    for x in samples(2, 2, 2, 3, 4, 5):
        yield fast(x), calls


@as_in_eager
def test_a_bad_index_after_a_hook_raises_with_the_earlier_effects_made_once(compiler):
    table, calls = nn.Embedding(3, 2), []
    table.register_forward_pre_hook(lambda *_: calls.append(len(calls)))

    def function(total, index):
        total += 1
        return table(index)

    fast, total = compiler(function), torch.zeros(())
    for index in (1, 7, 2, 7):
        arguments = total, torch.tensor([index])
        yield error_of(fast, *arguments)[1] if index > 2 else fast(*arguments), total, calls


@as_in_eager
def test_objects_that_a_hook_has_seen_are_carried_into_another_graph(compiler):
    layer = nn.Identity()
    layer.register_forward_hook(lambda _, __, parts: parts.append(parts[0] * 2))
    holder = nn.Module()

    def function(x):
        holder.parts = parts = [x + 1]
        found = x[x > 0]
        layer(parts)
        parts.append(x.sin() if x.sum() > 0 else x.cos())
        return sum(holder.parts) + found.sum(), parts is holder.parts

    fast = compiler(function)
    for x in samples(*[2] * 8):
        yield fast(x), holder.parts


def test_a_random_draw_before_a_hook_is_not_drawn_again():
    layer, seen = nn.Identity(), []
    layer.register_forward_hook(lambda _, __, y: seen.append(y.clone()))

    def function(x):
        noise = torch.rand_like(x)
        shown = layer(noise + x)
        return noise + x if shown.sum() > 0 else -(noise + x)

    fast = rushlight.compile(function, fullgraph=True)
    for sign in (1, -1, 1, -1):
        torch.testing.assert_close(fast(torch.full((5,), 3.0 * sign)), seen[-1] * sign)
    assert (len(seen), count("compiles")) == (4, 2)
