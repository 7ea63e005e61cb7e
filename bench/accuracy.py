"""What each precision costs pretrained models on real inputs: `python -m bench.accuracy`."""

import argparse
import pydoc_data.topics
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import timm
import torch
import transformers
from skimage import data
from torch import Tensor
from torchvision.transforms.functional import normalize, resize, to_tensor

import rushlight

PRECISIONS = ("bf16", "fp16", "int8")
TOKENS = 512
PHOTOGRAPHS = ("astronaut", "chelsea", "coffee", "rocket")


class Subject(NamedTuple):
    model: torch.nn.Module
    example: Tensor
    next_tokens: Tensor | None = None


def _prose(name: str) -> Tensor:
    """From the Python language reference, which comes with Python."""
    words = pydoc_data.topics.topics["execmodel"].split()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(" ".join(words), max_length=TOKENS, truncation=True).input_ids
    return torch.tensor([tokens])


def _pictures(mean: tuple[float, ...], spread: tuple[float, ...]) -> Tensor:
    """Each photograph, and its four corners."""
    pictures = []
    for name in PHOTOGRAPHS:
        large = resize(to_tensor(getattr(data, name)()), [320, 320])
        pictures.append(resize(large, [224, 224]))
        pictures += [large[:, y : y + 224, x : x + 224] for y in (0, 96) for x in (0, 96)]
    normalized: Tensor = normalize(torch.stack(pictures), mean, spread)
    return normalized


def _masked(name: str) -> Subject:
    tokens = _prose(name)
    tokens[0, 3:-1:7] = transformers.AutoTokenizer.from_pretrained(name).mask_token_id
    return Subject(transformers.AutoModelForMaskedLM.from_pretrained(name), tokens)


def _causal(name: str) -> Subject:
    tokens = _prose(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.config.use_cache = False
    return Subject(model, tokens[:, :-1], tokens[0, 1:])


def _convolutional(name: str) -> Subject:
    settings = timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD
    return Subject(timm.create_model(name, pretrained=True), _pictures(*settings))


def _vision_transformer(name: str) -> Subject:
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    return Subject(model, _pictures((0.5,) * 3, (0.5,) * 3))


SUBJECTS: dict[str, Callable[[], Subject]] = {
    "BERT-base": partial(_masked, "google-bert/bert-base-uncased"),
    "GPT-2": partial(_causal, "openai-community/gpt2"),
    "SmolLM2-135M": partial(_causal, "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "ResNet-50": partial(_convolutional, "resnet50.a1_in1k"),
    "ViT-B/16": partial(_vision_transformer, "google/vit-base-patch16-224"),
}


def predictions(model: Callable[[Tensor], Any], example: Tensor) -> Tensor:
    """Log probabilities, with a row for each token or picture."""
    result = model(example)
    scores: Tensor = getattr(result, "logits", result)
    return scores.flatten(0, -2).log_softmax(-1)


def describe(actual: Tensor, expected: Tensor, next_tokens: Tensor | None) -> str:
    same = (actual.argmax(-1) == expected.argmax(-1)).float().mean()
    divergence = (expected.exp() * (expected - actual)).sum(-1).mean()
    line = f"same first choice {same:6.1%}  KL divergence {divergence:.1e}"
    if next_tokens is not None:
        line += f"  perplexity {torch.nn.functional.nll_loss(actual, next_tokens).exp():.2f}"
    return line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append", choices=SUBJECTS, help="by default, all")
    parser.add_argument("--keep-fp32", action="append", default=[], metavar="GLOB")
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    for name in options.model or SUBJECTS:
        model, example, next_tokens = SUBJECTS[name]()
        expected = predictions(model.eval(), example)
        print(f"{name:13} fp32  {describe(expected, expected, next_tokens)}")
        for precision in PRECISIONS:
            fast = rushlight.compile(
                model, precision=precision, keep_fp32=options.keep_fp32, freeze=True, fullgraph=True
            )
            actual = predictions(fast, example)
            print(f"{name:13} {precision}  {describe(actual, expected, next_tokens)}", flush=True)


if __name__ == "__main__":
    main()
