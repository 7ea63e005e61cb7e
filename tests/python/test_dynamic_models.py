"""Models traced at batch 1 and one size are right at other batches, lengths and image sizes."""

import pytest
import torch
import torchvision
import transformers
from torch.export import Dim

import models
import rushlight
from checks import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:the trace does not cover")

BATCH = Dim("batch")
PICTURES = {0: BATCH, 2: Dim("height"), 3: Dim("width")}
SMALL = {"num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 16}


def check(model, example, shapes, others, name=None):
    engine = rushlight.lower(rushlight.trace(model, example, dynamic_shapes=shapes), fullgraph=True)
    for given in others:
        ours, theirs = engine(**given), model(**given)
        assert_same(*((ours[name], theirs[name]) if name else (ours, theirs)), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v2", "unet"])
def test_a_convolutional_network_takes_any_picture(name):
    model = (models.unet() if name == "unet" else models.vision(name)).model
    others = [models.images(*shape) for shape in [(2, 4, 4), (3, 65, 37), (1, 33, 64)]]
    check(model, models.images(1, 32, 32), {"x": PICTURES}, others)


def test_a_vision_transformer_takes_any_picture():
    def pictures(*shape):
        return models.images(*shape, name="pixel_values") | {"interpolate_pos_encoding": True}

    config = transformers.ViTConfig(**SMALL, intermediate_size=16, image_size=32, patch_size=8)
    others = [pictures(*shape) for shape in [(2, 32, 32), (3, 17, 49), (1, 8, 8)]]
    model = transformers.ViTModel(config).eval()
    check(model, pictures(1, 32, 32), {"pixel_values": PICTURES}, others, "last_hidden_state")


def test_a_shape_in_an_assertion_s_message_does_not_pin_the_batch():
    model = torchvision.models.VisionTransformer(32, 8, 1, 2, 16, 16).eval()
    torch.nn.init.normal_(model.heads.head.weight)
    check(model, models.images(1, 32, 32), {"x": {0: BATCH}}, [models.images(3, 32, 32)])


@pytest.mark.parametrize("masked", [True, False])
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_decoder_takes_any_length(kind, masked):
    names = ["input_ids", "attention_mask"][: 1 + masked]

    def prompts(*shape):
        drawn = models.prompts(*shape, padded=True)
        return {name: drawn[name] for name in names} | {"use_cache": False}

    config = transformers.AutoConfig.for_model(
        kind, **SMALL, vocab_size=models.VOCABULARY, initializer_range=0.2
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    shapes = {name: {0: BATCH, 1: Dim("length", max=512)} for name in names}
    others = [prompts(*shape) for shape in [(1, 1), (3, 1), (2, 2), (3, 70)]]
    check(model, prompts(1, 7), shapes, others, "logits")
