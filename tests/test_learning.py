import numpy as np
import pytest
import torch
from torch import nn

from vessel_tumor.imaging.scan import Scan
from vessel_tumor.learning.augment import Augmenter
from vessel_tumor.learning.metrics import Overlap, expected_error, mean_over_regions
from vessel_tumor.learning.model import Model
from vessel_tumor.learning.patches import Batch, PatchBank
from vessel_tumor.learning.prepare import prepare
from vessel_tumor.learning.training import Trainer
from vessel_tumor.networks.uur_cgan import Discriminator
from vessel_tumor.recipes import Augmentation
from vessel_tumor.tasks import TUMOR, VESSEL
from vessel_tumor.workflows.demo import tumor_phantom, vessel_phantom
from vessel_tumor.workflows.examples import Example

CPU = torch.device("cpu")
DEVICES = [
    CPU,
    pytest.param(torch.device("cuda"), marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


def changed(recipe, **sections):
    return recipe.model_copy(
        update={name: getattr(recipe, name).model_copy(update=new) for name, new in sections.items()}
    )


def example_of(task, seed, shape=(48, 48, 40)):
    if task is TUMOR:
        sequences, label = tumor_phantom(seed, shape)
        return Example(Scan.of({name: sequences[name] for name in task.sequences}), label)
    scan, label = vessel_phantom(seed, shape)
    return Example(Scan.of({"tof": scan}), label)


def bank_of(folder, task, recipe, example, hidden=None):
    bank = PatchBank(folder, recipe, seed=0)
    bank.add(prepare(example.scan, recipe.preparation), example.regions(task), hidden)
    return bank


def layers(network, kind):
    return [layer for layer in network.modules() if isinstance(layer, kind)]


def test_uur_cgan_has_the_published_size_and_shape():
    recipe = VESSEL.recipes["paper"]
    with torch.device("meta"):
        generator = Model(VESSEL, recipe, torch.device("meta"), None).network
        discriminator = Discriminator(2, recipe.optimisation.adversary)
        image = torch.zeros(1, 1, 256, 256)
    assert sum(p.numel() for p in generator.parameters()) == pytest.approx(65e6, rel=0.1)
    assert sum(p.numel() for p in discriminator.parameters()) == pytest.approx(6.9e6, rel=0.1)
    assert discriminator(image, generator(image)).shape == (1, 1, 16, 16)
    assert len(layers(generator, nn.ConvTranspose2d)) == 2 * 4


def test_nnret_has_the_published_layers():
    with torch.device("meta"):
        network = Model(TUMOR, TUMOR.recipes["paper"], torch.device("meta"), None).network
    widths = [layer.out_channels for layer in layers(network.encoder, nn.Conv2d)]
    assert widths == [64, 64, 128, 128, 256, 256, 512, 512, 1024, 1024]
    assert [layer.mode for layer in layers(network, nn.Upsample)] == ["nearest"] * 4
    assert not layers(network, nn.ConvTranspose2d | nn.BatchNorm2d)
    assert network(torch.zeros(1, 4, 240, 240, device="meta")).shape == (1, 3, 240, 240)


@pytest.mark.parametrize("device", DEVICES, ids=str)
@pytest.mark.parametrize(("task", "steps"), [(TUMOR, 60), (VESSEL, 60)], ids=["tumor", "vessel"])
def test_the_paper_recipes_learn(tmp_path, task, steps, device):
    """The published layers, losses and optimisers, on smaller slices and batches."""
    recipe = changed(
        task.recipes["paper"],
        preparation={"slice_size": 32},
        augmentation={"elastic_alpha": 0},
        optimisation={"patch": 32, "batch": 2, "foreground_share": 1.0},
    )
    example = example_of(task, 1, (32, 32, 24))
    torch.manual_seed(0)
    model = Model(task, recipe, device, None)
    trainer = Trainer(model, bank_of(tmp_path, task, recipe, example), seed=0)
    judge = trainer.opponent and trainer.opponent.network.layers[-1].weight.clone()

    def score():
        return mean_over_regions(
            task, Overlap.of(task, model.segment(example.scan).labels.voxels, example.label.voxels).dice()
        )

    before = score()
    for index in range(steps):
        trainer.step(index / steps)
    assert score() > max(0.5, before + 0.3)
    if task is VESSEL:
        assert not torch.equal(judge, trainer.opponent.network.layers[-1].weight)


@pytest.mark.parametrize("device", DEVICES, ids=str)
@pytest.mark.parametrize("task", [TUMOR, VESSEL], ids=["tumor", "vessel"])
def test_the_default_recipes_learn_every_class_from_one_label(tmp_path, task, device):
    recipe = changed(task.recipes["default"], optimisation={"patch": 32, "batch": 8})
    torch.manual_seed(0)
    model = Model(task, recipe, device, None)
    trainer = Trainer(model, bank_of(tmp_path, task, recipe, example_of(task, 1)), seed=0)
    for index in range(250):
        trainer.step(index / 250)
    unseen = example_of(task, 2)
    scores = Overlap.of(task, model.segment(unseen.scan).labels.voxels, unseen.label.voxels).dice()
    assert min(scores.values()) > 0.55, scores


def test_the_adversary_alone_moves_both_generator_stages(tmp_path):
    recipe = changed(VESSEL.recipes["default"], optimisation={"loss_weight": 0.0})
    model = Model(VESSEL, recipe, CPU, None)
    Trainer(model, bank_of(tmp_path, VESSEL, recipe, example_of(VESSEL, 1)), seed=0).step(0.5)
    assert all(stage.stem[0].weight.grad.abs().sum() > 0 for stage in (model.network.first, model.network.second))


def test_held_out_labels_do_not_change_the_weights(tmp_path):
    recipe, example = changed(TUMOR.recipes["default"], optimisation={"patch": 32}), example_of(TUMOR, 1)

    def trained():
        torch.manual_seed(0)
        model = Model(TUMOR, recipe, CPU, None)
        trainer = Trainer(model, bank_of(tmp_path, TUMOR, recipe, example, hidden=(18, 24)), seed=0)
        for _ in range(3):
            trainer.step(0.5)
        return model.serialised()

    before = trained()
    example.label.voxels[..., 18:24] = 3
    assert trained() == before
    example.label.voxels[..., 12:18] = 3
    assert trained() != before


def test_elastic_augmentation_bends_image_and_label_alike():
    def outlines(alpha):
        recipe = TUMOR.recipes["paper"].model_copy(update={"augmentation": Augmentation(elastic_alpha=alpha)})
        augment = Augmenter(recipe, CPU, seed=0)
        square = torch.zeros(4, 1, augment.source_size, augment.source_size)
        square[..., 80:160, 80:160] = 1
        batch = augment(Batch(square, square, torch.ones_like(square)))
        assert torch.allclose(batch.image, batch.target)
        return batch.target > 0.5

    assert 0.02 < (outlines(300) ^ outlines(0)).sum() / outlines(0).sum() < 0.4


def test_background_does_not_swamp_uncertainty():
    lesion = np.full(500, 0.7)
    padded = np.concatenate([lesion, np.full(5_000_000, 0.002)])
    assert expected_error(padded) == expected_error(lesion) > expected_error(np.full(500, 0.99))


def test_scores_show_a_class_that_is_never_found():
    truth = np.repeat([0, 1, 2, 3], [50, 2, 90, 8])
    scores = Overlap.of(TUMOR, np.where(truth == 1, 2, truth), truth).dice()
    expected = {"whole_tumor": 1, "tumor_core": 16 / 18, "enhancing_tumor": 1, "necrotic_core": 0, "edema": 180 / 182}
    assert scores == pytest.approx(expected)
    assert Overlap.of(TUMOR, truth * (truth == 2), truth * (truth == 2)).dice()["enhancing_tumor"] is None
