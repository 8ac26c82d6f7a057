import numpy as np
import pytest
import torch
from scipy.special import logit
from torch import nn

from support import example_of
from vessel_tumor.imaging.geometry import Volume
from vessel_tumor.learning.engines import onnx_engine
from vessel_tumor.learning.foreign_graph import objection_to
from vessel_tumor.learning.model import Model
from vessel_tumor.learning.quantise import in_8_bits
from vessel_tumor.learning.torch_networks import NotExportable, exported
from vessel_tumor.tasks import TUMOR, VESSEL


def logits_of_copy(network, calibration, slices, folder):
    graph = in_8_bits(exported(network, slices.shape[1]), TUMOR.recipes["default"].network, calibration, folder)
    return logit(onnx_engine(graph).predict(slices.numpy()))


def weighted_sum(*weights):
    """A network with one logit, which is this sum of its input channels."""
    layer = nn.Conv2d(len(weights), 1, 1, bias=False)
    layer.weight.data = torch.tensor(weights).reshape(1, -1, 1, 1)
    norm = nn.BatchNorm2d(1)
    nn.init.constant_(norm.bias, 1e-3)
    return nn.Sequential(layer, norm)


def noise(channels):
    return torch.rand(1, channels, 64, 64, generator=torch.Generator().manual_seed(0)) * 2 - 1


def test_certain_pixels_do_not_coarsen_the_logits_at_the_threshold(tmp_path):
    slices = noise(4)
    found = logits_of_copy(weighted_sum(9.0, 8.0, 7.0, 6.0), [slices], slices, tmp_path)
    assert np.diff(np.unique(found[np.abs(found) < 1])).max() < 0.07
    # Beliefs are kept in 255 steps, and must still reach both ends.
    assert found.min() < logit(0.5 / 255) and found.max() > logit(254.5 / 255)


def test_a_drift_from_rounding_is_taken_out_of_the_logits(tmp_path):
    # The small weights round to zero, which would lower every logit by 0.5.
    network, slices = weighted_sum(8.0, *[0.05] * 10), torch.cat([noise(1), torch.ones(1, 10, 64, 64)], dim=1)
    expected = network.eval()(slices).detach().numpy()
    errors = logits_of_copy(network, [slices], slices, tmp_path) - expected
    assert abs(errors[np.abs(expected) < 1].mean()) < 0.02


def test_one_extreme_pixel_does_not_set_a_range(tmp_path):
    slices, glaring = noise(1), noise(1)
    glaring[0, 0, 0, 0] = 100
    found = logits_of_copy(weighted_sum(1.0), [*[slices] * 7, glaring], slices, tmp_path)
    assert np.abs(found - slices.numpy()).max() < 0.1


def test_a_copy_is_trusted_where_its_network_finds_nothing(tmp_path):
    torch.manual_seed(0)
    model = Model(TUMOR, TUMOR.recipes["default"], "cpu", None)
    nn.init.constant_(model.network.output.bias, -15)
    # This gives each norm statistics of its own, as training does.
    model.network.train()(noise(4))
    scan = example_of(TUMOR, 0).scan
    graph = in_8_bits(exported(model.network, 4), model.recipe.network, [noise(4)], tmp_path)
    assert objection_to(graph, model, [Volume(voxels, scan.grid) for voxels in scan.channels], tmp_path) is None


def test_a_copy_is_not_trusted_if_none_can_be_made_of_its_weights(tmp_path):
    untrained, scan = Model(TUMOR, TUMOR.recipes["default"], "cpu", None), example_of(TUMOR, 0).scan
    probe = [Volume(voxels, scan.grid) for voxels in scan.channels]
    assert "no copy can be made" in objection_to(exported(untrained.network, 4), untrained, probe, tmp_path)


def test_a_network_without_batch_norms_is_not_exported():
    model = Model(VESSEL, VESSEL.recipes["default"].changed(network={"norm": "instance"}), "cpu", None)
    with pytest.raises(NotExportable, match="batch norms"):
        exported(model.network, model.input_channels)
