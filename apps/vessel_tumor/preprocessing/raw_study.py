"""Registering a raw study's sequences and finding its brain, with a cache of both.

SimpleITK and the brain extractor are imported on use, because prepared data needs neither and a training host may
lack them.
"""

import hashlib
import logging
import os
import zipfile
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from nibabel.affines import from_matvec
from scipy import ndimage

from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.geometry import Grid, Volume
from vessel_tumor.imaging.names import titles
from vessel_tumor.learning.threads import by_key, in_parallel
from vessel_tumor.preprocessing.aligned import Aligned, Arrays, Registered
from vessel_tumor.preprocessing.skull import SequenceProfile
from vessel_tumor.store.files import remove_idle, replacing
from vessel_tumor.tasks import Task

if TYPE_CHECKING:
    from vessel_tumor.preprocessing.registration import WorkingImage

logger = logging.getLogger(__name__)
# Raise it with any change to what registration or brain extraction gives.
METHOD_VERSION = 8
CACHE_SECONDS = 30 * 24 * 3600
# A scan with more tissue than this has its skull on.
LARGEST_BRAIN_ML = 2300
# In mm and degrees. Less is within the registration's own error, and not worth the blur of interpolating.
STILL = 0.3
# Shares of the brain that a sequence misses: worth a note, worth a notice, and too much to find a lesion by.
NOTED_GAP, LARGE_GAP, LARGEST_GAP = 0.01, 0.2, 0.8


def without_skull(image: "WorkingImage", sequence: str) -> "WorkingImage":
    """Return a sequence's working image with all but the brain blanked."""
    from vessel_tumor.preprocessing.brain_extraction import extract_brain

    head = np.where(image.unblanked, image.volume.voxels, np.nan)
    return image.strip_to(extract_brain({sequence: head}, LARGEST_BRAIN_ML))


@dataclass(frozen=True, eq=False)
class RawStudy:
    """A study that needs registration or brain extraction."""

    task: Task
    surveys: Mapping[str, SequenceProfile]
    # The sequences that show the skull.
    heads: list[str]
    cache: Path | None

    def register_and_strip(self) -> Aligned:
        extract = self.task.strip and bool(self.heads)
        fits = self._cached("motions", self._register_all) if self.task.register else self._identity_fits()
        if not fits["found"].all():
            return self._leave_out_mismatch(fits["found"])
        motions = dict(zip(self.surveys, fits["motions"], strict=True))
        masks = self._cached("brain" if extract else "outline", lambda: self._find_brain(motions, extract))
        brain = Volume(masks["brain"], Grid(masks["brain"].shape, masks["affine"]))
        notes = [
            self._motion_note(name, motions[name])
            for name in self.surveys
            if self.task.register and name != self._anchor
        ]
        notes += [
            f"The {titles([name])} and the {titles([self._anchor])} match only weakly: check that both are this "
            "patient's, and that neither is blurred."
            for name, weak in zip(self.surveys, fits["weak"], strict=True)
            if weak
        ]
        if extract:
            notes.append(f"The brain was extracted ({np.count_nonzero(brain.voxels) * brain.grid.voxel_ml:.0f} ml).")
        missed = dict(zip(self.surveys, masks["missed"].tolist(), strict=True))
        misses = {name: f"The {titles([name])} misses {share:.0%} of the brain" for name, share in missed.items()}
        needed = [name for name in missed if name in self.task.needs_one_of]
        if needed and all(missed[name] > LARGEST_GAP for name in needed):
            raise Refusal(f"{misses[needed[0]]}, which leaves too little to find a lesion in. Give all of its slices.")
        notes += [
            f"{misses[name]}, where only the other sequences were used."
            for name, share in missed.items()
            if NOTED_GAP < share <= LARGE_GAP
        ]
        return Registered(
            self.task,
            {name: survey.volume for name, survey in self.surveys.items()},
            notes,
            large_gaps={name: share for name, share in missed.items() if share > LARGE_GAP},
            surveys=self.surveys,
            motions=motions,
            brain=brain,
            gaps=dict(zip(self.surveys, masks["gaps"], strict=True)),
            short=[name for name, share in missed.items() if share > NOTED_GAP],
            brain_only=self.task.strip or not self.heads,
        )

    @cached_property
    def _anchor(self) -> str:
        """The sequence that the others are registered to: the sharpest of those that show most."""
        names = self.heads or list(self.surveys)
        most = max(self.surveys[name].tissue_ml for name in names)
        whole = [name for name in names if self.surveys[name].tissue_ml >= 0.7 * most]
        return min(whole, key=lambda name: round(self.surveys[name].volume.grid.spacing.max()))

    @cached_property
    def _working_images(self) -> dict[str, "WorkingImage"]:
        from vessel_tumor.preprocessing.registration import WorkingImage

        return by_key(lambda name: WorkingImage.of(self.surveys[name], name in self.heads), self.surveys)

    def _identity_fits(self) -> Arrays:
        count = len(self.surveys)
        return {
            "found": np.ones(count, bool),
            "motions": np.tile(np.eye(4), (count, 1, 1)),
            "weak": np.zeros(count, bool),
        }

    def _register_all(self) -> Arrays:
        """Register each sequence to the anchor, directly or through another."""
        from vessel_tumor.preprocessing.registration import WEAK_MATCH, Fit, motion_size, register

        images, anchor = self._working_images, self._anchor
        fits = {anchor: Fit(np.eye(4), 1.0)}
        go_betweens = [anchor]
        stripped: dict[str, WorkingImage] = {}

        def comparable(name: str, other: str) -> "WorkingImage":
            """Return a sequence's image, stripped if the other's is: a head's outline would mislead the search."""
            if name not in self.heads or other in self.heads:
                return images[name]
            if name not in stripped:
                stripped[name] = without_skull(images[name], name)
            return stripped[name]

        # Two contrasts may share too little to be sure of, and yet each match a third.
        for via in go_betweens:
            left = [name for name in images if name not in fits]
            pairs = [(comparable(via, name), comparable(name, via)) for name in left]
            found = in_parallel(lambda pair: register(*pair), pairs, len(pairs))
            for name, fit in zip(left, found, strict=True):
                if fit:
                    fits[name] = Fit(fit.motion @ fits[via].motion, fit.match)
                    go_betweens.append(name)
        each = [fits.get(name, fits[anchor]) for name in images]
        centre = self.surveys[anchor].centre
        return {
            "found": np.array([name in fits for name in images]),
            "motions": np.array(
                [fit.motion if max(motion_size(fit.motion, centre)) >= STILL else np.eye(4) for fit in each]
            ),
            "weak": np.array([fit.match < WEAK_MATCH for fit in each]),
        }

    def _leave_out_mismatch(self, found: np.ndarray) -> Aligned:
        """Align the study without the one sequence that matches no other, or raise.

        One ruined or misfiled sequence need not cost the study, if the others vouch for each other.
        """
        failed, matched = list(compress(self.surveys, ~found)), list(compress(self.surveys, found))
        # The anchor may itself be the odd one.
        odd, others = sorted((failed, matched), key=len)
        fault = f"{titles(odd)} could not be registered to {titles(others)}"
        if len(odd) == len(others):
            fault = f"{titles(odd)} and {titles(others)} could not be registered, and either may be at fault"
        reason = (
            f"The sequences do not line up: {fault}. "
            "Check that they show the same patient's head, with left and right alike, or leave out the odd one."
        )
        if len(odd) > 1 or len(others) < 2 or not self.task.can_use(others):
            raise Refusal(reason)
        heads = [name for name in self.heads if name in others]
        rest = replace(self, surveys={name: self.surveys[name] for name in others}, heads=heads).register_and_strip()
        if rest.left_out_reason:
            raise Refusal(reason)
        note = f"The {titles(odd)} does not match the others, and was left out. Is it blurred, or another patient's?"
        return replace(rest, notes=[note, *rest.notes], left_out_reason=reason)

    def _motion_note(self, name: str, motion: np.ndarray) -> str:
        from vessel_tumor.preprocessing.registration import motion_size

        millimetres, degrees = motion_size(motion, self.surveys[self._anchor].centre)
        registered = f"The {titles([name])} was registered to the {titles([self._anchor])}"
        return f"{registered}: it had moved by {millimetres:.1f} mm and {degrees:.1f}°."

    def _find_brain(self, motions: Arrays, extract: bool) -> Arrays:
        """Return the brain's mask in the anchor's world, and what each sequence misses of it."""
        from vessel_tumor.preprocessing.registration import apply_motion, corners, resample_mean, upright_grid

        images = self._working_images

        def in_anchor_world(name: str, voxels: np.ndarray) -> Volume:
            return apply_motion(images[name].on_grid(voxels), np.linalg.inv(motions[name]))

        points = [corners(in_anchor_world(name, one.unblanked).grid) for name, one in images.items()]
        common_grid = upright_grid(np.vstack(points))

        def on_common_grid(name: str, voxels: np.ndarray) -> np.ndarray:
            return resample_mean(in_anchor_world(name, voxels), common_grid)

        covered = by_key(lambda name: on_common_grid(name, images[name].unblanked) >= 0.5, images)
        pieces = [on_common_grid(name, one.body) >= 0.5 for name, one in images.items() if not one.has_skull]
        if extract:
            from vessel_tumor.preprocessing.brain_extraction import extract_brain

            heads = by_key(lambda name: on_common_grid(name, images[name].volume.voxels), self.heads)
            heads = {name: np.where(covered[name], head, np.nan) for name, head in heads.items()}
            pieces.append(extract_brain(heads, LARGEST_BRAIN_ML))
        elif not pieces:
            # Near enough to the brain to judge coverage by.
            pieces = [on_common_grid(name, one.core) >= 0.5 for name, one in images.items()]
        brain = reduce(np.logical_or, pieces)
        # Masks differ at the surface, which is no lack of coverage.
        deep = ndimage.binary_erosion(brain, iterations=2)
        missed = [np.count_nonzero(deep & ~one) / max(1, np.count_nonzero(deep)) for one in covered.values()]
        if not self.heads:
            # Whoever stripped the scans chose their outline.
            brain = ndimage.binary_dilation(brain)
        (box,) = ndimage.find_objects(ndimage.binary_dilation(brain).view(np.uint8))
        return {
            "brain": brain[box],
            "affine": common_grid.affine @ from_matvec(np.eye(3), [side.start for side in box]),
            "gaps": np.stack([(brain & ~one)[box] for one in covered.values()]),
            "missed": np.array(missed),
        }

    @cached_property
    def _key(self) -> str:
        key = hashlib.sha256(f"{METHOD_VERSION} {self.heads} {self.task.register}".encode())
        digests = by_key(lambda name: self.surveys[name].volume.digest(), self.surveys)
        for name, survey in self.surveys.items():
            key.update(f"{name} {digests[name]}".encode() + survey.volume.grid.canonical().affine.tobytes())
        return key.hexdigest()[:32]

    def _cached(self, name: str, compute: Callable[[], Arrays]) -> Arrays:
        if self.cache is None:
            return compute()
        path = self.cache / "aligned" / self._key / f"{name}.npz"
        try:
            with np.load(path) as stored:
                arrays = dict(stored)
            os.utime(path.parent)
        except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error):
            arrays = compute()
            try:
                remove_idle(path.parent.parent, CACHE_SECONDS)
                with replacing(path) as hidden:
                    np.savez_compressed(hidden, **arrays)
            except OSError as error:
                logger.warning("An alignment could not be cached: %s", error.strerror)
        return arrays
