"""Engines at a precision, and their files."""

import io

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

import rushlight
from engines import quietly, through_file, through_pickle
from precisions import (
    DTYPES,
    ERROR_MAX,
    WAYS,
    Beside,
    Language,
    Spelt,
    assert_rounds,
    each_precision,
    error,
    exact_rows,
    rounded,
    stored,
)
from rushlight import _native


@each_precision
def test_a_file_shrinks_and_holds_a_tied_weight_once(precision):
    model, tokens = Language(2000, 256), torch.randint(2000, (12,))
    traced, files = rushlight.trace(model, tokens), (io.BytesIO(), io.BytesIO())
    engine = rushlight.lower(traced, precision=precision)
    engine.save(files[0])
    traced.save(files[1])
    ratio = len(files[0].getvalue()) / len(files[1].getvalue())
    assert ratio < DTYPES[precision].itemsize / 4 + 0.01

    tensors = safetensors.torch.load(files[0].getvalue())
    matrices = ["layers.0.weight", "layers.1.weight", "table.weight"]
    assert sorted(n for n, t in tensors.items() if t.dtype != torch.float32) == matrices
    for name in matrices:
        held = tensors[name].float() * tensors.get(f"{name}.scale", 1)
        assert torch.equal(held, rounded(model.get_parameter(name), precision))
    for again in (through_file(engine), through_pickle(engine)):
        assert torch.equal(again(tokens), engine(tokens))


def test_an_engine_holds_only_its_narrow_weights():
    traced = rushlight.trace(nn.Linear(1024, 1024), torch.randn(1, 1024))
    before = _native.bytes_in_use()
    engine = rushlight.lower(traced, precision="int8")
    assert _native.bytes_in_use() - before < 2.5 * 1024 * 1024
    assert engine.input_specs[0].dtype == engine.output_specs[0].dtype == torch.float32


def test_a_narrow_engine_is_converted_as_its_inputs_and_outputs_would_be():
    engine = WAYS["lowered"](Beside(), exact_rows(5, 32), precision="bf16")
    assert engine.float() is engine
    with pytest.raises(rushlight.Error, match="cannot be converted"):
        engine.bfloat16()


def test_a_weight_with_two_forms_is_stored_in_both():
    model = Spelt((24, 32), lambda x, w: F.linear(x, w).relu() @ w + w.sum(0))
    x = torch.randn(8, 32)
    engine = WAYS["loaded"](model, x, precision="int8")
    assert error(engine(x), model(x)) < ERROR_MAX["int8"]
    assert torch.equal(stored(engine)["weight"], model.weight)


def test_an_engine_can_be_narrowed_once():
    model, x = Beside(), exact_rows(5, 32)
    wide = WAYS["loaded"](model, x)
    wide.metadata["units"] = "eV"
    narrow = rushlight.lower(wide, precision="int8", keep_fp32=["head"])
    assert_rounds(narrow, model, "int8", "blocks.0.0", "blocks.1.0")
    assert_rounds(wide, model, "int8")
    assert narrow.metadata == {"units": "eV"}
    assert_rounds(
        rushlight.lower(narrow, precision="int8"), model, "int8", "blocks.0.0", "blocks.1.0", "head"
    )
    with pytest.raises(rushlight.Error, match="in int8 already"):
        rushlight.lower(narrow, precision="bf16")


def test_a_split_is_lowered_at_a_precision():
    model, x = Beside(), exact_rows(5, 32)
    parts = rushlight.split(rushlight.trace(model, x), exclude=[torch.ops.aten.cat])
    engine = quietly(rushlight.lower, parts, precision="int8", keep_fp32=["blocks.1"])
    assert_rounds(engine, model, "int8", "blocks.0.0", "head")
