"""Predicting on a CPU without torch: the shipped graphs, and resampling in NumPy."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.nn import functional

import export_steps
from support import save_tumor, save_vessels
from vessel_tumor.learning import resampling
from vessel_tumor.learning.engines import onnx_engine
from vessel_tumor.learning.graphs import SHIPPED_STEPS, graph_of, steps_file
from vessel_tumor.learning.torch_networks import build_network
from vessel_tumor.recipes import CoarseStage
from vessel_tumor.tasks import TUMOR, VESSEL

NOT_SHIPPED = [task.recipes["paper"].changed(network={"widths": (4, 8, 8)}).network for task in (TUMOR, VESSEL)]
SEGMENT = """
import sys
from vessel_tumor.cli import main
for model in ("tumor", "vessel"):
    mask = f"{sys.argv[2]}/{model}.nii"
    assert not main(["segment", sys.argv[1], "--model", model, "--device", "cpu", "--output", mask])
assert "torch" not in sys.modules
"""


def test_the_default_recipes_steps_are_shipped_and_no_others():
    assert {*SHIPPED_STEPS.iterdir()} == {*map(steps_file, export_steps.SHIPPED)}, "Run benchmarks/export_steps.py."


@pytest.mark.parametrize("settings", [*export_steps.SHIPPED, *NOT_SHIPPED])
def test_a_graph_computes_what_its_network_does_with_any_weights_and_channels(settings):
    torch.manual_seed(0)
    network = build_network(settings, 3, 2).eval()
    # The norms all start alike, which would hide one that is used in another's place.
    for tensor in network.state_dict().values():
        if tensor.ndim == 1:
            tensor.uniform_(0.5, 1.5)
    batch = 3 * torch.randn((1, 3, 8, 24, 16) if isinstance(settings, CoarseStage) else (2, 3, 32, 48))
    weights = {name: tensor.numpy() for name, tensor in network.state_dict().items()}
    expected = network(batch).sigmoid().detach().numpy()
    assert np.ptp(expected) > 0.05
    assert np.allclose(onnx_engine(graph_of(settings, weights)).predict(batch.numpy()), expected, atol=1e-4)
    with pytest.raises(ValueError, match="not those of this network"):
        graph_of(settings, weights | {"another.weight": np.ones(1, np.float32)})


def test_the_starters_segment_without_loading_torch(studies, tmp_path):
    save_tumor(studies, "p1", 1)
    save_vessels(studies, "angio1", 1)
    subprocess.run([sys.executable, "-c", SEGMENT, studies, tmp_path], check=True)


@pytest.mark.parametrize("seed", range(30))
def test_resizing_gives_what_stored_versions_were_trained_on(seed, monkeypatch):
    random = np.random.default_rng(seed)
    monkeypatch.setattr(resampling, "SLAB_VOXELS", int(random.integers(1, 9000)))
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    voxels = random.random(random.integers(1, 40, 3), np.float32)
    shape = [max(1, round(size * random.choice([0.15, 0.4, 0.5, 0.83, 1, 1.7, 5]))) for size in voxels.shape]
    pooled = [2 * new if old > 2 * new else old for old, new in zip(voxels.shape, shape, strict=True)]
    averaged = functional.interpolate(torch.from_numpy(voxels)[None, None], pooled, mode="area")
    expected = functional.interpolate(averaged, shape, mode="trilinear")[0, 0]
    assert np.allclose(resampling.resized(voxels, shape), expected, atol=1e-5)
