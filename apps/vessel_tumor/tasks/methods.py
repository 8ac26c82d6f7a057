"""The recipes of the two methods, and how each is fitted to a task.

Each method has `default` and `paper`. In `default`'s place, UUr-cGAN has `microscopy` for a microscope's voxels, and
NNRET has `few_labels` for a run from scratch on only a few cases.
"""

from collections.abc import Mapping
from typing import NamedTuple

from vessel_tumor.recipes import Adversary, Augmentation, CoarseStage, Network, Optimisation, Preparation, Recipe
from vessel_tumor.tasks.schema import Method

_UUR_CGAN = Recipe(
    preparation=Preparation(intensity="inflow", own_spacing=True, voxel_tolerance=(0.25, 3.5), coarsest_mm=2.2),
    network=Network(architecture="uur_cgan", widths=(16, 32, 48, 48), norm="batch", slices=4, neighbours=2, knee=3.7),
    augmentation=Augmentation(
        plain_share=0.7,
        zoom=(0.7, 1.35),
        rotation_degrees=30,
        gain=0.25,
        noise=0.15,
        blur=0.7,
        blurred_share=0.2,
        unclipped_share=0.2,
        tree_share=0.1,
        cut_off_share=0.1,
    ),
    optimisation=Optimisation(
        patch=64,
        batch=8,
        foreground_share=0.55,
        bright_share=0.25,
        loss="dice_bce",
        entropy_weight=2,
        skeleton_recall=0.3,
        ignore_dim_tubes=True,
        optimiser="muon",
        learning_rate=5e-3,
        weight_decay=0.02,
        schedule="one_cycle",
        adversary=Adversary(widths=(8, 16, 32), weight=0.005),
    ),
    # The 8-bit copy rounds the logits of the thinnest vessels to zero, which is a probability of just 0.5.
    outline=0.49,
    smallest_piece=20,
    sure_piece=(5, 0.85),
    bridge=0.1,
    int8=True,
)

_UUR_CGAN_MICROSCOPY = Recipe(
    # Light is sampled far more finely than a capillary is wide, and a pial vessel needs a wide view.
    preparation=Preparation(intensity="glow", coarsening=(2.0, 2.0, 1.0), voxel_tolerance=(0.2, 4.5)),
    network=Network(architecture="uur_cgan", widths=(16, 24, 32, 48, 48), norm="batch", neighbours=1),
    augmentation=Augmentation(
        zoom=(0.6, 1.6),
        rotation_degrees=180,
        gain=0.25,
        bias_field=0.3,
        noise=0.3,
        blur=1.0,
        hazy_share=0.35,
    ),
    optimisation=Optimisation(
        patch=96,
        batch=4,
        foreground_share=0.3,
        loss="dice_bce",
        optimiser="muon",
        learning_rate=5e-3,
        weight_decay=0.02,
        schedule="one_cycle",
        adversary=Adversary(widths=(8, 16, 32), weight=0.005),
    ),
    mirroring=True,
)

_UUR_CGAN_PAPER = Recipe(
    preparation=Preparation(intensity="masked_range", slice_size=256, voxel_tolerance=(0.5, 2.0)),
    # The paper gives no widths: these meet its 65 M and 6.9 M parameters.
    network=Network(architecture="uur_cgan", widths=(64, 128, 256, 512, 768), norm="instance", dropout=0.1),
    augmentation=Augmentation(zoom=(1.0, 2.0), shift=0.0),
    optimisation=Optimisation(
        patch=256,
        batch=10,
        foreground_share=0.0,
        loss="l1",
        loss_weight=75.0,
        learning_rate=2e-4,
        schedule="exponential",
        adversary=Adversary(widths=(64, 128, 256, 512, 512), weight=1.0),
    ),
)

_NNRET = Recipe(
    preparation=Preparation(
        intensity="z_score", spacing=(1.2, 1.2, 1.2), skip_gaps=True, voxel_tolerance=(0.2, 8.4), coarsest_mm=10
    ),
    network=Network(
        architecture="nnret",
        widths=(16, 32, 48, 64),
        norm="batch",
        planes=(0, 1, 2),
        up_kernel=1,
    ),
    augmentation=Augmentation(
        zoom=(0.75, 1.35),
        rotation_degrees=30,
        shear=0.1,
        elastic_alpha=100,
        elastic_sigma=8,
        gain=0.5,
        bias_field=0.6,
        noise=0.3,
        blur=1.5,
        target_offset=(-1.2, 1.2),
        pasted_share=0.4,
        seeded_share=0.25,
        dropped_share=0.35,
        truncated_share=0.15,
        thick_share=0.125,
        thickness=(2.0, 8.4),
    ),
    optimisation=Optimisation(
        patch=96,
        batch=8,
        foreground_share=0.55,
        loss="dice_bce",
        entropy_weight=3,
        optimiser="muon",
        learning_rate=3e-3,
        weight_decay=0.05,
        schedule="one_cycle",
    ),
    coarse=CoarseStage(
        voxel_mm=3.0, widths=(16, 32, 64, 96), learning_rate=5e-4, entropy_weight=10, votes=(0.4, 0.25, 0.0)
    ),
    # At 0.5, faint edema is missed more often than healthy tissue is taken in.
    outline=0.3,
    smallest_piece=60,
    least_confidence=0.45,
    convincing=0.7,
    int8=True,
)

_NNRET_PAPER = Recipe(
    preparation=Preparation(intensity="z_score", slice_size=240, voxel_tolerance=(0.5, 2.0)),
    network=Network(architecture="nnret", widths=(64, 128, 256, 512, 1024), norm="none"),
    augmentation=Augmentation(
        zoom=(0.9, 1.1),
        rotation_degrees=15,
        shear=0.1,
        shift=0.1,
        elastic_alpha=300,
        elastic_sigma=16,
        salt_and_pepper=0.002,
    ),
    optimisation=Optimisation(
        patch=240, batch=10, foreground_share=0.0, loss="dice_bce", learning_rate=1e-4, schedule="constant"
    ),
)

# The coarse stage's share in the probability of a region that is not a glioma's.
OTHER_VOTE = 0.15


class Fit(NamedTuple):
    """What a recipe must know of a task."""

    regions: int
    # Whether the second region lies inside the first.
    has_core: bool
    may_lack_sequences: bool


def recipes_of(method: Method, fit: Fit, *, is_glioma: bool, is_angiogram: bool) -> Mapping[str, Recipe]:
    if method == "uur_cgan":
        # A generated tree has no class, and dim tubes are judged by an angiogram's brightness.
        is_plain = is_angiogram and fit.regions == 1
        default = _UUR_CGAN.changed(
            augmentation={} if is_plain else {"tree_share": 0},
            optimisation={} if is_plain else {"ignore_dim_tubes": False},
        )
        return {"default": default, "paper": _UUR_CGAN_PAPER, "microscopy": _UUR_CGAN_MICROSCOPY}
    default = _fitted_nnret(fit, is_glioma=is_glioma)
    # The coarse stage learns a few brains by heart, and the slice network makes better use of its time.
    few_labels = default.changed(coarse=None, scout_step=3, least_confidence=0.7, convincing=0)
    return {"default": default, "paper": _NNRET_PAPER, "few_labels": few_labels}


def _fitted_nnret(fit: Fit, *, is_glioma: bool) -> Recipe:
    assert _NNRET.coarse
    votes = (*_NNRET.coarse.votes, *[0.0] * fit.regions) if is_glioma else (OTHER_VOTE,) * fit.regions
    unused = []
    if not (is_glioma and fit.has_core):
        unused += ["seeded_share"]
    if not fit.may_lack_sequences:
        unused += ["dropped_share", "truncated_share"]
    recipe = _NNRET.changed(coarse={"votes": votes[: fit.regions]}, augmentation=dict.fromkeys(unused, 0))
    return recipe if is_glioma else recipe.changed(outline=0.5, convincing=0, smallest_piece=20)
