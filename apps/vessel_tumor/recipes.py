"""The settings that make a model. They are stored with its weights, so a new field needs a default."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, PositiveInt

Triple = tuple[float, float, float]
# By trait of a scan: its lowest and highest value among the training scans, and how many of them had it.
Appearance = dict[str, tuple[float, float, PositiveInt]]
# Voxels finer than this come from a microscope.
MICROSCOPY_MM = 0.05


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Preparation(Settings):
    intensity: Literal["z_score", "inflow", "glow", "masked_range"]
    # Working voxel size in mm (x, y, z). None becomes the median of the training scans.
    spacing: Triple | None = None
    # That median is multiplied by this.
    coarsening: Triple = (1.0, 1.0, 1.0)
    # Interpolation blurs thin vessels, so an axis within this share of the working voxel size keeps its own.
    near_enough: float = 0.1
    # If set, a scan keeps its own voxel size, as far as `spacing_range` allows. That is the finest and the coarsest
    # size along each axis, and follows from the training scans.
    own_spacing: bool = False
    spacing_range: tuple[Triple, Triple] | None = None
    # Whether a z-score leaves out the part of the brain that a sequence does not cover.
    skip_gaps: bool = False
    # Resize whole axial slices to this many pixels a side, in place of cropping and resampling.
    slice_size: int | None = None
    # How much finer or coarser than the training scans a voxel may be.
    voxel_tolerance: tuple[float, float]
    # The tolerance ends at this voxel size, unless training scans were coarser still.
    coarsest_mm: float | None = None


class Network(Settings):
    architecture: Literal["nnret", "uur_cgan"]
    widths: tuple[int, ...]
    norm: Literal["none", "batch", "instance"]
    # Adjacent slices that one pass predicts. Each more divides the cost of a voxel.
    slices: PositiveInt = 1
    # Slices on each side of those that go in as extra channels.
    neighbours: int = 0
    # The planes trained on and averaged over: 0 axial, 1 coronal, 2 sagittal.
    planes: tuple[int, ...] = (0,)
    dropout: float = 0.0
    # Input above this level is compressed by a logarithm, so that clipped and unclipped vessels look alike.
    knee: float | None = None
    # NNRET only. "transposed" gives the classic U-Net.
    up_sampling: Literal["nearest", "transposed"] = "nearest"
    # NNRET only: the convolution that halves the maps at each nearest-neighbour up-sampling.
    up_kernel: Literal[1, 3] = 3
    # UUr-cGAN only. One stage is a plain U-Net or, with an adversary, Pix2Pix.
    stages: Literal[1, 2] = 2

    @property
    def input_slices(self) -> int:
        return self.slices + 2 * self.neighbours


class CoarseStage(Settings):
    """A 3D U-Net that sees the whole scan. It says where the slice network looks, and has a vote in the mask."""

    voxel_mm: float
    widths: tuple[int, ...]
    learning_rate: float
    entropy_weight: float
    # Its share in each region's probability, outermost first.
    votes: tuple[float, ...]


class Augmentation(Settings):
    # Share of patches that are mirrored but not warped. Interpolation blurs a voxel-exact outline.
    plain_share: float = 0.0
    zoom: tuple[float, float] = (1.0, 1.0)
    rotation_degrees: float = 0.0
    shear: float = 0.0
    # Largest shift of a patch from its chosen voxel, as a share of the patch.
    shift: float = 0.35
    elastic_alpha: float = 0.0
    elastic_sigma: float = 10.0
    salt_and_pepper: float = 0.0
    # The rest are in units of prepared intensity, but blur, which is a sigma in pixels.
    gain: float = 0.0
    bias_field: float = 0.0
    noise: float = 0.0
    blur: float = 0.0
    blurred_share: float = 0.2
    # Share of patches that get a haze of leaked dye. Needs `glow` intensities.
    hazy_share: float = 0.0
    # Range of an offset added inside each labelled region: lesions and vessels vary more than tissue.
    target_offset: tuple[float, float] = (0.0, 0.0)
    # Share of patches that get the lesion of another.
    pasted_share: float = 0.0
    # Share that get a small piece of another's core, as a second lesion would look.
    seeded_share: float = 0.0
    # Shares of patches whose clipped vessels get a bright core, and that get generated vessels. Both need a knee.
    unclipped_share: float = 0.0
    tree_share: float = 0.0
    # Share of patches that lose some sequences. Only a model trained so serves a case that lacks any.
    dropped_share: float = 0.0
    # Share in which those sequences end part of the way across, in place of being lost whole.
    truncated_share: float = 0.0
    # Share in which the scan ends within the patch's slices.
    cut_off_share: float = 0.0
    # Share of patches seen as thick slices look from the side, and the range of their thickness in pixels.
    thick_share: float = 0.0
    thickness: tuple[float, float] = (2.0, 6.0)


class Adversary(Settings):
    widths: tuple[int, ...]
    weight: float
    learning_rate: float = 2e-4
    dropout: float = 0.1


class Optimisation(Settings):
    patch: int
    batch: int
    # Share of patches centred near a labelled voxel.
    foreground_share: float
    # Share centred near a bright voxel of the background: that is where false finds arise.
    bright_share: float = 0.0
    loss: Literal["dice_bce", "l1"]
    loss_weight: float = 1.0
    # Of cross-entropy beside Dice, which has no gradient where a lesion is missed whole.
    entropy_weight: float = 1.0
    # The weight of a further loss: the share of the label's centre lines that is missed.
    skeleton_recall: float = 0.0
    # Whether dim tubes that a label leaves out count as unknown, not as background. Needs `inflow` intensities.
    ignore_dim_tubes: bool = False
    optimiser: Literal["adam", "muon"] = "adam"
    learning_rate: float
    weight_decay: float = 0.0
    schedule: Literal["constant", "exponential", "one_cycle"]
    adversary: Adversary | None = None


class Recipe(Settings):
    preparation: Preparation
    network: Network
    augmentation: Augmentation
    optimisation: Optimisation
    coarse: CoarseStage | None = None
    # The probability at which the outermost region is outlined; inner ones are at 0.5.
    outline: float = 0.5
    # Beside the largest connected piece, a piece needs this many working voxels and this mean probability.
    smallest_piece: int = 0
    least_confidence: float = 0.0
    # Or so many voxels with this higher mean: a thin vessel can show in short stretches, far from any other.
    sure_piece: tuple[int, float] | None = None
    # Unless some piece has this mean probability, the largest is the only one kept: a second lesion needs a first.
    convincing: float = 0.0
    # Pieces joined by voxels of this probability count as one, so that a faint stretch does not cut a branch off.
    bridge: float | None = None
    # If set, every so-many axial slices are searched first, and only what they find is looked at in full.
    scout_step: int = 0
    # Whether each slice is also predicted mirrored, each way, and the four are averaged.
    mirroring: bool = False
    # Whether to keep an 8-bit copy for CPUs, if that proves as accurate.
    int8: bool = False

    @property
    def passes(self) -> float:
        """How many pixels go through the slice network for each working voxel, at most."""
        return len(self.network.planes) * (4 if self.mirroring else 1) / self.network.slices

    def threshold(self, parent: int | None) -> float:
        """Return the probability above which a region is marked. An outermost one has no `parent`."""
        return self.outline if parent is None else 0.5

    def changed(self, **changes: Any) -> "Recipe":
        """Return a copy with other values. A section's changes are given as a dictionary."""
        settings = self.model_dump()
        for name, change in changes.items():
            settings[name] = (settings[name] or {}) | change if isinstance(change, dict) else change
        return Recipe.model_validate(settings)
