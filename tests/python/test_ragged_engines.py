"""Ragged batches through to_batch, trace, lower and save give what the per-example loop gives."""

import io
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn
from torch.export import Dim

import rushlight
from checks import left_to_pytorch
from ragged import assert_holds, examples_of, rows
from rushlight import BatchTensor

T, S = True, False
ANY_LENGTHS = [(3, 5, 2), (1,), (4, 4), (0, 7, 1, 0, 2), (0,)]


class Pool(nn.Module):
    def __init__(self):
        super().__init__()
        self.lift = nn.Linear(4, 3)

    def forward(self, x, scale):
        features = self.lift(x * scale).tanh()
        return {"features": features, "pooled": (features.softmax(0) * features).sum(0)}


def check_pool(batched, model, lengths):
    xs, scale = rows(*lengths), torch.randn(4)
    ours, theirs = batched(xs, scale), [model(x, scale) for x in xs]
    for key in ("features", "pooled"):
        assert_holds(ours[key], [each[key] for each in theirs])


def trace_one(function, *examples, ragged=(0,)):
    sizes = [{axis: Dim(f"n{axis}") for axis in ragged}, *[None] * (len(examples) - 1)]
    return rushlight.trace(function, examples, dynamic_shapes=sizes)


def reloaded(engine):
    engine.save(file := io.BytesIO())
    return rushlight.load(file.getvalue())


def through_to_batch(model):
    traced = trace_one(model, torch.randn(3, 4), torch.randn(4))
    return rushlight.lower(rushlight.to_batch(traced.graph, dims={"x": (T, S)}), fullgraph=True)


def through_trace(model):
    traced = rushlight.trace(rushlight.batch(model), (rows(2, 4), torch.randn(4)))
    return rushlight.lower(traced, fullgraph=True)


both_ways = pytest.mark.parametrize("build", [through_to_batch, through_trace])


@both_ways
def test_an_engine_and_its_file_hold_for_any_batch(build):
    engine = build(model := Pool())
    assert [spec.name for spec in engine.input_specs] == ["x", "x.offsets", "scale"]
    assert [spec.name for spec in engine.output_specs] == ["features", "features.offsets", "pooled"]
    for each in (engine, reloaded(engine)):
        for lengths in ANY_LENGTHS:
            check_pool(each, model, lengths)
        assert each(rows(1)[:0], torch.ones(4))["pooled"].data.shape == (0, 3)
        equal = examples_of((2, 4), (2, 4))
        assert each(BatchTensor(equal), torch.ones(4))["features"].lengths.tolist() == [2, 2]
    assert left_to_pytorch() == {}


def test_to_batch_leaves_the_original_alone_and_prints():
    traced = trace_one(model := Pool(), x := torch.randn(3, 4), scale := torch.randn(4))
    before = traced.graph.to_text()
    batched = rushlight.to_batch(traced.graph, dims={"x": (T, S)})
    assert '"x.offsets"' in str(batched)
    assert "digraph" in batched.to_dot()
    assert traced.graph.to_text() == before
    torch.testing.assert_close(traced(x, scale), model(x, scale))


def test_to_batch_gives_views_and_numbers_for_each_example():
    def function(x, y):
        total = x + y
        return x, total, total.t(), total, x.shape[0], None

    graph = reloaded(rushlight.lower(trace_one(function, torch.randn(3, 4), torch.randn(4)))).graph
    engine = rushlight.lower(rushlight.to_batch(graph, dims={"x": (T, S), "y": (S,)}))
    xs, ys = rows(2, 0, 5), torch.randn(3, 4)
    *ours, nothing = engine(xs, ys)
    assert nothing is None
    for batch, theirs in zip(ours, zip(*map(function, xs, ys), strict=True), strict=False):
        assert_holds(batch, map(torch.as_tensor, theirs))


def blur_engine():
    def blur(image):
        return F.avg_pool2d(image, 3, stride=1, padding=1)

    sizes = {1: Dim("height", min=3), 2: Dim("width", min=3)}
    traced = rushlight.trace(blur, torch.randn(2, 5, 5), dynamic_shapes=(sizes,))
    return blur, rushlight.lower(rushlight.to_batch(traced.graph, dims={"image": (S, T, T)}))


def test_several_ragged_axes_have_offsets_each():
    blur, engine = blur_engine()
    assert [spec.name for spec in engine.input_specs[1:]] == ["image.offsets.1", "image.offsets.2"]
    for shapes in ([(2, 3, 7), (2, 6, 4)], [(2, 3, 4), (2, 3, 5)]):
        images = examples_of(*shapes)
        assert_holds(reloaded(engine)(BatchTensor(images)), map(blur, images))


def test_a_batched_argument_is_written_and_each_example_draws_its_own_numbers():
    traced = trace_one(lambda x: x.mul_(2).sum() * 0 + torch.rand(()), torch.randn(3, 4))
    engine = rushlight.lower(rushlight.to_batch(traced.graph, dims={"x": (T, S)}))
    xs = rows(2, 1, 3)
    expected = [2 * x for x in xs]
    assert len(set(reloaded(engine)(xs).data.tolist())) == 3
    assert_holds(xs, expected)


@pytest.mark.parametrize(
    ("dims", "message"),
    [
        ({"x": (T, T)}, "axis 1 of 'x'.*fixed its size at 4.*Dim"),
        ({"y": (T,)}, r"'y'.*\['x', 'total'\]"),
        ({"x": (T,)}, "'x'.*2 axes"),
        ({}, "names the batched arguments"),
        ({"x": (T, S)}, "writes to 'total', which all the examples share"),
    ],
)
def test_to_batch_says_what_it_cannot_do(dims, message):
    traced = trace_one(lambda x, total: total.add_(x.sum(0)), torch.randn(3, 4), torch.zeros(4))
    with pytest.raises(rushlight.Error, match=message):
        rushlight.to_batch(traced.graph, dims=dims)


def test_an_engine_refuses_what_is_no_such_batch():
    engine, scale = through_trace(Pool()), torch.ones(4)
    with pytest.raises(rushlight.Error, match=r"'x' is a tensor, but was a BatchTensor"):
        engine(torch.ones(3, 4), scale)
    with pytest.raises(rushlight.Error, match=r"'x'.*example 1 has the size 5 on axis 1"):
        engine(BatchTensor(examples_of((2, 4), (3, 5))), scale)
    for offsets in ([0, 2], [1, 3], [0, 4, 3], [0, -1, 3]):
        with pytest.raises(rushlight.Error, match="offsets"):
            engine((torch.ones(3, 4), torch.tensor(offsets)), scale)


def halve_rows(x, limit):
    total, count = x.new_zeros(4), 0
    for row in x:
        if row.sum() > limit:
            continue
        total = total / 2 + row
        count += 1
    return total, count


@pytest.mark.parametrize("example", [(2, 5, 3), (1,), (3, 3), (0, 0)])
def test_a_trace_of_control_flow_holds_whatever_its_example_was(example):
    limit, first = torch.tensor(0.5), BatchTensor(list(rows(*example)))
    engine = reloaded(rushlight.trace(rushlight.batch(halve_rows, fullgraph=True), (first, limit)))
    for lengths in ANY_LENGTHS:
        xs = rows(*lengths)
        totals, counts = zip(*(halve_rows(x, limit) for x in xs), strict=True)
        ours = engine(xs, limit)
        assert_holds(ours[0], totals)
        assert ours[1].data.tolist() == list(counts)


class Around(nn.Module):
    """Calls batched functions on tensors that it has made, and goes on with their results."""

    def __init__(self):
        super().__init__()
        self.pool, self.gain = Pool(), nn.Parameter(torch.randn(4))

    def forward(self, xs, keys, batch=rushlight.batch):
        scale = self.gain.sin()
        first = batch(self.pool)(xs, scale)
        second = batch(lambda x, keys: (x * scale[:3] @ keys.T).cumsum(0))(first["features"], keys)
        means = (second.data * second.mask).sum(1) / second.lengths[:, None].clamp(min=1)
        return means, first["features"].values.sum(0) / len(xs), first["pooled"].data, second[0]


def as_loop(function):
    def run(xs, *shared):
        results = [function(x, *shared) for x in xs]
        if isinstance(results[0], dict):
            return {"features": run_of(results, "features"), "pooled": run_of(results, "pooled")}
        return BatchTensor(results, (T, S))

    def run_of(results, key):
        return BatchTensor([each[key] for each in results], (T, S) if key == "features" else (S,))

    return run


@pytest.mark.usefixtures("gradients_on")
@pytest.mark.parametrize("example", [(2, 3), (1,)])
def test_a_trace_goes_on_from_a_batched_call_with_live_weights_and_gradients(example):
    model = Around()
    examples = (rows(*example).requires_grad_(), torch.randn(5, 3))
    traced = rushlight.trace(model, examples, dynamic_shapes={"keys": {0: Dim("keys", min=1)}})
    assert list(traced.state_dict()) == list(model.state_dict())
    for lengths in ANY_LENGTHS:
        model.pool.lift.weight.data.normal_()
        xs, keys = rows(*lengths).requires_grad_(), torch.randn(len(lengths), 3)
        ours, theirs = traced(xs, keys), model(xs, keys, as_loop)
        torch.testing.assert_close(ours, theirs)
        sources = [xs.values, *model.parameters()]
        losses = (sum(each.square().sum() for each in side) for side in (ours, theirs))
        torch.testing.assert_close(*(torch.autograd.grad(loss, sources) for loss in losses))


def test_a_trace_may_take_padded_tensors_and_drop_the_padding_inside():
    def function(data, mask):
        return rushlight.batch(lambda x: x.softmax(0))(BatchTensor.from_padded(data, mask)).data

    sizes, first = {0: Dim("batch"), 1: Dim("length")}, rows(2, 3, 4)
    traced = rushlight.trace(function, (first.data, first.mask), dynamic_shapes=(sizes, sizes))
    for lengths in ANY_LENGTHS:
        xs = rows(*lengths)
        expected = BatchTensor([x.softmax(0) for x in xs], (T, S)).data
        torch.testing.assert_close(traced(xs.data, xs.mask), expected)


def test_a_trace_maps_plain_tensors_as_in_dims_says():
    batched = rushlight.batch(lambda x, y: x @ y, in_dims=(None, 1))
    shapes = (None, {1: Dim.DYNAMIC})
    traced = rushlight.trace(batched, (rows(2, 3), torch.randn(4, 2)), dynamic_shapes=shapes)
    xs, ys = rows(1, 0, 4), torch.randn(4, 3)
    assert_holds(traced(xs, ys), [x @ y for x, y in zip(xs, ys.T, strict=True)])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (rushlight.batch(lambda x: torch.from_numpy(x.numpy())), "loop over its examples.*numpy"),
        (lambda xs: rushlight.batch(lambda x, n: x / n)(xs, len(xs)), "needs xs_examples == 2"),
        (lambda xs: [x.sum() for x in xs], "holds for its size"),
    ],
)
def test_a_trace_refuses_what_would_not_hold_for_other_batches(function, message):
    with pytest.raises(rushlight.Error, match=message):
        rushlight.trace(function, rows(2, 3))


WITHOUT_TORCH = """
import sys
sys.modules["torch"] = None
import numpy as np, rushlight
given = np.load("given.npz")
result = rushlight.load("pool.rush")((given["x"], given["offsets"]), given["scale"])
np.testing.assert_allclose(result["pooled"], given["pooled"], atol=1e-6)
assert result["features"].offsets.tolist() == [0, 2, 2, 7]
assert result["features"].values.shape == (7, 3)
"""


def test_numpy_passes_values_and_offsets_with_or_without_pytorch(tmp_path):
    engine, xs, scale = through_trace(model := Pool()), rows(2, 0, 5), torch.randn(4)
    pooled = torch.stack([model(x, scale)["pooled"] for x in xs]).numpy()
    for _ in range(2):
        result = engine((xs.values.numpy(), xs.offsets.numpy()), scale.numpy())
        np.testing.assert_allclose(result["pooled"], pooled, atol=1e-6)
    engine.save(tmp_path / "pool.rush")
    np.savez(tmp_path / "given.npz", x=xs.values, offsets=xs.offsets, scale=scale, pooled=pooled)
    environment = os.environ | {"PYTHONPATH": str(Path(rushlight.__file__).parents[1])}
    command = [sys.executable, "-c", WITHOUT_TORCH]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True, timeout=100)


@pytest.fixture
def shell(executable, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(line):
        command = [executable, "--json", *line.split()]
        return json.loads(subprocess.run(command, capture_output=True, check=False).stdout)

    return run


@both_ways
def test_the_executable_runs_a_ragged_engine_and_checks_its_offsets(build, shell):
    build(model := Pool()).save("pool.rush")
    xs, scale = rows(2, 0, 5), torch.randn(4)
    inputs = {"x": xs.values, "x.offsets": xs.offsets, "scale": scale}
    save_file(inputs, "in")
    assert shell("check pool.rush")["ok"]
    shell("run pool.rush --input in --output out")
    ours, theirs = load_file("out"), [model(x, scale) for x in xs]
    features = BatchTensor.from_packed(ours["features"], ours["features.offsets"])
    assert_holds(features, [each["features"] for each in theirs])
    torch.testing.assert_close(list(ours["pooled"]), [each["pooled"] for each in theirs])
    save_file(inputs | {"x.offsets": torch.tensor([0, 9, 2, 7])}, "in")
    assert shell("run pool.rush --input in")["error"]["kind"] == "input"


def test_the_executables_benchmark_makes_up_valid_offsets(shell):
    def first_sizes(line):
        return [each["shape"][0] for each in shell(f"bench --runs 1 {line}")["inputs"]]

    through_trace(Pool()).save("traced.rush")
    through_to_batch(Pool()).save("batched.rush")
    blur_engine()[1].save("blur.rush")
    np.save("offsets.npy", np.array([0, 1, 1, 9]))
    np.save("x.npy", np.ones((11, 4), "f4"))
    assert first_sizes("traced.rush") == [6, 3, 4]
    assert first_sizes("traced.rush --size x_examples=10") == [30, 11, 4]
    assert first_sizes("traced.rush --size x_examples=0") == [0, 1, 4]
    assert first_sizes("traced.rush --size x_examples=4 --input x=x.npy") == [11, 5, 4]
    assert first_sizes("traced.rush --input x.offsets=offsets.npy") == [9, 4, 4]
    assert first_sizes("batched.rush --size examples=5") == [15, 6, 4]
    assert first_sizes("batched.rush --size examples=5 --size n0=8") == [40, 6, 4]
    assert first_sizes("blur.rush --size examples=2") == [50, 3, 3]


class Features(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.MaxPool2d(2))

    @rushlight.batch
    def forward(self, image):
        return self.layers(image)


@pytest.mark.parametrize("choose", [lambda m: m, lambda m: rushlight.batch(m.layers)])
def test_a_trace_of_images_that_happen_to_be_alike_takes_other_sizes(choose):
    model = Features().eval()
    traced = rushlight.trace(choose(model), BatchTensor(list(torch.randn(2, 3, 6, 6))))
    engine = reloaded(rushlight.lower(traced, fullgraph=True))
    for sizes in ([(4, 8), (7, 5)], [(6, 6), (6, 6)]):
        images = [torch.randn(3, *size) for size in sizes]
        assert_holds(engine(BatchTensor(images)), list(map(model.layers, images)))
