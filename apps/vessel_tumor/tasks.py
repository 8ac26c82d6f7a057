"""Each task as plain data."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from vessel_tumor.errors import NotFound
from vessel_tumor.recipes import Adversary, Augmentation, CoarseStage, Network, Optimisation, Preparation, Recipe

# A DICOM code: its value, scheme and meaning.
Code = tuple[str, str, str]


@dataclass(frozen=True)
class Task:
    name: str
    description: str
    # Channel order. The first one that a case has gives the case its grid.
    sequences: tuple[str, ...]
    labels: Mapping[str, int]
    # Nested, outermost first; each with the labels it holds. A network predicts one mask per region.
    regions: Mapping[str, tuple[str, ...]]
    # Other names that people give to labels and regions.
    synonyms: Mapping[str, tuple[str, ...]]
    # Other voxel values in use for a label, in files that carry no names.
    other_values: Mapping[int, str]
    # In a DICOM SEG: the segments' category, and each label's or region's type.
    category: Code
    codes: Mapping[str, Code]
    can_be_empty: bool
    # A scan with more tissue than this has its skull on. None where that makes no difference.
    largest_brain_ml: float | None
    recipes: Mapping[str, Recipe]
    # Names that mean the outermost region when they are a label's only class.
    outline_names: tuple[str, ...] = ()
    # Takes the default recipe's place for a microscope's voxels.
    microscopy: Recipe | None = None
    # Takes the default recipe's place when training from scratch on only a few cases.
    few_labels: Recipe | None = None
    # Whether the target is a tree of tubes, which is also scored by its centre lines.
    tubular: bool = False
    # A case needs one of these sequences; the others may be missing. Empty if it needs them all.
    needs_one_of: tuple[str, ...] = ()
    # Without this sequence, only the outermost region can be told.
    parts_need: str | None = None

    def can_use(self, sequences: Collection[str]) -> bool:
        """Whether a case with these sequences shows the target."""
        if self.needs_one_of:
            return any(name in sequences for name in self.needs_one_of)
        return all(name in sequences for name in self.sequences)

    @property
    def outline(self) -> dict[str, int]:
        """The name and value of a mask that gives the outermost region but not its parts. Empty if it has none."""
        return {next(iter(self.regions)): len(self.labels) + 1} if len(self.regions) > 1 else {}

    @property
    def names(self) -> dict[str, int]:
        """Every voxel value that a mask may hold."""
        return {**self.labels, **self.outline}

    def values_of(self, name: str) -> list[int]:
        """The voxel values of a region or a label."""
        members = {name, *self.regions.get(name, ())}
        return [value for label, value in self.names.items() if label in members]

    def shell_value(self, region: str) -> int:
        """The value of a voxel that lies in this region and in none inside it."""
        own = set(self.regions[region])
        inner = {label for labels in self.regions.values() if set(labels) < own for label in labels}
        (label,) = own - inner
        return self.labels[label]


VESSEL = Task(
    name="vessel",
    description="Brain vessels in TOF-MRA (UUr-cGAN)",
    sequences=("tof",),
    labels={"vessel": 1},
    regions={"vessel": ("vessel",)},
    synonyms={
        "vessel": ("vessels", "blood vessel", "blood vessels", "vasculature", "artery", "arteries", "foreground")
    },
    other_values={255: "vessel"},
    category=("91723000", "SCT", "Anatomical Structure"),
    codes={"vessel": ("59820001", "SCT", "Blood vessel")},
    can_be_empty=False,
    largest_brain_ml=None,
    tubular=True,
    microscopy=Recipe(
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
    ),
    recipes={
        "default": Recipe(
            preparation=Preparation(intensity="inflow", own_spacing=True, voxel_tolerance=(0.25, 3.5), coarsest_mm=2.2),
            network=Network(
                architecture="uur_cgan", widths=(16, 32, 48, 48), norm="batch", slices=4, neighbours=2, knee=3.7
            ),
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
            smallest_piece=20,
            bridge=0.1,
        ),
        "paper": Recipe(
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
        ),
    },
)

_GLIOMA = Recipe(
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
        plaque_share=0.25,
        shaded_share=0.125,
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

TUMOR = Task(
    name="tumor",
    description="Glioma in T1, contrast T1, T2 and FLAIR (NNRET U-Net)",
    sequences=("t1c", "flair", "t2", "t1"),
    labels={"necrotic_core": 1, "edema": 2, "enhancing_tumor": 3},
    regions={
        "whole_tumor": ("necrotic_core", "edema", "enhancing_tumor"),
        "tumor_core": ("necrotic_core", "enhancing_tumor"),
        "enhancing_tumor": ("enhancing_tumor",),
    },
    synonyms={
        "necrotic_core": (
            "necrosis",
            "necrotic",
            "necrotic tumor core",
            "non-enhancing",
            "non-enhancing tumor",
            "non-enhancing tumor core",
            "necrotic and non-enhancing tumor core",
            "ncr",
            "net",
            "ncr/net",
            "netc",
        ),
        "edema": ("oedema", "peritumoral edema", "ed", "snfh"),
        "enhancing_tumor": ("enhancing", "gd-enhancing tumor", "et"),
        "whole_tumor": ("whole", "wt"),
        "tumor_core": ("core", "tc"),
    },
    outline_names=(
        *("tumor", "tumors", "brain tumor", "glioma", "glioblastoma", "gbm", "hgg", "lgg", "low grade glioma"),
        *("high grade glioma", "lesion", "neoplasm", "mass", "cancer", "flair abnormality", "abnormality"),
    ),
    other_values={4: "enhancing_tumor"},
    category=("49755003", "SCT", "Morphologically Abnormal Structure"),
    codes={
        "necrotic_core": ("6574001", "SCT", "Necrosis"),
        "edema": ("79654002", "SCT", "Edema"),
        "enhancing_tumor": ("C113842", "NCIt", "Enhancing Lesion"),
        "whole_tumor": ("108369006", "SCT", "Neoplasm"),
    },
    can_be_empty=True,
    largest_brain_ml=2300,
    needs_one_of=("flair", "t2"),
    parts_need="t1c",
    # The coarse stage learns a few brains by heart, and the slice network makes better use of its time.
    few_labels=_GLIOMA.changed(
        coarse=None,
        scout_step=3,
        least_confidence=0.7,
        convincing=0,
        augmentation={"plaque_share": 0, "shaded_share": 0},
    ),
    recipes={
        "default": _GLIOMA,
        "paper": Recipe(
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
        ),
    },
)

TASKS = {task.name: task for task in (VESSEL, TUMOR)}


def task_named(name: str) -> Task:
    if name not in TASKS:
        raise NotFound(f"There is no model {name!r}. Choose from: {', '.join(TASKS)}.")
    return TASKS[name]
