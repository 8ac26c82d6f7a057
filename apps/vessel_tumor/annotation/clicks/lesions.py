"""How far a gesture on a lesion's mask reaches, as the click network judges it."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from scipy import ndimage

from vessel_tumor.annotation.clicks.gestures import TOUCHING, Gesture, Patch, Seeds, apply_per_axis, corner, rasterise
from vessel_tumor.annotation.clicks.lattice import Lattice
from vessel_tumor.annotation.clicks.network_inputs import (
    CHANNELS,
    DISTANCE_MM,
    SCALARS,
    SEED_MM,
    movable,
    network_inputs,
)
from vessel_tumor.imaging.masks import bounding_box
from vessel_tumor.learning.devices import mixed_precision
from vessel_tumor.learning.evidence import Evidence
from vessel_tumor.networks.click_unet import UNCHANGED_LOGIT, ClickUNet
from vessel_tumor.tasks import Task

# Trained by benchmarks/fit_clicks.py.
WEIGHTS = Path(__file__).parents[2] / "weights" / "clicks" / "weights.safetensors"
# The log odds that a change raises Dice, above which it is made.
LIKELY = 0.4
# A thin rim of error comes in pieces, so those twice this far apart count as joined.
SLACK_MM = 2.0
# Erasing leaves no loose piece as small as the first. A lone change as small as the second is noise.
CRUMB_MM3, SPECK_MM3 = 30.0, 3.0
# How far a glioma stands out, in units of the prepared scan.
USUAL_CONTRAST = 4.0
LONGEST_STROKE_MM, BLIND_REACH_MM = 36.0, 10.0
# An answer takes about as long as this many voxels of a vessel's box.
EFFORT = 400_000


@cache
def shipped_network() -> ClickUNet:
    network = ClickUNet(CHANNELS, SCALARS)
    network.load_state_dict(load_file(WEIGHTS))
    return network.requires_grad_(False).to(memory_format=torch.channels_last_3d)


def lesion_patch(task: Task, evidence: Evidence, labels: np.ndarray, gesture: Gesture, seeds: Seeds) -> Patch:
    """Return the voxels that should take a gesture's class. Of a long stroke, it looks at the start."""
    size = Lattice.round(gesture.voxels, evidence.grid).size
    near = np.abs((gesture.voxels - gesture.voxels[0]) * size).max(axis=1) <= LONGEST_STROKE_MM
    gesture = replace(gesture, voxels=gesture.voxels[near])
    lattice = Lattice.round(gesture.voxels, evidence.grid)
    image = lattice.sample(evidence, evidence.prepared.voxels)
    spot = image[:, DISTANCE_MM < SEED_MM]
    if not labels[lattice.box].any():
        # With no mask to go by, it would take the halo of a very bright or dark lesion for a part of it.
        image /= max(1, np.abs(spot.mean(axis=1)).max() / USUAL_CONTRAST)
    channels, scalars = map(torch.from_numpy, network_inputs(task, evidence, labels, gesture, seeds, lattice, image))
    with mixed_precision(torch.device("cpu")):
        logits = shipped_network()(channels.movedim(0, -1).contiguous()[None], scalars[None])[0].float().numpy()
    if gesture.wanted and not spot.any():
        # In air, or where the skull was stripped, all looks like the spot and nothing would stop it.
        logits[lattice.bumps(gesture.voxels, BLIND_REACH_MM) < np.exp(-0.5)] = UNCHANGED_LOGIT
    return likely_change(task, labels, gesture, lattice, logits)


def likely_change(task: Task, labels: np.ndarray, gesture: Gesture, lattice: Lattice, logits: np.ndarray) -> Patch:
    """Return the voxels that the gesture may move, and for which the network's answer is likely enough."""
    box = lattice.box
    likely = apply_per_axis(logits, lattice.to_scan(box)) > LIKELY
    likely |= rasterise(gesture.voxels, box)
    likely &= movable(task, gesture).take(labels[box])
    near = bounding_box(likely, 2)
    box = tuple(slice(start + side.start, start + side.stop) for start, side in zip(corner(box), near, strict=True))
    change = likely[near] & ~_crumbs(likely[near], SPECK_MM3 / lattice.size.prod())
    if not gesture.wanted:
        change |= _crumbs((labels[box] > 0) & ~change, CRUMB_MM3 / lattice.size.prod())
    return Patch(box, change, EFFORT, slack=np.rint(SLACK_MM / lattice.size).astype(int))


def _crumbs(mask: np.ndarray, largest: float) -> np.ndarray:
    """Return the pieces of up to so many voxels that lie wholly inside the array."""
    pieces, count = ndimage.label(mask, TOUCHING)
    sizes, inner = (np.bincount(one[one > 0], minlength=count + 1) for one in (pieces, pieces[1:-1, 1:-1, 1:-1]))
    return mask & ((sizes <= largest) & (sizes == inner)).take(pieces)
