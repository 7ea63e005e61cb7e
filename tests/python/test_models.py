"""Whole models, compiled with fullgraph=True, give eager's answers and run natively."""

import os
import random
import subprocess
import sys
from collections.abc import Mapping

import pytest
import torch
from transformers import Cache, EncoderDecoderCache

import models
import rushlight

TOLERANCE = 1e-4  # of the largest magnitude in each of eager's outputs

with_either_weights = pytest.mark.parametrize("freeze", [False, True], ids=["live", "frozen"])


@pytest.fixture(autouse=True)
def _inference():
    rushlight.reset_counters()
    with torch.no_grad():
        yield


def parts(value):
    """What a container or a cache holds, by name; None for anything else."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if isinstance(value, EncoderDecoderCache):
        return {
            "self": value.self_attention_cache,
            "cross": value.cross_attention_cache,
            "is_updated": value.is_updated,
        }
    if isinstance(value, Cache):
        layers = [(layer.keys, layer.values) for layer in value.layers]
        return {"length": value.get_seq_length(), "layers": layers}
    return None


def assert_matches(actual, expected, path="output"):
    assert type(actual) is type(expected), path
    if isinstance(expected, torch.Tensor):
        largest = expected.abs().max().item()
        torch.testing.assert_close(
            actual, expected, rtol=0, atol=TOLERANCE * largest, msg=lambda text: f"{path}: {text}"
        )
    elif (expected_parts := parts(expected)) is not None:
        actual_parts = parts(actual)
        assert list(actual_parts) == list(expected_parts), path
        for key, part in expected_parts.items():
            assert_matches(actual_parts[key], part, f"{path}[{key!r}]")
    else:
        assert actual == expected, path


def count(name):
    return rushlight.counters().get(name, 0)


def call_natively(fast, arguments):
    runs = count("runs")
    output = fast(**arguments)
    assert count("runs") > runs
    assert count("eager_calls") == 0
    assert [key for key in rushlight.counters() if key.startswith("aten::") and count(key)] == []
    return output


def check_call(fast, model, arguments):
    """Returns the compiled model's output, then eager's."""
    actual, expected = call_natively(fast, arguments), model(**arguments)
    assert_matches(actual, expected)
    return actual, expected


def first_tensor(output):
    while not isinstance(output, torch.Tensor):
        output = next(iter(parts(output).values()))
    return output


@with_either_weights
@pytest.mark.parametrize("name", models.BUILDERS)
def test_model_matches_eager_on_new_values_after_one_compile(name, freeze):
    case = models.build(name)
    fast = rushlight.compile(case.model, freeze=freeze, fullgraph=True)
    first, second = (first_tensor(check_call(fast, case.model, case.draw())[1]) for _ in range(2))
    assert count("compiles") == 1
    # Otherwise a model that ignored its input could pass.
    assert (first - second).abs().max() > 100 * TOLERANCE * first.abs().max() > 1e-4


@pytest.mark.parametrize("start_padded", [False, True], ids=["unpadded_first", "padded_first"])
@pytest.mark.parametrize(
    "name", ["minilm", "bert", "distilgpt2", "t5", "llama", "transformer_encoder"]
)
def test_padded_and_unpadded_batches_match_eager_in_turn(name, start_padded):
    case = models.build(name)
    fast = rushlight.compile(case.model, fullgraph=True)
    for padded in [start_padded, not start_padded] * 2:
        check_call(fast, case.model, case.draw(padded=padded))
    assert count("compiles") <= 2


def next_step(arguments, output):
    """The arguments that feed each row one more token, with the cache from `output`."""
    mask = arguments["attention_mask"]
    token = torch.arange(7, 7 + len(mask))[:, None] * output.past_key_values.get_seq_length()
    following = arguments | {"past_key_values": output.past_key_values}
    if "decoder_input_ids" in arguments:
        return following | {"decoder_input_ids": token}
    return following | {"input_ids": token, "attention_mask": torch.cat([mask, mask[:, -1:]], 1)}


@pytest.mark.parametrize("padded", [False, True], ids=["unpadded", "padded"])
@pytest.mark.parametrize("name", ["distilgpt2", "llama", "t5"])
def test_decoder_continues_from_the_cache_that_it_returned(name, padded):
    case = models.build(name)
    fast = rushlight.compile(case.model, fullgraph=True)
    ours = theirs = case.draw(padded=padded)
    actual, expected = check_call(fast, case.model, ours)
    for _ in range(4):
        ours, theirs = next_step(ours, actual), next_step(theirs, expected)
        actual, expected = call_natively(fast, ours), case.model(**theirs)
        assert_matches(actual, expected)
        assert actual.past_key_values is ours["past_key_values"]


@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_recurrent_net_continues_from_the_state_that_it_returned(name):
    case = models.build(name)
    fast = rushlight.compile(case.model, fullgraph=True)
    state = None
    for _ in range(3):
        (_, state), _ = check_call(fast, case.model, case.draw() | {"hx": state})


TEXT_SIZES = [{"batch": b, "length": n} for b, n in [(2, 9), (3, 14), (1, 33), (5, 1), (2, 9)]]
IMAGE_SIZES = [
    {"batch": b, "height": h, "width": w}
    for b, h, w in [(2, 64, 64), (3, 64, 64), (1, 75, 50), (2, 33, 96), (2, 64, 64)]
]
SIZES = {
    "distilgpt2": TEXT_SIZES,
    "t5": TEXT_SIZES,
    "llama": TEXT_SIZES,
    "transformer_encoder": TEXT_SIZES,
    "lstm": TEXT_SIZES,
    "gru": TEXT_SIZES,
    "resnet50": IMAGE_SIZES,
    "efficientnet_b0": IMAGE_SIZES,
    "convnext_tiny": IMAGE_SIZES,
    "swin_t": IMAGE_SIZES,
    "unet": IMAGE_SIZES,
}


@pytest.mark.parametrize(
    ("name", "freeze"),
    [*((name, False) for name in SIZES), ("llama", True), ("resnet50", True), ("unet", True)],
)
def test_model_matches_eager_as_shapes_change(name, freeze):
    case = models.build(name)
    fast = rushlight.compile(case.model, freeze=freeze, fullgraph=True)
    for sizes in SIZES[name]:
        check_call(fast, case.model, case.draw(**sizes))


def test_a_thousand_random_shapes_of_minilm_cost_at_most_eight_compiles():
    case = models.build("minilm")
    fast = rushlight.compile(case.model, fullgraph=True)
    generator = random.Random(0)
    seen = set()
    for _ in range(1000):
        batch = generator.randint(1, 8)
        shape = batch, generator.randint(1, 128 // batch), generator.random() < 0.5
        if shape in seen:
            call_natively(fast, case.draw(*shape))
        else:
            check_call(fast, case.model, case.draw(*shape))
        seen.add(shape)
    assert {(1, 1, False), (1, 5, True), (8, 1, False)} <= seen
    assert count("compiles") <= 8, rushlight.explain(fast)


FRESH_PROCESS = """
import sys

import torch
from torch import nn

import rushlight

convolutional = nn.Sequential(
    nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2),
    nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4),
)
transformer = nn.TransformerEncoderLayer(32, 4, 48, activation="gelu", batch_first=True)
with torch.no_grad():
    for model, shape in [(convolutional, (3, 12, 12)), (transformer, (7, 32))]:
        fast = rushlight.compile(model.eval(), fullgraph=True)
        for batch in (2, 2, 3):
            x = torch.randn(batch, *shape)
            assert torch.allclose(fast(x), model(x), atol=1e-4)
assert rushlight.counters()["runs"] == 6, rushlight.counters()
loss = rushlight.compile(nn.CrossEntropyLoss(torch.rand(5), label_smoothing=0.1), fullgraph=True)
loss(torch.randn(3, 5, requires_grad=True), torch.tensor([0, 4, -100])).backward()
print([name for name in ("torch._dynamo", "sympy") if name in sys.modules])
"""


def test_compiling_needs_no_compiler_and_imports_neither_dynamo_nor_sympy(tmp_path):
    process = subprocess.run(
        [sys.executable, "-c", FRESH_PROCESS],
        env=os.environ | {"PATH": str(tmp_path)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert process.returncode == 0, process.stderr
    assert process.stdout.strip() == "[]"
