"""Hugging Face's `generate` runs natively, in a few graphs, and gives eager's tokens."""

import pytest
import torch
import transformers

import rushlight
from checks import assert_same, count, left_to_pytorch

WINDOW = 10
TOKENS = {"vocab_size": 61, "bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
SIZES = {
    **TOKENS,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.3,  # so that each token depends on all before it
}
WHISPER = {
    **TOKENS,
    **{f"{side}_attention_heads": 4 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 48 for side in ("encoder", "decoder")},
    **{f"{side}_layers": 1 for side in ("encoder", "decoder")},
    "d_model": 32,
    "num_mel_bins": 8,
    "max_source_positions": 10,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
    "suppress_tokens": [2],
    "begin_suppress_tokens": None,
    "init_std": 0.3,
}
CONFIGURATIONS = {
    "gpt2": {**TOKENS, "n_embd": 32, "n_layer": 2, "n_head": 4, "initializer_range": 0.3},
    "llama": SIZES,
    "qwen2": {
        **SIZES,
        "use_sliding_window": True,
        "sliding_window": WINDOW,
        "max_window_layers": 1,
    },
    "mistral": {**SIZES, "sliding_window": WINDOW},
    "gemma2": {**SIZES, "sliding_window": WINDOW},
}
STATIC = {"cache_implementation": "static"}


def language_model(name):
    configuration = transformers.AutoConfig.for_model(name, **CONFIGURATIONS[name])
    return transformers.AutoModelForCausalLM.from_config(configuration).eval()


def prompt(length, batch=1):
    """Padded on the left, in all rows but the first."""
    mask = (torch.arange(length) >= torch.arange(batch)[:, None]).long()
    return {"input_ids": torch.randint(3, 61, (batch, length)) * mask, "attention_mask": mask}


def written(generate, inputs, tokens=12, **settings):
    torch.manual_seed(1)
    found = generate(
        **inputs,
        max_new_tokens=tokens,
        return_dict_in_generate=True,
        output_logits=True,
        **settings,
    )
    return found.sequences, torch.stack(found.logits)


def check(fast, model, inputs, **settings):
    """Returns the count of graphs that it took."""
    before, runs = count("compiles"), count("runs")
    expected = written(model.generate, inputs, **settings)
    assert_same(written(fast.generate, inputs, **settings), expected, atol=1e-4, rtol=1e-4)
    assert count("runs") >= runs + len(expected[1])
    assert left_to_pytorch() == {}
    return count("compiles") - before


@pytest.mark.parametrize("settings", [{}, STATIC], ids=["growing", "static"])
@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_a_padded_batch_needs_few_graphs_and_then_none(name, settings):
    model = language_model(name)
    fast = rushlight.compile(model, fullgraph=True)
    graphs = [check(fast, model, prompt(length, 2), **settings) for length in (4, 6, 7)]
    assert sum(graphs) <= (4 if name in ("gpt2", "llama") else 6)
    assert graphs[-1] == 0


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gpt2", {"num_beams": 3}),
        ("llama", {"do_sample": True, "top_k": 20}),
        ("mistral", {"num_beams": 2, **STATIC}),
    ],
)
def test_beam_search_and_sampling_give_eagers_tokens(name, settings):
    model = language_model(name)
    check(rushlight.compile(model, fullgraph=True), model, prompt(5, 2), **settings)


def test_with_dynamic_sizes_a_second_prompt_compiles_nothing():
    model = language_model("llama")
    fast = rushlight.compile(model, dynamic=True, freeze=True, fullgraph=True)
    assert [check(fast, model, prompt(length)) for length in (4, 9)] == [2, 0]


@pytest.mark.parametrize("settings", [{}, STATIC], ids=["growing", "static"])
def test_a_prompt_may_be_longer_than_the_window(settings):
    model = language_model("mistral")
    check(rushlight.compile(model, fullgraph=True), model, prompt(WINDOW + 3), **settings)


@pytest.mark.parametrize(
    ("name", "settings", "freeze"),
    [("gpt2", {"num_beams": 2}, False), ("llama", {"do_sample": True, **STATIC}, True)],
)
def test_a_compiled_forward_may_be_assigned_to_the_model(name, settings, freeze):
    model, inputs = language_model(name), prompt(5, 2)
    expected = written(model.generate, inputs, **settings)
    model.forward = rushlight.compile(model.forward, freeze=freeze, fullgraph=True)
    assert_same(written(model.generate, inputs, **settings), expected, atol=1e-4, rtol=1e-4)
    assert count("runs") == 12
    assert count("compiles") <= 3


@pytest.mark.parametrize(
    ("precision", "settings", "error"), [("bf16", STATIC, 0.05), ("int8", {}, 0.15)]
)
def test_narrow_weights_give_logits_near_eagers_along_the_same_text(precision, settings, error):
    model, inputs = language_model("llama"), prompt(5)
    fast = rushlight.compile(model, precision=precision, freeze=True, fullgraph=True)
    text, logits = written(fast.generate, inputs, **settings)
    expected = model(text[:, :-1]).logits[0, -len(logits) :]
    assert 1e-4 < (logits[:, 0] - expected).norm() / expected.norm() < error
    assert count("runs") == 12
    assert count("compiles") <= 3


@pytest.mark.parametrize("settings", [{}, STATIC], ids=["growing", "static"])
def test_a_steering_hook_gives_eagers_tokens_past_a_sliding_window(settings):
    model, inputs, direction = language_model("mistral"), prompt(5), torch.randn(32)
    fast = rushlight.compile(model, fullgraph=True)
    plain, _ = written(model.generate, inputs, **settings)
    model.model.layers[0].register_forward_hook(lambda _, __, hidden: hidden + direction)
    assert check(fast, model, inputs, tokens=20, **settings) <= 5
    assert not torch.equal(written(fast.generate, inputs, **settings)[0], plain)


@pytest.mark.parametrize("settings", [{}, {"num_beams": 2, **STATIC}], ids=["growing", "static"])
def test_whisper_runs_its_encoder_and_its_decoder_natively(settings):
    configuration = transformers.WhisperConfig(**WHISPER)
    model = transformers.WhisperForConditionalGeneration(configuration).eval()
    fast = rushlight.compile(model, freeze=True, fullgraph=True)
    for _ in range(2):
        rushlight.reset_counters()
        sound = torch.randn(2, 8, 20)
        expected = model.generate(sound, max_new_tokens=8, **settings)
        assert count("runs") == 0
        assert_same(fast.generate(sound, max_new_tokens=8, **settings), expected)
        assert count("runs") == 1 + 8
    assert count("compiles") == 0
    assert "WhisperEncoder.forward on" in rushlight.explain(fast)


def test_whispers_compiled_forward_runs_its_decoder_natively():
    model = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**WHISPER))
    sound = torch.randn(2, 8, 20)
    expected = model.eval().generate(sound, max_new_tokens=8)
    model.forward = rushlight.compile(model.forward, fullgraph=True)
    assert_same(model.generate(sound, max_new_tokens=8), expected)
    assert count("runs") == 8
    assert count("compiles") <= 3
