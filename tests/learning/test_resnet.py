"""The tumour starter's slice network, against the ResNet that its encoder starts from."""

import pytest
import torch
from pydantic import ValidationError
from torchvision.models import resnet18

from imagenet import with_encoder
from vessel_tumor.learning.model import Model
from vessel_tumor.learning.optimiser import PRETRAINED_RATE, Optimiser
from vessel_tumor.tasks import TUMOR
from vessel_tumor.tasks.methods import STARTER_NETWORK

RECIPE = TUMOR.recipes["default"].changed(network=STARTER_NETWORK.model_dump(), coarse=None)


def test_the_encoder_sees_a_grey_slice_as_torchvisions_resnet_does():
    torch.manual_seed(0)
    theirs, grey = resnet18(), torch.randn(2, 1, 64, 48)
    # In training mode, this gives the norms statistics of their own.
    theirs(torch.randn(2, 3, 64, 64) + 1)
    theirs.eval()
    network, found = with_encoder(Model(TUMOR, RECIPE, "cpu", None), theirs.state_dict()).network, []
    for last in (theirs.layer3[0], network.resnet[-1]):
        last.register_forward_hook(lambda _, __, maps: found.append(maps))
    theirs(grey.repeat(1, 3, 1, 1))
    assert network(grey.repeat(1, 4, 1, 1)).shape == (2, 3, 64, 48)
    assert found[0].any() and torch.allclose(*found, atol=1e-4)


def test_the_encoder_learns_more_gently_than_the_stem():
    torch.manual_seed(0)
    network = Model(TUMOR, RECIPE, "cpu", None).network.train()
    kernels = network.resnet[0][0].first[0].weight, network.stem[0].weight
    before = [kernel.detach().clone() for kernel in kernels]
    Optimiser(network, RECIPE.optimisation).descend(network(torch.randn(2, 4, 32, 32)).square().mean(), 0.01)
    gentle, full = ((kernel - old).abs().median().item() for kernel, old in zip(kernels, before, strict=True))
    assert gentle / full == pytest.approx(PRETRAINED_RATE, rel=0.05)


def test_widths_that_do_not_fit_the_encoder_are_refused():
    with pytest.raises(ValidationError, match="five widths"):
        RECIPE.changed(network={"widths": (16, 32, 48, 64)})
