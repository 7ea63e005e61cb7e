"""Saves a pretrained ResNet-18 as an engine for classify.c, and a picture to try it on."""

import argparse
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
from PIL import Image
from skimage import data
from torch import Tensor, nn
from torch.export import Dim

import rushlight


class Classifier(nn.Module):
    """Goes from a picture's bytes to its likeliest classes, so that C has nothing to prepare."""

    def __init__(self) -> None:
        super().__init__()
        self.net = timm.create_model("resnet18.a1_in1k", pretrained=True)
        self.mean = nn.Buffer(torch.tensor(self.net.pretrained_cfg["mean"]).view(3, 1, 1))
        self.std = nn.Buffer(torch.tensor(self.net.pretrained_cfg["std"]).view(3, 1, 1))

    def forward(self, picture: Tensor) -> dict[str, Tensor]:
        colours = F.interpolate(picture.permute(2, 0, 1)[None] / 255, (288, 288), mode="bilinear")
        chances, classes = self.net((colours - self.mean) / self.std)[0].softmax(0).topk(5)
        return {"chances": chances, "classes": classes}


def main(engine_path: Path, picture_path: Path) -> None:
    example = torch.zeros(240, 320, 3, dtype=torch.uint8)
    sizes = {"picture": {0: Dim("height", min=1), 1: Dim("width", min=1)}}
    traced = rushlight.trace(Classifier().eval(), example, dynamic_shapes=sizes)

    names = timm.data.ImageNetInfo()
    metadata = {f"class.{i}": names.index_to_description(i) for i in range(names.num_classes())}
    rushlight.lower(traced, fullgraph=True).save(engine_path, metadata=metadata)
    Image.fromarray(data.chelsea()).save(picture_path, "PPM")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", type=Path)
    parser.add_argument("picture", type=Path, help="gets scikit-image's cat")
    options = parser.parse_args()
    main(options.engine, options.picture)
