"""Grad-CAM: lights up the part of a picture that made a pretrained ResNet-18 choose its class."""

import argparse
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms.functional import normalize, resize, to_pil_image, to_tensor

import rushlight

MODEL = "resnet18.a1_in1k"
SHORTER_SIDE = 288


def grad_cam(model: nn.Module, layer: nn.Module, pixels: Tensor) -> tuple[int, Tensor]:
    """The likeliest class, and for each pixel its share in that choice, from 0 to 1."""
    kept: list[Tensor] = []
    with layer.register_forward_hook(lambda _layer, _inputs, output: kept.append(output)):
        score, choice = model(pixels[None])[0].max(dim=0)
    (features,) = kept
    (gradient,) = torch.autograd.grad(score, features)
    heat = (gradient.mean(dim=(2, 3), keepdim=True) * features.detach()).sum(1, keepdim=True).relu()
    heat = F.interpolate(heat, size=pixels.shape[1:], mode="bilinear")[0, 0]
    return int(choice), heat / heat.max().clamp(min=1e-12)


def main(picture: Image.Image, output: Path) -> None:
    model = rushlight.compile(timm.create_model(MODEL, pretrained=True).eval(), fullgraph=True)
    colours = resize(to_tensor(picture.convert("RGB")), [SHORTER_SIDE])
    pixels = normalize(colours, model.pretrained_cfg["mean"], model.pretrained_cfg["std"])

    choice, heat = grad_cam(model, model.layer4, pixels)

    output.parent.mkdir(parents=True, exist_ok=True)
    to_pil_image(colours * (0.15 + 0.85 * heat)).save(output)
    name = timm.data.ImageNetInfo().index_to_description(choice)
    print(f"ResNet-18 sees: {name}. {output} shows where.")


def sample_picture() -> Image.Image:
    from skimage import data

    return Image.fromarray(data.chelsea())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", nargs="?", type=Image.open, help="default: scikit-image's cat")
    parser.add_argument("--output", type=Path, default="build/grad_cam.png")
    options = parser.parse_args()
    main(options.picture or sample_picture(), options.output)
