"""How far a tumour lies from the nearest artery of the same patient's angiogram."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from nibabel.affines import apply_affine

from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.geometry import Grid
from vessel_tumor.imaging.morphometry.gaps import Gap, gap_between, surface_points
from vessel_tumor.imaging.names import title_of, titles
from vessel_tumor.preprocessing.registration import WEAK_MATCH, apply_motion, corners, motion_size
from vessel_tumor.reporting.findings import Findings, Row
from vessel_tumor.reporting.follow_up.positions import register_sequences

# The sequences whose contrast is nearest to an angiogram's.
LIKE_ANGIOGRAM = ("t1", "t1c")
ONLY_MARKED = "It is the nearest marked vessel: a small artery may be unmarked, and a marked vessel may be a vein."


@dataclass(frozen=True, eq=False)
class VesselDistance:
    """The gaps from a tumour's regions to the vessels, in the world of the tumour's mask."""

    # For each region that is assessed and not empty. A gap starts on the tumour and ends on a vessel.
    gaps: dict[str, Gap]
    # From the vessel mask's world to the tumour mask's. To show both together, move the vessels by it.
    motion: np.ndarray
    # How the scans were laid on each other, and what limits the figures. They belong beside them.
    notes: list[str]

    def summary(self) -> dict[str, Any]:
        """Return the distances as JSON."""
        regions = {
            name: {
                "mm": round(gap.mm, 1),
                "tumor_ras_mm": gap.start.round(1).tolist(),
                "vessel_ras_mm": gap.end.round(1).tolist(),
            }
            for name, gap in self.gaps.items()
        }
        return {"regions": regions, "vessels_to_tumor": self.motion.round(5).tolist(), "notes": self.notes}

    def rows(self) -> list[Row]:
        """Return the distances in words."""
        return [(title_of(name), f"{gap.mm:.1f} mm" if gap.mm else "in contact") for name, gap in self.gaps.items()]


def nearest_artery(tumor: Findings, vessels: Findings) -> VesselDistance:
    """Measure from each region of a tumour to the nearest vessel. A refusal says why there is no such distance."""
    for findings, name in ((tumor, "tumour"), (vessels, "vessel")):
        if not findings.mask.grid.measured:
            raise Refusal(f"The scan of the {name} mask states no voxel size, so there is no distance.")
        if not findings.mask.voxels.any():
            raise Refusal(f"No {name} is marked, so there is no distance.")
    motion, how = _vessels_to_tumor(tumor, vessels)
    tree = apply_motion(vessels.mask, motion)
    assessed = tumor.result.summary()["volumes_ml"]
    regions = {name: tumor.region(name) for name in tumor.task.regions if assessed.get(name)}
    depths = {name: _depths(surface_points(mask), tree.grid) for name, mask in regions.items()}
    if all(own.max() < 0 for own in depths.values()):
        raise Refusal("The tumour lies outside the angiogram, so its nearest artery is not shown.")
    gaps = {name: gap_between(mask, tree) for name, mask in regions.items()}
    notes = [how, ONLY_MARKED]
    if any(gap.mm and depths[name].min() < gap.mm for name, gap in gaps.items()):
        notes.append("The angiogram ends within that distance of the tumour, so a nearer artery may lie beyond it.")
    return VesselDistance(gaps, motion, notes)


def _vessels_to_tumor(tumor: Findings, vessels: Findings) -> tuple[np.ndarray, str]:
    """Return the motion from the vessels' world to the tumour's, and a sentence on what it rests on.

    A head moves between series, and a file's coordinates may be another session's or a template's, so the voxels
    are asked first.
    """
    sequence = next((name for name in LIKE_ANGIOGRAM if name in tumor.aligned.volumes), tumor.view.sequence)
    title = titles([sequence])
    fit = register_sequences(tumor, sequence, vessels, vessels.view.sequence)
    if fit and fit.match >= WEAK_MATCH:
        millimetres, degrees = motion_size(fit.motion, corners(tumor.mask.grid).mean(axis=0))
        moved = f"it had moved by {millimetres:.1f} mm and {degrees:.1f}°"
        return np.linalg.inv(fit.motion), f"The angiogram was registered to the {title}: {moved}."
    if not _share_a_frame(tumor, vessels):
        raise Refusal(
            f"The angiogram could not be registered to the {title}, and no DICOM frame of reference says that they "
            "share their coordinates. So they are not laid on each other, and no distance is given."
        )
    return np.eye(4), (
        f"The angiogram could not be registered to the {title}, so both lie where the scanner put them. "
        "If the head moved in between, the distance is wrong by as much."
    )


def _share_a_frame(tumor: Findings, vessels: Findings) -> bool:
    one, other = tumor.view.source.series, vessels.view.source.series
    if not (one and other and one.reference_uid):
        return False
    # An anonymiser may give every study the same frame of reference.
    return (one.study_uid, one.reference_uid) == (other.study_uid, other.reference_uid)


def _depths(points: np.ndarray, grid: Grid) -> np.ndarray:
    """Return how far within a grid's field of view each point lies, in mm. It is negative outside."""
    from_corner = apply_affine(np.linalg.inv(grid.affine), points) + 0.5
    return np.asarray((np.minimum(from_corner, grid.shape - from_corner) * grid.spacing).min(axis=1))
