"""What is done to a whole batch at once equals what is done to each of its members."""

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

from support import bank_of, example_of
from vessel_tumor.learning.augmentation.brain_lesions import paste_into_brains
from vessel_tumor.learning.augmentation.slices import Augmenter
from vessel_tumor.learning.augmentation.tools import BatchRandom
from vessel_tumor.learning.augmentation.whole_brain import CoarseAugmenter
from vessel_tumor.learning.muon import orthogonalised
from vessel_tumor.learning.patches import Batch
from vessel_tumor.learning.volumes import AXES, Places, ResidentVolumes, StoredVolumes
from vessel_tumor.tasks import TUMOR, VESSEL

CPU = torch.device("cpu")
MARGIN = 30


@pytest.mark.parametrize("resident", [False, True])
@pytest.mark.parametrize("seed", range(8))
def test_a_block_holds_the_voxels_of_its_place_and_zeros_outside_its_volume(tmp_path, seed, resident):
    random = np.random.default_rng(seed)
    volumes = [random.integers(1, 255, (*random.integers(1, 14, 3), 3), np.uint8) for _ in range(4)]
    paths = [tmp_path / f"{number}.npy" for number in range(4)]
    for path, volume in zip(paths, volumes, strict=True):
        np.save(path, volume)
    places = Places(random.integers(4, size=40), random.integers(3, size=40), random.integers(-8, 10, (40, 3)))
    shape = tuple(random.integers(1, 12, 3))
    blocks = (ResidentVolumes(paths, CPU) if resident else StoredVolumes(paths)).cut(places, shape, CPU)
    assert blocks.any()
    for block, number, plane, corner in zip(blocks, *places, strict=True):
        padded = np.pad(volumes[number].transpose(*AXES[plane], 3), [(MARGIN, MARGIN)] * 3 + [(0, 0)])
        assert np.array_equal(block, padded[tuple(map(slice, MARGIN + corner, MARGIN + corner + shape))])


def test_kernels_of_different_sizes_are_orthogonalised_together_as_they_are_alone():
    torch.manual_seed(0)
    shapes = (16, 16, 3, 3), (48, 32, 3, 3), (32, 48, 1, 1), (16, 32, 3, 3, 3)
    kernels = [torch.randn(shape) * 10**power for power, shape in enumerate(shapes)]
    for kernel, together in zip(kernels, orthogonalised(kernels), strict=True):
        assert torch.allclose(together.float(), orthogonalised([kernel])[0].float(), atol=0.02)
        values = torch.linalg.svdvals(together.float().flatten(1))
        assert values.min() > 0.6 and values.max() < 1.25


@pytest.mark.parametrize(("checked_slices", "is_pasted"), [(12, True), (4, False)])
def test_padding_does_not_make_a_barely_checked_brain_a_donor(checked_slices, is_pasted):
    image, target = torch.zeros(8, 1, 24, 24, 24), torch.zeros(8, 1, 24, 24, 24)
    image[..., 6:18, 6:18, 6:18] = 1
    hosts = Batch(image.clone(), target.clone(), torch.ones_like(target))
    target[..., 6:10, 9:15, 9:15] = 1
    known = torch.ones_like(target)
    known[..., 6 + checked_slices : 18, 6:18, 6:18] = 0
    paste_into_brains(hosts, Batch(image, target, known), 3.0, np.random.default_rng(0), BatchRandom(CPU, 0))
    assert hosts.target.any() == is_pasted


@pytest.mark.parametrize(("task", "name"), [(task, name) for task in (TUMOR, VESSEL) for name in task.recipes])
def test_a_batch_is_made_on_its_device_and_nothing_is_read_back(tmp_path, monkeypatch, task, name):
    """Fake tensors have no values to read, and refuse to mix with those of another device, as a GPU's do."""
    recipe, device = task.recipes[name].changed(optimisation={"batch": 16}), torch.device("meta")
    bank = bank_of(tmp_path, task, recipe, example_of(task, 1))
    monkeypatch.setattr(BatchRandom, "__init__", lambda self, *_: vars(self).update(device=device, generator=None))
    with FakeTensorMode(allow_non_fake_inputs=True):
        augment = Augmenter(task, recipe, device, 0)
        batches = [augment(bank.draw(augment.source_size, device))]
        if recipe.coarse:
            brains = bank.draw_coarse(16, device)
            batches.append(CoarseAugmenter(task, recipe, device, 0)(brains, brains))
    for batch in batches:
        assert {(len(part), part.device) for part in vars(batch).values()} == {(16, device)}
