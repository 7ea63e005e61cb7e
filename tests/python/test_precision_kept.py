"""`keep_fp32=`, and the report that says what to keep."""

import copy
import math
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import rushlight
from checks import count
from precisions import (
    ERROR_MAX,
    WAYS,
    Beside,
    Head,
    Language,
    assert_rounds,
    each_own_way,
    each_way,
    error,
    exact_rows,
)


@pytest.mark.parametrize(
    ("keep", "narrowed"),
    [
        (lambda _: "head", ["blocks.0.0", "blocks.1.0"]),
        (lambda _: ["head.weight", "blocks.1"], ["blocks.0.0"]),
        (lambda _: ["blocks.*.0"], ["head"]),
        (lambda _: ["blocks.0.1"], ["blocks.0.0", "blocks.1.0", "head"]),
        (lambda _: [Head], ["blocks.0.0", "blocks.1.0"]),
        (lambda _: nn.Sequential, ["head"]),
        (lambda model: model.blocks, ["head"]),
        (lambda model: [model], []),
    ],
)
@each_own_way
def test_keep_fp32_takes_names_globs_classes_and_instances(way, keep, narrowed):
    model = Beside()
    fast = way(model, exact_rows(5, 32), precision="int8", keep_fp32=keep(model))
    assert_rounds(fast, model, "int8", *narrowed)


@each_way
@pytest.mark.usefixtures("_fresh_dynamo")
def test_every_way_keeps_a_module_that_it_is_given(way):
    model = Beside()
    fast = way(model, exact_rows(5, 32), precision="int8", keep_fp32=[model.blocks[0]])
    assert_rounds(fast, model, "int8", "blocks.1.0", "head")


@each_own_way
def test_a_function_keeps_the_classes_that_it_reaches(way):
    model = Beside()
    fast = way(lambda x: model(x), exact_rows(5, 32), precision="int8", keep_fp32=[Head])  # noqa: PLW0108
    assert_rounds(fast, model, "int8", "blocks.0.0", "blocks.1.0")


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("way", ["module", "weights", "batched", "backend"])
@pytest.mark.usefixtures("_fresh_dynamo")
def test_layers_that_could_share_a_graph_are_each_kept_or_not(way, first):
    layers = [nn.Sequential(nn.Linear(32, 8)) for _ in range(2)]
    options = {"precision": "int8", "keep_fp32": [layers[0]], "fullgraph": True}
    by_module = rushlight.compile(lambda layer, x: layer(x), **options)
    by_weights = rushlight.compile(nn.functional.linear, **options)
    batched = rushlight.batch(lambda layer, x: layer(x), **options)
    run = {
        "module": by_module,
        "weights": lambda layer, x: by_weights(x, *layer.parameters()),
        "batched": lambda layer, x: batched(layer, rushlight.BatchTensor([x, x])).unbind()[0],
        "backend": lambda layer, x: torch.compile(
            layer.forward, backend="rushlight", options=options
        )(x),
    }[way]
    for index in (first, 1 - first) * 2:
        assert_rounds(partial(run, layers[index]), layers[index], "int8", *["0"][:index])
    assert count("compiles") == 2


def test_a_module_is_kept_across_hooks_that_compute_its_weight():
    model = Beside()
    prune.l1_unstructured(model.head, "weight", 0.5)
    fast = rushlight.compile(model, precision="int8", keep_fp32=[model.head], fullgraph=True)
    x = torch.randn(5, 32)
    fast(x)
    compiles = count("compiles")
    for _ in range(2):
        actual, expected = fast(x), model(x)
        assert error(actual[:, 16:], expected[:, 16:]) < 1e-6 < error(actual, expected)
    assert count("compiles") == compiles


@pytest.mark.parametrize("name", ["table", "head"])
@each_own_way
def test_keeping_a_tied_weight_keeps_all_its_uses(way, name):
    model, tokens = Language(), torch.randint(96, (12,))
    fast = way(model, tokens, precision="int8", keep_fp32=[name, "layers"])
    assert error(fast(tokens), model(tokens)) < ERROR_MAX["fp32"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int4"}, "precision='int4' is none of"),
        ({"precision": torch.float64}, "precision=torch.float64 is none of"),
        ({"precision": ["bf16"]}, "is none of"),
        ({"keep_fp32": ["head"]}, "keep_fp32 needs a precision"),
        ({"precision": "int8", "keep_fp32": ["haed"]}, "no submodule or weight 'haed'.*'head'"),
        ({"precision": "int8", "keep_fp32": ["blocks.*.7"]}, "no submodule or weight"),
        ({"precision": "int8", "keep_fp32": [3]}, "keep_fp32 takes modules"),
        ({"precision": "int8", "keep_fp32": [nn.Linear(8, 8)]}, "this Linear is no part"),
    ],
)
@each_own_way
def test_wrong_options_are_errors_at_once(way, options, message):
    with pytest.raises(rushlight.Error, match=message):
        way(Beside(), exact_rows(5, 32), **options)


@pytest.mark.usefixtures("_fresh_dynamo")
def test_names_and_classes_are_refused_where_they_are_not_known():
    model, x = Beside(), exact_rows(5, 32)
    with pytest.raises(rushlight.Error, match="a function has no submodule 'head'"):
        rushlight.compile(torch.sin, precision="int8", keep_fp32=["head"])
    with pytest.raises(Exception, match="takes only modules themselves"):
        WAYS["backend"](model, x, precision="int8", keep_fp32=["head"])(x)
    with pytest.raises(rushlight.Error, match="give their names"):
        rushlight.lower(WAYS["loaded"](model, x), precision="int8", keep_fp32=[Head])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_keeps_its_precision(duplicate):
    model = Beside()
    fast = rushlight.compile(model, precision="int8", keep_fp32=[model.head])
    assert_rounds(duplicate(fast), model, "int8", "blocks.0.0", "blocks.1.0")


def test_the_report_ranks_layers_by_the_error_that_each_causes():
    model, tokens = Language(), torch.randint(96, (12,))
    model.layers[1].weight[:, 0] = 30  # which leaves the rest of each row few steps
    model.table.weight[:, 0] = model.layers[0].weight[0] = model.layers[0].bias[0] = 0
    report = rushlight.precision_report(model, tokens, precision="int8")
    assert report.worst() == ["layers.1"]
    assert sorted(report.layers) == ["layers.0", "layers.1", "table"]
    assert list(report.layers.values()) == sorted(report.layers.values(), reverse=True)
    assert f"{report.layers['layers.1']:.2e}  layers.1" in str(report)

    def error_with(kept):
        fast = rushlight.compile(model, precision="int8", keep_fp32=kept)
        return error(fast(tokens), model(tokens))

    assert report.error == pytest.approx(error_with([]), rel=0.01)
    assert report.layers["layers.0"] == pytest.approx(error_with(["table", "layers.1"]), rel=0.01)
    assert error_with(report.worst()) < report.error / 3

    rest = rushlight.precision_report(model, tokens, precision="int8", keep_fp32=report.worst())
    assert sorted(rest.layers) == ["layers.0", "table"]
    assert rest.error == pytest.approx(error_with(report.worst()), rel=0.01)


def test_the_report_leaves_the_model_alone_and_draws_alike_in_each_run():
    model = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 4))
    x, before, state = torch.randn(8, 16), copy.deepcopy(model.state_dict()), torch.get_rng_state()
    report = rushlight.precision_report(model, {"input": x}, precision=torch.float16)
    assert 0 < report.error < ERROR_MAX["fp16"]
    assert sorted(report.layers) == ["0", "3"]
    torch.testing.assert_close(model.state_dict(), before)
    assert torch.equal(torch.get_rng_state(), state)


def test_the_report_blames_the_layer_that_overflows():
    model, x = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 4)), torch.randn(8, 16)
    model[1].weight[0, 0] = 1e6
    report = rushlight.precision_report(model, x, precision="fp16")
    assert (report.worst(), report.error) == (["1"], math.inf)
