"""Pretrained encoders, traced from one unpadded sentence, are right on padded batches."""

import subprocess

import pytest
import safetensors.torch
import torch
import transformers
from torch.export import Dim

import models
import rushlight
from checks import count, left_to_pytorch

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SIZES = {0: Dim("batch", min=1, max=32), 1: Dim("length", min=1, max=512)}


def padded_batch(names, batch, length):
    tokens = models.tokens(batch, length, padded=True)
    tokens["token_type_ids"] = torch.randint(2, (batch, length))
    return {name: tokens[name] for name in names}


def assert_close(actual, expected):
    for name, tensor in expected.items():
        largest = tensor.abs().max().item()
        torch.testing.assert_close(actual[name], tensor, rtol=0, atol=1e-4 * largest)


@pytest.mark.filterwarnings("error::rushlight.Warning")
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        (models.MINILM, transformers.AutoModel),
        (SST2, transformers.AutoModelForSequenceClassification),
    ],
    ids=["minilm", "sst2"],
)
def test_an_encoder_is_right_from_python_and_from_the_executable(name, kind, executable, tmp_path):
    model = kind.from_pretrained(name).eval()
    example = transformers.AutoTokenizer.from_pretrained(name)("Fine.", return_tensors="pt")
    assert example["attention_mask"].all()
    traced = rushlight.trace(model, example, dynamic_shapes=dict.fromkeys(example, SIZES))
    path, inputs, outputs = (tmp_path / file for file in ("model.rush", "in", "out"))
    rushlight.lower(traced, fullgraph=True).save(path)
    engine = rushlight.load(path)

    def from_executable(**batch):
        safetensors.torch.save_file(batch, inputs)
        subprocess.run(
            [executable, "run", path, "--input", inputs, "--output", outputs], check=True
        )
        return safetensors.torch.load_file(outputs)

    for shape in [(1, 1), (32, 1), (3, 17), (1, 512)]:
        batch = padded_batch(example, *shape)
        expected = model(**batch)
        assert type(engine(**batch)) is type(expected)
        for run in (traced, engine, from_executable):
            assert_close(run(**batch), expected)
    assert (count("runs"), left_to_pytorch()) == (12, {})

    # Rows are independent, so eager need not compute all of the largest batch.
    batch, rows = padded_batch(example, 32, 512), [0, 31]
    expected = model(**{key: tensor[rows] for key, tensor in batch.items()})
    for run in (engine, from_executable):
        assert_close({key: tensor[rows] for key, tensor in run(**batch).items()}, expected)


def test_a_decoder_takes_and_gives_its_cache():
    model = models.build("llama").model

    def step(length):
        cache = model(torch.randint(models.VOCABULARY, (1, length))).past_key_values
        return {"input_ids": torch.randint(models.VOCABULARY, (1, 1)), "past_key_values": cache}

    past = {2: Dim("past", min=1)}
    shapes = {"past_key_values": {"layers": [{"keys": past, "values": past}] * 3}}
    with pytest.warns(rushlight.Warning, match=r"sets past_key_values.layers\[0\].keys"):
        engine = rushlight.lower(rushlight.trace(model, step(5), dynamic_shapes=shapes))
    call = step(1)
    ours = call["past_key_values"]
    for _ in range(3):
        actual = engine(input_ids=call["input_ids"], past_key_values=ours)
        assert_close(actual, {"logits": model(**call).logits})
        ours = actual.past_key_values
    assert ours.get_seq_length() == 4


def test_hidden_states_are_traced_and_leave_no_hook_behind():
    config = transformers.BertConfig(
        hidden_size=32, num_hidden_layers=2, num_attention_heads=2, intermediate_size=64
    )
    model, call = transformers.BertModel(config).eval(), {"output_hidden_states": True}
    traced = rushlight.trace(model, models.tokens() | call)
    call |= models.tokens(padded=True)
    actual, expected = traced(**call).hidden_states, model(**call).hidden_states
    assert len(actual) == len(expected) == 3
    assert_close(actual, dict(enumerate(expected)))
