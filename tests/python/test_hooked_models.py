"""Hooks in whole Hugging Face models: the library's own, and the user's."""

import torch
import transformers

import rushlight
from checks import as_in_eager, count, gradients

SIZES = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}


def bert():
    config = transformers.BertConfig(
        **SIZES, intermediate_size=32, hidden_dropout_prob=0, attention_probs_dropout_prob=0
    )
    return transformers.BertModel(config)


def tokens(length):
    return torch.randint(50, (2, length))


@as_in_eager
def test_hidden_states_come_with_gradients_and_beside_other_hooks(compiler):
    model = bert()
    fast = compiler(model)
    for length in (5, 5, 7):
        output = fast(tokens(length), output_hidden_states=True)
        states = output.hidden_states
        yield states, torch.autograd.grad(output.pooler_output.sum(), states)
    for layer, prepend in zip(model.encoder.layer, (True, False, True), strict=True):
        layer.register_forward_hook(lambda _, __, y: y * 2, prepend=prepend)
    for length in (5, 6):
        yield fast(tokens(length), output_hidden_states=True).hidden_states, fast(tokens(length))[0]


def test_the_hooks_that_collect_hidden_states_cost_no_pause():
    model, x = bert(), tokens(5)
    model(x, output_hidden_states=True)
    fast = rushlight.compile(model, fullgraph=True)
    for _ in range(2):
        assert len(fast(x, output_hidden_states=True).hidden_states) == 4
        assert fast(x).hidden_states is None
    assert count("compiles") == 2
    assert "pauses" not in rushlight.explain(fast)


@as_in_eager
def test_the_librarys_gradient_checkpointing_trains(compiler):
    model = bert()
    model.gradient_checkpointing_enable()
    fast = compiler(model)
    for length in (5, 5, 7):
        fast(tokens(length)).pooler_output.sum().backward()
        yield gradients(model)


@as_in_eager
def test_a_steering_hook_gives_eagers_tokens(compiler):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, intermediate_size=32))
    direction, lengths = torch.randn(16) / 50, []

    def steer(_, __, kwargs, hidden):
        lengths.append(kwargs["past_key_values"].get_seq_length())
        return hidden + direction

    model.model.layers[1].register_forward_hook(steer, with_kwargs=True)
    fast = compiler(model.eval())
    for length in (4, 6):
        yield fast.generate(tokens(length), max_new_tokens=12, pad_token_id=0), lengths
