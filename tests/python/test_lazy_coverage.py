"""Real models, and every optimiser, train on lazy tensors with nothing left to PyTorch."""

import copy
import inspect

import pytest
import torch
import torchvision
import transformers
from torch import nn
from torch.nn import functional
from torch.nn.utils import rnn

from rushlight import lazy

pytestmark = pytest.mark.usefixtures("native_training")

SMALL = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}


def check_training(model, loss, *inputs, make=lambda p: torch.optim.SGD(p, 0.01, 0.5), steps=2):
    ours = lazy.wrap(copy.deepcopy(model))
    for each, given in ((model, inputs), (ours, list(map(lazy.wrap, inputs)))):
        optimiser = make(list(each.parameters()))

        def closure(each=each, given=given):
            each.zero_grad()
            value = loss(each, *given)
            value.backward()
            nn.utils.clip_grad_norm_(each.parameters(), 1)
            return value

        for _ in range(steps):
            optimiser.step(closure)
            lazy.sync()
    torch.testing.assert_close(lazy.materialize(ours).state_dict(), model.state_dict())


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_a_language_model_with_padding(kind):
    if kind == "llama":
        config = transformers.LlamaConfig(vocab_size=20, num_key_value_heads=1, **SMALL)
        model = transformers.LlamaForCausalLM(config)
    else:
        sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
        config = transformers.T5Config(
            vocab_size=20, dropout_rate=0.0, decoder_start_token_id=0, **sizes
        )
        model = transformers.T5ForConditionalGeneration(config)
    mask = torch.arange(6) < torch.tensor([[6], [4]])
    loss = lambda model, ids, mask: model(ids, mask.long(), labels=ids).loss  # noqa: E731
    check_training(model, loss, torch.randint(20, (2, 6)), mask)


IMAGE_MODELS = {
    "resnet": lambda: transformers.ResNetForImageClassification(
        transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    ),
    "mobilenet": lambda: torchvision.models.MobileNetV2(
        2, 0.25, [[1, 16, 1, 1], [6, 24, 2, 2]], dropout=0
    ),
    "vit": lambda: transformers.ViTForImageClassification(
        transformers.ViTConfig(image_size=16, patch_size=8, **SMALL)
    ),
}


@pytest.mark.parametrize("kind", IMAGE_MODELS)
def test_a_classifier_of_images(kind):
    def loss(model, images, labels):
        result = model(images)
        return functional.cross_entropy(getattr(result, "logits", result), labels)

    check_training(IMAGE_MODELS[kind](), loss, torch.randn(3, 3, 16, 16), torch.tensor([0, 1, 0]))


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer(layer, bias, is_packed):
    def loss(model, x):
        if not is_packed:
            return model(x)[0].sin().sum()
        packed = rnn.pack_padded_sequence(x, [2, 4, 1], batch_first=True, enforce_sorted=False)
        return rnn.pad_packed_sequence(model(packed)[0])[0].sin().sum()

    model = layer(2, 3, bias=bias, batch_first=True, bidirectional=True)
    check_training(model, loss, torch.randn(3, 4, 2, requires_grad=True))


def ways_to_step():
    for name, kind in vars(torch.optim).items():
        if isinstance(kind, type) and name not in ("Optimizer", "SparseAdam"):
            ways = {"foreach", "fused"} & inspect.signature(kind).parameters.keys()
            plain = dict.fromkeys(ways & {"foreach"}, False)
            yield pytest.param(kind, plain, id=name)
            yield from (pytest.param(kind, {w: True}, id=f"{name}-{w}") for w in sorted(ways))


@pytest.mark.parametrize(("kind", "options"), list(ways_to_step()))
def test_an_optimiser(kind, options):
    model = nn.Sequential(nn.Linear(4, 3, bias=False), nn.Tanh(), nn.Linear(3, 2, bias=False))
    check_training(
        model.double(),
        lambda model, x: (model(x) - 1).square().mean(),
        torch.randn(5, 4, dtype=torch.float64),
        make=lambda parameters: kind(parameters, 0.01, **options),
        steps=1 if kind is torch.optim.LBFGS else 3,
    )
