"""The tumour starter's first weights: ResNet-18's from ImageNet in the encoder, and random ones elsewhere."""

import re
from collections.abc import Mapping
from pathlib import Path

import requests
import torch
from safetensors.torch import load

from vessel_tumor.learning.model import Model
from vessel_tumor.recipes import Recipe
from vessel_tumor.tasks import TUMOR

# Torchvision's first weights for it, under the BSD 3-Clause licence.
WEIGHTS = "https://huggingface.co/timm/resnet18.tv_in1k/resolve/main/model.safetensors"
# Patterns in their names, in order, and what each is here.
NAMES = {
    "^conv1": "stem.0",
    "^bn1": "stem.1",
    "layer1": "resnet.0",
    "layer2": "resnet.1",
    "layer3": "resnet.2",
    "conv1": "first.0",
    "bn1": "first.1",
    "conv2": "second.0",
    "bn2": "second.1",
    "downsample": "shortcut",
}


def _renamed(name: str) -> str:
    for theirs, own in NAMES.items():
        name = re.sub(theirs, own, name)
    return name


def with_encoder(model: Model, resnet: Mapping[str, torch.Tensor]) -> Model:
    """Give the model's encoder these weights. Three sequences take a colour's kernels each, and the fourth grey's."""
    given = {_renamed(name): tensor for name, tensor in resnet.items()}
    colours = given["stem.0.weight"]
    given["stem.0.weight"] = torch.cat([colours, colours.mean(1, keepdim=True)], 1) * 3 / 4
    state = model.state_dict()
    model.load_state_dict(state | {name: given[name] for name in state if name.startswith(("stem.", "resnet."))})
    return model


def write_first_weights(path: Path, recipe: Recipe) -> None:
    response = requests.get(WEIGHTS, timeout=300)
    response.raise_for_status()
    torch.manual_seed(0)
    path.write_bytes(with_encoder(Model(TUMOR, recipe, "cpu", None), load(response.content)).serialised())
