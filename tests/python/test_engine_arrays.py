"""Engines on NumPy arrays, beside PyTorch and without it."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import rushlight
from checks import count
from engines import BATCH, FORMS, Tally, mlp, quietly


def layouts(x):
    """The same values, lying in each way that an array can."""
    packed = np.zeros(x.shape, dtype=[("pad", "u1"), ("value", x.dtype)])
    packed["value"] = x
    return [
        x,
        np.asfortranarray(x),
        x[::-1, ::-1].copy()[::-1, ::-1],
        np.repeat(x, 2, axis=1)[:, ::2],
        np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
        x.astype(x.dtype.newbyteorder()),
        x.view(x.dtype.newbyteorder().newbyteorder()),
        np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
        packed["value"],
    ]


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_arrays_of_any_layout_give_arrays(form):
    model = mlp()
    with torch.enable_grad():
        fast = form(rushlight.trace(model, torch.randn(2, 4), dynamic_shapes=({0: BATCH},)))
        x = torch.randn(5, 4)
        expected = model(x).detach().numpy()
        arrays = layouts(x.numpy())
        for array in arrays:
            found = fast(array)
            assert type(found) is np.ndarray
            np.testing.assert_allclose(found, expected, atol=1e-6)
        assert count("runs") == len(arrays)
        assert isinstance(fast(x), torch.Tensor)
        row = np.broadcast_to(x.numpy()[0], (3, 4))
        np.testing.assert_allclose(fast(row), expected[[0] * 3], atol=1e-6)


@pytest.mark.parametrize("dtype", ["?", "u1", "i1", "i2", "i4", "i8", "f2", "f4", "f8"])
def test_each_dtype_is_read_and_written(dtype):
    x = np.array([1, 0, 3]).astype(dtype)
    traced = rushlight.trace(lambda x: {"twice": torch.cat([x, x])}, torch.from_numpy(x))
    for _ in range(2):
        np.testing.assert_array_equal(traced(x)["twice"], np.tile(x, 2), strict=True)


def test_an_array_is_written_where_it_lies_or_else_refused():
    traced = rushlight.trace(lambda a, b: a.add_(b), (torch.zeros(2), torch.zeros(2)))
    x, ones = np.arange(4, dtype="f4"), np.ones(2, "f4")
    backwards = x[::-1][:2]
    assert traced(backwards, ones) is backwards
    assert x.tolist() == [0, 1, 3, 4]
    with pytest.raises(rushlight.Error, match="overlaps"):
        traced(backwards, x[1:3])
    for wrong in (np.frombuffer(bytes(8), "f4"), np.zeros(2, np.dtype("f4").newbyteorder())):
        with pytest.raises(rushlight.Error, match="writes to 'a', which must be writeable"):
            traced(wrong, ones)


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        (np.ones(2), np.ones(2, "f4"), "'a' should be f32"),
        (np.ones(2, "f4"), np.ones(2, "c8"), "'b' has the dtype complex64"),
        (np.ones(2, "f4"), np.ma.ones(2, "f4"), "'b' is a masked array"),
        (np.ones(2, "f4"), torch.ones(2), "'b' is a Tensor"),
        (torch.ones(2), np.ones(2, "f4"), "'b' is a ndarray"),
    ],
)
def test_an_unfit_array_is_named(a, b, message):
    traced = rushlight.trace(lambda a, b: a + b, (torch.zeros(2), torch.zeros(2)))
    with pytest.raises(rushlight.Error, match=message):
        traced(a, b)


def test_a_bfloat16_result_is_refused():
    traced = rushlight.trace(lambda x: x.bfloat16(), torch.zeros(2))
    with pytest.raises(rushlight.Error, match="NumPy has no such dtype"):
        traced(np.zeros(2, "f4"))


WITHOUT_TORCH = """
import copy, inspect, pickle, sys
sys.modules["torch"] = None
import numpy as np, pytest, rushlight

x, y, scale = (np.load(f"{name}.npy") for name in ("x", "y", "scale"))
engine = rushlight.load("mlp.rush")
for array in (x, x, x.astype(">f4"), np.asfortranarray(x), x[::-1].copy()[::-1]):
    np.testing.assert_allclose(engine(array), y, atol=1e-6)
np.testing.assert_allclose(engine(input=x[:1]), y[:1], atol=1e-6)
assert rushlight.counters() == {"compiles": 1, "runs": 6}
with pytest.raises(rushlight.Error, match="1 to 8"):
    engine(np.zeros((9, 4), "f4"))
assert engine.metadata == {"units": "eV"}
assert list(inspect.signature(engine.forward).parameters) == ["input"]
(spec,) = engine.input_specs
assert (spec.shape[0].max, spec.shape[1], spec.dtype) == (8, 4, np.float32)
assert repr(engine) == "Engine(input: float32[batch, 4]) -> (output: float32[batch, 3])"
assert "matmul" in engine.graph.to_text() and "matmul" in engine.graph.to_dot()
engine.save("again.rush")

tally, ones = rushlight.load("tally.rush"), np.ones(3, "f4")
tally(ones)
for twin in (copy.deepcopy(tally), pickle.loads(pickle.dumps(tally)), tally):
    np.testing.assert_allclose(twin(ones), 2 * scale)

noise, draws = rushlight.load("noise.rush"), []
for seed in (0, 0, 1):
    np.random.seed(seed)
    draws.append(noise(ones)["noisy"].tolist())
assert draws[0] == draws[1] != draws[2]

with pytest.raises(rushlight.Error, match="leaves aten::.*det to PyTorch, which is not installed"):
    rushlight.load("hosted.rush")
from rushlight import *
for needs_torch in (compile, explain, lower, trace, lazy.wrap):
    with pytest.raises(rushlight.Error, match="needs PyTorch"):
        needs_torch(engine)
assert not hasattr(rushlight, "absent")
"""


def test_engines_load_and_run_without_pytorch(tmp_path):
    model, tally, x = mlp(), Tally(), torch.randn(5, 4)
    traced = rushlight.trace(model, x, dynamic_shapes=({0: BATCH},))
    traced.save(tmp_path / "mlp.rush", metadata={"units": "eV"})
    rushlight.trace(tally, torch.ones(3)).save(tmp_path / "tally.rush")
    noise = rushlight.trace(lambda x: {"noisy": torch.randn_like(x)}, torch.ones(3))
    noise.save(tmp_path / "noise.rush")
    hosted = quietly(rushlight.trace, lambda x: x.det(), torch.eye(2))
    quietly(hosted.save, tmp_path / "hosted.rush")
    for name, tensor in {"x": x, "y": model(x), "scale": tally.scale}.items():
        np.save(tmp_path / name, tensor.detach().numpy())

    environment = os.environ | {"PYTHONPATH": str(Path(rushlight.__file__).parents[1])}
    command = [sys.executable, "-c", WITHOUT_TORCH]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True, timeout=100)
    assert (tmp_path / "again.rush").read_bytes() == (tmp_path / "mlp.rush").read_bytes()
