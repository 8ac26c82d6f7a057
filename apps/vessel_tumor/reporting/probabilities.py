"""A result's probabilities, on the grid of its mask."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.formats import write_volume
from vessel_tumor.imaging.formats.header import Notes
from vessel_tumor.imaging.geometry import Volume, resampled
from vessel_tumor.inference.drafts import evidence_of
from vessel_tumor.inference.segment import Segmentation
from vessel_tumor.learning.evidence import CERTAIN, Evidence
from vessel_tumor.learning.resampling import resized
from vessel_tumor.recipes import Recipe
from vessel_tumor.reporting.findings import Findings

# The model's beliefs come in steps of 1 / CERTAIN, and these two lie on either side of a half.
JUST_UNDER, JUST_OVER = np.float32(CERTAIN // 2 / CERTAIN), np.float32((CERTAIN // 2 + 1) / CERTAIN)


class ChannelNotes(Notes):
    """The notes of a file with one channel for each region."""

    channels: list[str]


@dataclass(frozen=True, eq=False, kw_only=True)
class ModelFindings(Findings):
    """The findings of a model's own mask, with the recipe that made it."""

    recipe: Recipe


def recipe_of(findings: Findings) -> Recipe:
    """Return the recipe that made a mask, or raise if the mask is not straight from a model."""
    if not isinstance(findings, ModelFindings):
        raise Refusal("Only a model's own mask has probabilities.")
    return findings.recipe


def assessed_regions(result: Segmentation) -> list[str]:
    """Return the regions that have a probability, in the order of the channels."""
    assessed = result.summary()["volumes_ml"]
    return [name for name in result.label.task.regions if name in assessed]


def region_probabilities(result: Segmentation, recipe: Recipe) -> dict[str, Volume]:
    """Return each assessed region's probability, which is over a half just where the mask has that region.

    The recipe's threshold for the outline is moved to a half. The mask is more than a threshold, as it drops doubtful
    pieces: where it overrules the networks, the probability is moved to just its side of a half.
    """
    task, mask, evidence = result.label.task, result.label.volume, evidence_of(result)
    names, found = list(task.regions), dict[str, Volume]()
    for name in assessed_regions(result):
        index = names.index(name)
        parent = task.parents[index]
        on_scan = _on_scan(evidence, index, recipe.threshold(parent))
        belief = resampled(on_scan, mask.grid, labels=False).voxels
        inside = np.isin(np.arange(256), task.values_of(name))[mask.voxels]
        voxels = np.where(inside, belief.clip(JUST_OVER, 1), belief.clip(0, JUST_UNDER))
        if parent is not None:
            np.minimum(voxels, found[names[parent]].voxels, out=voxels)
        found[name] = Volume(voxels, mask.grid)
    return found


def _on_scan(evidence: Evidence, region: int, threshold: float) -> Volume:
    """Return a region's belief on the scan's canonical grid, stretched so that the threshold lies at a half."""
    voxels = np.zeros(evidence.grid.shape, np.float32, order="F")
    covered = voxels.T[evidence.prepared.box]
    belief = resized(evidence.beliefs[region] / np.float32(CERTAIN), covered.shape)
    covered[...] = np.interp(belief, [0, threshold, 1], [0, 0.5, 1])
    return Volume(voxels, evidence.grid)


def write_probabilities(path: Path, result: Segmentation, recipe: Recipe) -> None:
    """Write the probabilities as a NIfTI file whose header names its channels. One channel makes a 3D volume."""
    found = region_probabilities(result, recipe)
    channels = [volume.voxels for volume in found.values()]
    voxels = np.stack([channel.T for channel in channels]).T if len(channels) > 1 else channels[0]
    notes = ChannelNotes(channels=list(found), model_version=result.model_version)
    write_volume(path, Volume(voxels, result.label.volume.grid), notes)
