"""The whole-brain stage: its grid, its augmentation, and its part in the mask."""

import numpy as np
import pytest
import torch
from scipy import ndimage

from support import bank_of, example_of, save_tumor
from vessel_tumor.learning.augmentation.whole_brain import CoarseAugmenter
from vessel_tumor.learning.coarse import coarse_probabilities, on_coarse_grid
from vessel_tumor.learning.engines import Engine
from vessel_tumor.learning.model import Model
from vessel_tumor.learning.patches import Batch
from vessel_tumor.learning.training import Trainer
from vessel_tumor.networks.coarse_unet import CoarseUNet
from vessel_tumor.options import TrainOptions
from vessel_tumor.recipes import Augmentation
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import TUMOR
from vessel_tumor.training.plan import FEW_CASES, plan_training

CPU = torch.device("cpu")
RECIPE = TUMOR.recipes["default"]


@pytest.mark.parametrize("seed", range(10))
def test_a_lesion_keeps_its_place_and_volume_on_the_coarse_grid(seed):
    random = np.random.default_rng(seed)
    image = np.zeros((1, *random.integers(30, 90, 3)), np.float32)
    corner = random.integers(0, np.array(image.shape[1:]) - 9)
    image[(0, *map(slice, corner, corner + 9))] = 1
    found = coarse_probabilities(Engine(lambda brain: brain, 1), RECIPE, image)
    assert np.allclose(found, on_coarse_grid(image, RECIPE))
    assert float(found.mean()) == pytest.approx(float(image.mean()), rel=1e-3)
    centre = (np.array(ndimage.center_of_mass(found[0])) + 0.5) / found.shape[1:] * image.shape[1:]
    assert centre == pytest.approx(corner + 4.5, abs=0.15)


def test_the_network_sees_the_other_hemisphere_however_far():
    torch.manual_seed(0)
    brain = torch.randn(1, 1, 8, 8, 400, requires_grad=True)
    CoarseUNet(1, 1, (8, 8, 8))(brain)[..., 20].sum().backward()
    seen = brain.grad.abs().sum((0, 1, 2, 3)) > 0
    assert seen[379] and not seen[200]


@pytest.mark.parametrize("seed", range(6))
def test_warped_and_pasted_lesions_are_labelled_where_they_show(seed):
    lesion = torch.zeros(1 + seed % 3, 3, 40, 40, 40)
    lesion[..., 12:22, 14:24, 6:16] = 1
    brain = Batch(1 + 9 * lesion[:, :1].repeat(1, 4, 1, 1, 1), lesion, torch.ones_like(lesion))
    healthy = Batch(torch.ones_like(brain.image), 0 * lesion, brain.known)
    recipe = RECIPE.model_copy(update={"augmentation": Augmentation(pasted_share=1)})
    augment = CoarseAugmenter(TUMOR, recipe, CPU, seed)
    for host in (brain, healthy):
        batches = [augment(host, brain) for _ in range(12)]
        brightness = torch.cat([batch.image[:, 0] for batch in batches])
        target = torch.cat([batch.target[:, 0] for batch in batches])
        assert brightness[target > 0.9].mean() > 5
        assert (brightness[target < 0.01] > 3).float().mean() < 0.002


def test_an_outline_teaches_the_coarse_stage_no_parts_and_a_held_out_slab_nothing(tmp_path):
    example = example_of(TUMOR, 1)
    example.label.voxels[example.label.voxels > 0] = 4
    batch = bank_of(tmp_path, TUMOR, RECIPE, example, hidden=(15, 25)).draw_coarse(2, CPU)
    with_tissue = batch.image[0].flatten(2).any(2).any(0).nonzero()[:, 0]
    assert batch.known[:, 0, with_tissue[0]].all()
    assert not batch.known[:, 0, with_tissue[9:11]][batch.image[:, 0, with_tissue[9:11]] != 0].any()
    assert not batch.known[:, 1:].any()


def test_a_run_has_a_coarse_stage_if_it_starts_from_one_or_has_many_cases(studies):
    def planned(**options):
        return plan_training(Workspace(studies), TUMOR, TrainOptions(**options)).recipe

    save_tumor(studies, "p0", 0, shape=(16, 16, 16))
    assert planned().coarse and not planned(start_from="scratch").coarse
    for seed in range(1, FEW_CASES):
        save_tumor(studies, f"p{seed}", seed, shape=(16, 16, 16))
    assert planned(start_from="scratch").coarse


def test_the_coarse_stage_learns_is_stored_and_can_carry_the_mask(tmp_path):
    recipe = RECIPE.changed(optimisation={"patch": 16, "batch": 2}, coarse={"votes": (1, 1, 1), "learning_rate": 2e-3})
    torch.manual_seed(0)
    trainer = Trainer(Model(TUMOR, recipe, CPU, None), bank_of(tmp_path, TUMOR, recipe, example_of(TUMOR, 1)), seed=0)
    for index in range(100):
        trainer.step(index / 100)
    (tmp_path / "weights").write_bytes(trainer.model.serialised())
    unseen = example_of(TUMOR, 2)
    found, truth = (
        Model(TUMOR, recipe, CPU, tmp_path / "weights").segment(unseen.scan).labels.voxels > 0,
        unseen.label.voxels > 0,
    )
    assert 2 * (found & truth).sum() / (found.sum() + truth.sum()) > 0.75
