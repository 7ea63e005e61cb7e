"""Sizes and numbers that depend on a tensor's values."""

import math

import numpy as np
import pytest
import torch
from torchvision import ops

import rushlight
from checks import assert_same, check_native, count, error_of


def random_boxes(number, dtype=torch.float32):
    """On a coarse grid, so that scores and overlaps tie, and some boxes have no area."""
    corners = torch.randint(-4, 30, (number, 2)) * 0.7
    boxes = torch.cat([corners, corners + torch.randint(9, (number, 2)) * 0.7], 1)
    return boxes.to(dtype), torch.randint(20, (number,)).to(dtype) / 20


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("threshold", [-1, 0, 0.2, 1 / 3, 0.5, 1])
def test_nms_keeps_exactly_what_torchvision_keeps(threshold, dtype):
    calls = [random_boxes(number, dtype) for number in (1, 7, 60, 700, 90)]
    boxes, scores = calls[-1]
    boxes[::7, 1], boxes[3::9, 2], scores[::11] = math.nan, math.inf, math.nan
    check_native(lambda *given: ops.nms(*given, threshold), *calls, dynamic=True)
    assert count("compiles") == 1


def detect(boxes, logits):
    scores, classes = logits.max(1)
    likely = scores.sigmoid() > 0.8
    boxes, scores, classes = boxes[likely], scores[likely], classes[likely]
    boxes = ops.clip_boxes_to_image(boxes, (20, 20))
    kept = ops.batched_nms(boxes - 3, scores, classes, 0.4)[:100]
    return {"boxes": boxes[kept], "labels": classes[kept], "all": ops.nms(boxes, scores, 0.4)}


def scene(detections):
    """No two scores tie, since eager's last sort of over 1000 boxes is not stable."""
    logits = torch.randperm(3600).view(1200, 3) / 100 + 2
    logits[torch.randperm(1200) >= detections] = -5
    return random_boxes(1200)[0], logits


@pytest.mark.parametrize("recorded", [0, 1, 30, 1100])
def test_a_detector_traced_on_one_scene_is_right_on_others(recorded):
    traced = rushlight.trace(detect, scene(recorded))
    for given in map(scene, (0, 1, 2, 40, 1000, 1001)):
        assert_same(traced(*given), detect(*given))


def test_a_saved_detector_is_right_on_other_scenes(tmp_path):
    rushlight.lower(rushlight.trace(detect, scene(30)), fullgraph=True).save(tmp_path / "d.rush")
    engine = rushlight.load(tmp_path / "d.rush")
    for given in map(scene, (0, 1, 40, 1001)):
        assert_same(engine(*given), detect(*given))


def test_a_compiled_detector_has_one_graph_for_a_modest_count():
    check_native(detect, *map(scene, (30, 0, 1, 200)))
    assert count("compiles") == 1


BAD_COUNTS = {
    "bincount": lambda i: i.bincount(),
    "repeats": lambda i: i.repeat_interleave(i),
    "output_size": lambda i: torch.repeat_interleave(i.abs(), output_size=3),
}


@pytest.mark.parametrize("name", BAD_COUNTS)
def test_counts_that_eager_rejects_are_rejected(name):
    function, good, bad = BAD_COUNTS[name], torch.tensor([1, 2]), torch.tensor([3, -1])
    fast = rushlight.compile(function)
    assert_same(fast(good), function(good))
    assert error_of(fast, bad) == error_of(function, bad)
    with pytest.raises(rushlight.Error, match=r"test_value_sizes\.py"):
        rushlight.trace(function, good)(bad)


def test_a_source_that_is_one_short_of_its_mask_is_rejected():
    traced = rushlight.trace(lambda x: x.masked_scatter(x > 0, torch.ones(2)), -torch.ones(3))
    with pytest.raises(IndexError):
        traced(torch.ones(3))


def test_each_branch_counts_an_outer_mask_for_itself():
    def function(x, i):
        mask = x > 0
        yes, no = lambda: x[mask].sum() + i.bincount()[0], lambda: x[mask].mean(0)
        return torch.cond(i.min() >= 0, yes, no) + x[mask].amax()

    traced = rushlight.trace(function, (torch.ones(5), torch.tensor([-1, 2])))
    x = torch.tensor([1.0, -2, 3, 0, 5])
    assert [traced(x, torch.tensor([i, 0])).item() for i in (0, -1)] == [16, 8]


def assigned(x, n, _s):
    y = x.clone()
    y[n:] = 0
    return y


STAYS_SYMBOLIC = {
    "slices": lambda x, n, s: (x[: n.item()], x[n.item() :], x[:n], x[1:n:2]),
    "row": lambda x, n, s: (x[n.item() % 6], x[n.clamp(-6, 5)]),
    "assignment": assigned,
    "ranges": lambda x, n, s: (torch.arange(abs(n.item())), torch.arange(n.abs())),
    "shapes": lambda x, n, s: x.new_ones(abs(n.item()), 2),
    "integer_operand": lambda x, n, s: (x + n.item(), x.long() * n.item(), x / (n.item() + 20)),
    "listed": lambda x, n, s: x.split(torch.stack([n % 6, 6 - n % 6]).tolist()),
    "float_operand": lambda x, n, s: (x / s.item(), x > s.item(), x.clamp(max=s.item())),
    "float_arithmetic": lambda x, n, s: x * (math.sqrt(abs(s.item())) + 1 / s.item() ** 2),
    "filled": lambda x, n, s: (torch.full((2,), s.item()), x.masked_fill(x > 0, s.item())),
    "rounded": lambda x, n, s: (x[: math.floor(s.item())], x[round(s.item() * 2) :]),
    "compared": lambda x, n, s: x * 2 if s.item() < 10 and n.item() < 10 else x,
    "true": lambda x, n, s: x * 2 if s.item() else x,
    "divided": lambda x, n, s: (s.item() // 0.05, s.item() % -2, 7 // s.item(), n.item() // 0.1),
    "divmod": lambda x, n, s: (*divmod(n.item(), 4), *divmod(5, s.item())),
    "numpy_root": lambda x, n, s: x / np.sqrt(abs(n.item() / 2) + 1),
    "returned": lambda x, n, s: (n.item(), s.item() * 2),
}


def numbers(n, s):
    return torch.randn(6, 2), torch.tensor(n), torch.tensor(s)


@pytest.mark.parametrize("name", STAYS_SYMBOLIC)
def test_a_number_read_in_a_trace_may_change_in_each_call(name):
    function = STAYS_SYMBOLIC[name]
    traced = rushlight.trace(function, numbers(3, 1.5))
    for given in (numbers(3, 1.5), numbers(0, 0.25), numbers(-2, -1.25), numbers(9, 7.0)):
        assert_same(traced(*given), function(*given))


PINS = {
    "branch_on_float": lambda x, n, s: x * 2 if s.item() > 1 else x,
    "branch_on_integer": lambda x, n, s: x * 2 if n.item() > 1 else x,
    "plain_float": lambda x, n, s: x * math.exp(s.item()),
    "whole_part": lambda x, n, s: x * int(s.item()),
    "false": lambda x, n, s: x * 2 if s.item() else x,
    "digits": lambda x, n, s: x * round(s.item(), 2),
    "numpy_logarithm": lambda x, n, s: x * np.log(n.item() + 1),
    "zero_modulus": lambda x, n, s: x * (1 % s.item()),
    "loop": lambda x, n, s: [x * step for step in range(n.item())],
    "zero_divisor": lambda x, n, s: x * (1 / s.item()),
    "negative_root": lambda x, n, s: x * math.sqrt(s.item() - 1),
}


@pytest.mark.parametrize("name", PINS)
def test_python_that_needs_the_number_itself_names_its_line(name):
    function, example = PINS[name], numbers(3, 1.5)
    traced = rushlight.trace(function, example)
    assert_same(traced(*example), function(*example))
    with pytest.raises(rushlight.Error, match=rf"sizes\.py:{function.__code__.co_firstlineno}"):
        traced(*numbers(0, 0.0))


@pytest.mark.parametrize("given", [(-(2**63), 1.0), (1, math.nan), (1, -math.inf), (1, 1e30)])
def test_a_number_that_no_size_can_hold_is_an_error(given):
    traced = rushlight.trace(lambda x, n, s: (n.item(), math.floor(s.item())), numbers(3, 1.5))
    with pytest.raises(rushlight.Error, match=r"sizes\.py"):
        traced(*numbers(*given))


@torch.enable_grad()
def test_no_gradient_flows_through_a_number():
    x = torch.tensor([1.0, 3.0], requires_grad=True)
    traced = rushlight.trace(lambda x: x * x.sum().item(), x)
    assert torch.autograd.grad(traced(x * 2).sum(), x)[0].tolist() == [16, 16]


def test_tracing_leaves_tensors_as_they_were_to_python():
    rushlight.trace(lambda x: x[0], torch.ones(2))
    assert torch.tensor([torch.tensor(1), torch.tensor(2)]).tolist() == [1, 2]
