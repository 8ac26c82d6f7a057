import contextlib
import copy
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from support import bank_of, example_of
from vessel_tumor.imaging.scan import Scan
from vessel_tumor.learning import engines, quantise, slicewise, torch_networks
from vessel_tumor.learning.augmentation.lesions import seed_lesions
from vessel_tumor.learning.augmentation.slices import Augmenter
from vessel_tumor.learning.augmentation.tools import BatchRandom
from vessel_tumor.learning.metrics import Overlap, expected_errors, mean_over_regions
from vessel_tumor.learning.model import Model
from vessel_tumor.learning.patches import Batch
from vessel_tumor.learning.prepare import Prepared, prepare
from vessel_tumor.learning.resampling import resized
from vessel_tumor.learning.slicewise import probabilities
from vessel_tumor.learning.training import Trainer
from vessel_tumor.networks.subpixel import SubpixelBlock
from vessel_tumor.networks.uur_cgan import Discriminator, Stage
from vessel_tumor.recipes import Augmentation
from vessel_tumor.store.models.versions import INT8, SHIPPED_STARTERS
from vessel_tumor.tasks import TUMOR, VESSEL
from vessel_tumor.tasks.editing import new_task

CPU = torch.device("cpu")
DEVICES = [
    CPU,
    pytest.param(torch.device("cuda"), marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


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
@pytest.mark.parametrize(("task", "steps"), [(TUMOR, 45), (VESSEL, 45)], ids=["tumor", "vessel"])
def test_the_paper_recipes_learn(tmp_path, task, steps, device):
    """The published layers, losses and optimisers, on smaller slices and batches."""
    recipe = task.recipes["paper"].changed(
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
    recipe = task.recipes["default"].changed(optimisation={"patch": 32, "batch": 8})
    torch.manual_seed(0)
    model = Model(task, recipe, device, None)
    trainer = Trainer(model, bank_of(tmp_path, task, recipe, example_of(task, 1)), seed=0)
    for index in range(250):
        trainer.step(index / 250)
    unseen = example_of(task, 2)
    scores = Overlap.of(task, model.segment(unseen.scan).labels.voxels, unseen.label.voxels).dice()
    assert min(scores.values()) > 0.55, scores


def test_the_adversary_alone_moves_both_generator_stages(tmp_path):
    recipe = VESSEL.recipes["default"].changed(optimisation={"loss_weight": 0.0})
    model = Model(VESSEL, recipe, CPU, None)
    Trainer(model, bank_of(tmp_path, VESSEL, recipe, example_of(VESSEL, 1)), seed=0).step(0.5)
    assert all(stage.stem[0].weight.grad.abs().sum() > 0 for stage in (model.network.first, model.network.second))


def test_held_out_labels_do_not_change_the_weights(tmp_path):
    recipe, example = TUMOR.recipes["default"].changed(optimisation={"patch": 32}), example_of(TUMOR, 1)

    def trained():
        torch.manual_seed(0)
        model = Model(TUMOR, recipe, CPU, None)
        trainer = Trainer(
            model, bank_of(Path(tempfile.mkdtemp(dir=tmp_path)), TUMOR, recipe, example, hidden=(18, 24)), seed=0
        )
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
        augment = Augmenter(TUMOR, recipe, CPU, seed=0)
        square = torch.zeros(4, 1, augment.source_size, augment.source_size)
        square[..., 80:160, 80:160] = 1
        batch = augment(Batch(square, square, torch.ones_like(square)))
        assert torch.allclose(batch.image, batch.target)
        return batch.target > 0.5

    assert 0.02 < (outlines(300) ^ outlines(0)).sum() / outlines(0).sum() < 0.4


def expected_error(task, regions):
    return np.mean([error.dice_lost for error in expected_errors(task, task.recipes["paper"], regions).values()])


def test_background_does_not_swamp_uncertainty():
    lesion = np.full(500, 0.7)
    padded = np.concatenate([lesion, np.full(5_000_000, 0.002)])
    assert (
        expected_error(TUMOR, [padded]) == expected_error(TUMOR, [lesion]) > expected_error(TUMOR, [np.full(500, 0.99)])
    )
    assert expected_error(VESSEL, [padded]) == pytest.approx(1 - 2 * 0.7 / 1.7, abs=0.01)


def test_classes_side_by_side_have_the_same_error_for_the_same_probabilities():
    task, faint, nothing = new_task("cysts", ["t2"], ["wall", "cyst"], ["*"]), np.full(500, 0.4), np.zeros(500)
    recipe = task.recipes["default"]
    assert recipe.coarse
    wall, cyst = expected_errors(task, recipe, [np.r_[faint, nothing], np.r_[nothing, faint]]).values()
    assert wall == cyst


def test_a_small_region_counts_as_much_as_a_large_one_and_an_empty_mask_is_not_certain():
    whole, small = np.full(100_000, 0.99), np.zeros(100_000)
    small[:200] = 0.6
    assert expected_error(TUMOR, [whole, small]) == pytest.approx(0.5, abs=0.02)
    assert expected_error(TUMOR, [whole, whole]) == expected_error(TUMOR, [whole, 0 * small]) == 0
    assert expected_error(TUMOR, [0 * small, 0 * small]) == 0.5


def test_scores_show_a_class_that_is_never_found():
    truth = np.repeat([0, 1, 2, 3], [50, 2, 90, 8])
    scores = Overlap.of(TUMOR, np.where(truth == 1, 2, truth), truth).dice()
    expected = {"whole_tumor": 1, "tumor_core": 16 / 18, "enhancing_tumor": 1, "necrotic_core": 0, "edema": 180 / 182}
    assert scores == pytest.approx(expected)
    assert Overlap.of(TUMOR, truth * (truth == 2), truth * (truth == 2)).dice()["enhancing_tumor"] is None


def assert_cannot_overflow(graph):
    """Without VNNI, a CPU adds two products of an activation and a weight in 16 bits."""
    tensors = map(onnx.numpy_helper.to_array, onnx.load_from_string(graph).graph.initializer)
    largest = max(np.abs(tensor.astype(int)).max() for tensor in tensors if tensor.dtype == np.int8)
    assert 2 * 255 * largest < 2**15


@pytest.mark.parametrize("name", ["tumor", "vessel"])
def test_the_shipped_8_bit_copy_is_safe_on_any_cpu(name):
    assert_cannot_overflow((SHIPPED_STARTERS / name / INT8).read_bytes())


@pytest.mark.parametrize("seed", range(3))
def test_a_subpixel_block_gives_what_the_transposed_convolution_does(seed):
    torch.manual_seed(seed)
    block = Stage(1, 1, VESSEL.recipes["default"].network, residual=False).up[seed]
    maps = torch.randn(2, block[0].in_channels, 5 + seed, 8)
    # In training mode, this gives the norm statistics of its own.
    block(3 * maps + 1)
    assert torch.allclose(SubpixelBlock(*block.eval())(maps), block(maps), atol=1e-5)


@pytest.mark.parametrize(("task", "steps"), [(TUMOR, 80), (VESSEL, 40)], ids=["tumor", "vessel"])
def test_the_fast_path_gives_pytorchs_mask_for_a_model_just_trained(tmp_path, task, steps, monkeypatch):
    recipe = task.recipes["default"].changed(optimisation={"patch": 32, "batch": 8})
    torch.manual_seed(0)
    model = Model(task, recipe, CPU, None)
    trainer = Trainer(model, bank_of(tmp_path, task, recipe, example_of(task, 1)), seed=0)
    for index in range(steps):
        trainer.step(index / steps)
    scan, batch = example_of(task, 2, (61, 47, 39)).scan, trainer.next_batch().image.numpy()
    monkeypatch.setattr(torch_networks, "mixed_precision", lambda _: contextlib.nullcontext())
    exact = torch_networks.torch_engine(model.network, CPU).predict(batch)
    with monkeypatch.context() as full_look:
        full_look.setattr(slicewise, "COARSELY_SUSPICIOUS", -1)
        reference = model.segment(scan).labels.voxels
    # After so few steps, many voxels are close to the threshold.
    monkeypatch.setattr(quantise, "MOST_DICE_LOST", 0.02)
    int8 = quantise.quantised(model, trainer.next_batch, tmp_path)
    assert_cannot_overflow(int8.graph)

    assert np.allclose(model.finish()._engine.predict(batch), exact, atol=1e-4)
    for graph in (None, int8.graph):
        model.finish(graph)
        monkeypatch.setattr(model.network, "forward", None)
        assert min(Overlap.of(task, model.segment(scan).labels.voxels, reference).dice().values()) > 0.98
        monkeypatch.undo()
    monkeypatch.setattr(quantise, "MOST_DICE_LOST", -1)
    assert quantise.quantised(model, trainer.next_batch, tmp_path) is None


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("coarse", [False, True])
def test_scouting_finds_every_lesion_that_a_full_look_does(seed, coarse):
    """With a network that marks what is bright. Only one too faint for the scout is left to the full look."""
    random, pixels = np.random.default_rng(seed), []
    image = np.zeros((1, *random.integers(50, 130, 3)), np.float32)
    for _ in range(3):
        corner = random.integers(0, np.array(image.shape[1:]) - 3)
        image[(0, *map(slice, corner, corner + random.integers(3, 12, 3)))] = 1 if seed else 0.4
    engine = engines.Engine(lambda slices: pixels.append(slices.size) or slices, 30_000, workers=1 + seed % 2)
    found = np.zeros_like(image)
    probabilities(engine, TUMOR.recipes["default"].changed(scout_step=3), image, found, image[0] if coarse else None)
    assert np.allclose(found, image)
    assert (sum(pixels) < 1.5 * image.size) == bool(seed)


def test_pasted_lesions_and_generated_vessels_are_labelled_where_they_show():
    def augmented(task, image, target, **settings):
        recipe = task.recipes["default"].changed(optimisation={"patch": 48}, network={"neighbours": 0, "slices": 1})
        augment = Augmenter(task, recipe.model_copy(update={"augmentation": Augmentation(**settings)}), CPU, seed=0)
        batch = augment(Batch(image, target, torch.ones_like(target)))
        return batch.image, batch.target[:, :1] > 0.5

    lesion = torch.zeros(8, 1, 48, 48)
    lesion[4:, :, 10:30, 14:34] = 1
    image, marked = augmented(TUMOR, 2 + 4 * lesion, lesion, pasted_share=0.5)
    assert torch.equal(image > 4, marked)
    assert marked.sum() == 2 * lesion.sum()
    image, marked = augmented(TUMOR, 2 + 4 * lesion.flip(0), lesion.flip(0).repeat(1, 3, 1, 1), seeded_share=0.5)
    assert marked[4:].flatten(1).any(1).all()
    assert image[marked].min() > 3 and image[~marked].max() <= 4
    image, marked = augmented(VESSEL, 2 + 4 * lesion, lesion, tree_share=1)
    assert not marked[:4].any()
    assert marked.sum() > lesion.sum()
    assert image[marked].min() > 2.5 > image[~marked].mean()


def test_a_seeded_lesion_is_unknown_where_its_donor_was():
    image, (target, hidden) = torch.full((2, 4, 32, 32), 2.0), torch.zeros(2, 2, 3, 32, 32)
    image[0], hidden[0] = 6, 1
    target[0, :, 16], hidden[0, :, 16] = 1, 0
    seed_lesions(image, target, hidden, 1, 1, BatchRandom(CPU, 0))
    bright = image[1, 0] > 4
    assert bright.sum() > 15
    assert ((target[1, 0] > 0.5) | (hidden[1, 0] > 0.5))[bright].all()


def test_a_resumed_trainer_takes_the_step_that_the_first_would(tmp_path):
    recipe = VESSEL.recipes["default"].changed(optimisation={"batch": 2})
    bank = bank_of(tmp_path, VESSEL, recipe, example_of(VESSEL, 1))
    first = Trainer(Model(VESSEL, recipe, CPU, None), bank, seed=0)
    for _ in range(3):
        first.step(0.6)
    second = Trainer(Model(VESSEL, recipe, CPU, None), bank, seed=0, state=copy.deepcopy(first.state()))
    assert second.progress == 0.6
    second._upcoming = first._upcoming
    for trainer in (first, second):
        torch.manual_seed(0)
        assert trainer.step(0.7).count == 4
    assert first.model.serialised() == second.model.serialised()


@pytest.mark.parametrize(
    ("task", "switch", "transposed"),
    [(TUMOR, {"up_sampling": "transposed"}, 3), (TUMOR, {}, 0), (VESSEL, {"stages": 1}, 3), (VESSEL, {}, 6)],
)
def test_the_papers_rivals_are_switches(task, switch, transposed):
    model = Model(task, task.recipes["default"].changed(network=switch), CPU, None)
    assert len(layers(model.network, nn.ConvTranspose2d)) == transposed
    assert model.network(torch.zeros(1, model.input_channels, 16, 24)).shape == (1, model.output_channels, 16, 24)


@pytest.mark.parametrize("seed", range(30))
def test_painting_a_box_equals_resampling_the_whole(seed):
    random = np.random.default_rng(seed)
    working = random.integers(10, 30, 3)
    covered = [int(size * random.choice([0.2, 0.6, 1, 1.3, 1.9])) for size in working]
    prepared = Prepared(np.zeros((1, *working)), tuple(slice(2, 2 + size) for size in covered), np.ones(3))
    probability, corner = np.zeros(working, np.float32), random.integers(0, working)
    spot = probability[tuple(map(slice, corner, corner + random.integers(2, 9, 3)))]
    spot += random.uniform(0.2, 1, spot.shape)
    labels, expected = np.zeros((2, *np.add(covered, 5)[::-1]), np.uint8)
    prepared.paint(labels, probability, 0.3, 2)
    expected.T[prepared.box] = 2 * (resized(probability, covered) > 0.3)
    assert np.array_equal(labels, expected)


def test_a_crop_full_of_bone_is_scaled_like_the_whole_head():
    scan, settings = example_of(VESSEL, 1, (96, 96, 64)).scan, VESSEL.recipes["default"].preparation
    bony = scan.channels[0].copy()
    bony[:, :, :34] //= 3
    whole, crop = (prepare(one, settings).image[0, 40:].float().mean() for one in (scan, Scan((bony,), scan.grid)))
    assert float(crop / whole) == pytest.approx(1, abs=0.1)
