"""The vessel graph, on tubes whose sizes are known."""

import numpy as np
import pytest
from nibabel.affines import apply_affine, from_matvec
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from vessel_tumor.imaging.geometry import Grid, Volume
from vessel_tumor.imaging.morphometry.branches import branches_of
from vessel_tumor.imaging.morphometry.centrelines import centreline_mm

SPACINGS = [(0.5, 0.5, 0.5), (0.47, 0.47, 0.8), (0.8, 0.35, 0.35)]
ALONG = np.linspace(0, 1, 400)[:, None]


def drawn(tubes, seed):
    """Tubes, each a line of points and a radius, on an oblique grid. An odd seed makes that left-handed."""
    random = np.random.default_rng(seed)
    axes = Rotation.random(random_state=random).as_matrix() * SPACINGS[seed % 3] * [1, 1, (-1) ** seed]
    indices = np.vstack([line for line, _ in tubes]) @ np.linalg.inv(axes).T
    margin = max(radius for _, radius in tubes) / np.array(SPACINGS[seed % 3]) + random.uniform(1, 2, 3)
    shape = tuple(np.ceil(np.ptp(indices, axis=0) + 2 * margin).astype(int))
    affine = from_matvec(axes, axes @ (indices.min(axis=0) - margin))
    centres = apply_affine(affine, np.indices(shape).reshape(3, -1).T)
    inside = [KDTree(line).query(centres, distance_upper_bound=radius)[0] < np.inf for line, radius in tubes]
    return Volume(np.any(inside, axis=0).reshape(shape), Grid(shape, affine))


def arc(radius, degrees):
    angles = ALONG * np.radians(degrees)
    return radius * np.hstack([np.cos(angles), np.sin(angles), 0 * angles])


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("width", [1, 1.5, 2, 3, 5])
def test_a_bent_tube_is_one_branch_of_its_own_size(width, seed):
    (branch,) = branches_of(drawn([(arc(15, 180), width / 2)], seed))
    assert branch.radius_mm == pytest.approx(width / 2, rel=0.1)
    assert branch.length_mm == pytest.approx(15 * np.pi, rel=0.1)
    assert branch.tortuosity == pytest.approx(np.pi / 2, rel=0.1)
    assert KDTree(arc(15, 180)).query(branch.points)[0].mean() < 0.4


@pytest.mark.parametrize("seed", range(6))
def test_a_thin_branch_keeps_its_radius_beside_a_wide_one(seed):
    ends, radii = np.array([(0, 0, -22), (8, 0, 20), (-16, 8, 12)]), [2, 1.25, 0.5]
    mask = drawn([(ALONG * end, radius) for end, radius in zip(ends, radii, strict=True)], seed)
    branches = sorted(branches_of(mask), key=lambda branch: -branch.radius_mm)
    assert [branch.radius_mm for branch in branches] == pytest.approx(radii, rel=0.1)
    assert [branch.tortuosity for branch in branches] == pytest.approx([1, 1, 1], abs=0.1)
    assert len(set.intersection(*({branch.start_node, branch.end_node} for branch in branches))) == 1
    assert sum(branch.length_mm for branch in branches) == pytest.approx(centreline_mm(mask))


@pytest.mark.parametrize("seed", range(3))
def test_a_ring_stays_closed_and_a_loose_tube_is_another_piece(seed):
    ring, loose = branches_of(drawn([(arc(10, 360), 1), (ALONG * (12, 0, 0) - (6, 0, 0), 1)], seed))
    assert (ring.piece, ring.start_node, loose.piece) == (1, ring.end_node, 2)
    assert ring.length_mm == pytest.approx(20 * np.pi, rel=0.05)
    assert np.isnan(ring.tortuosity)


@pytest.mark.parametrize("marked", [0, 1])
def test_nothing_and_a_speck_have_no_branch(marked):
    voxels = np.pad(np.full((1, 1, 1), marked, bool), 1)
    assert branches_of(Volume(voxels, Grid(voxels.shape, np.eye(4)))) == []
