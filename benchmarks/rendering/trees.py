"""Vessel trees as centre lines with radii: traced from a label, or generated."""

from dataclasses import astuple, dataclass, replace
from typing import Self

import numpy as np
from nibabel.affines import apply_affine
from scipy import sparse
from scipy.sparse import csgraph
from scipy.spatial import KDTree

from vessel_tumor.imaging.geometry import Volume
from vessel_tumor.imaging.morphometry.centrelines import centreline_tree
from vessel_tumor.learning.augmentation.trees import strides

POINTS_PER_LINK = 3
# Radii are evened out over this length of vessel, in mm.
EVENING_MM = 1.5
# The size of the voxels that generated trees are grown in.
GROWING_MM = 0.45
THINNEST_MM = 0.2


@dataclass(frozen=True, eq=False)
class Tree:
    """One row per point of the centre lines, in mm."""

    points: np.ndarray
    headings: np.ndarray
    radii: np.ndarray
    # How far the blood has flowed to get there.
    paths: np.ndarray

    @classmethod
    def traced(cls, label: Volume) -> Self:
        """Each stretch gets the radius that keeps its volume. Blood enters each piece at its lowest point."""
        nodes, links = centreline_tree(label)
        steps = nodes[links[1]] - nodes[links[0]]
        lengths, middles = np.linalg.norm(steps, axis=1), nodes[links].mean(0)
        search = KDTree(middles)
        owners = search.query(apply_affine(label.grid.affine, np.argwhere(label.voxels)))[1]
        volumes = np.bincount(owners, minlength=len(middles)) * label.grid.voxel_ml * 1000
        radii = [
            np.sqrt(volumes[near].sum() / lengths[near].sum() / np.pi)
            for near in search.query_ball_point(middles, EVENING_MM)
        ]
        graph = sparse.csr_matrix((lengths, tuple(links)), shape=(len(nodes),) * 2)
        pieces, upwards = csgraph.connected_components(graph, directed=False)[1], np.argsort(nodes[:, 2])
        roots = upwards[np.unique(pieces[upwards], return_index=True)[1]]
        paths = csgraph.dijkstra(graph, directed=False, indices=roots, min_only=True)[links[0]]
        shares = (np.arange(POINTS_PER_LINK) + 0.5) / POINTS_PER_LINK
        points = (nodes[links[0], None] + shares[:, None] * steps[:, None]).reshape(-1, 3)
        along = (steps / lengths[:, None].clip(1e-6), radii, paths)
        return cls(points, *(np.repeat(part, POINTS_PER_LINK, axis=0) for part in along))

    @classmethod
    def generated(cls, extent: np.ndarray, length: float, random: np.random.Generator) -> Self:
        """About `length` mm of vessel, in a box of that `extent` round the origin."""
        grown = strides(tuple(extent / GROWING_MM), round(length / GROWING_MM), random)
        positions, headings, radii = map(np.array, zip(*grown, strict=True))
        points = positions * GROWING_MM - extent / 2
        headings /= np.linalg.norm(headings, axis=1, keepdims=True)
        return cls(points, headings, radii * GROWING_MM, 100 + points[:, 2] + extent[2] / 2)

    def moved(self, rotation: np.ndarray, shift: np.ndarray) -> Self:
        return replace(self, points=self.points @ rotation.T + shift, headings=self.headings @ rotation.T)

    def narrowed(self, millimetres: float) -> Self:
        return replace(self, radii=(self.radii - millimetres).clip(THINNEST_MM))

    def with_aneurysm(self, near: np.ndarray, radius: float) -> Self:
        """With a ball on the side of a wide vessel near that place."""
        index = np.argmin(np.linalg.norm(self.points - near, axis=1) - 10 * self.radii)
        sideways = np.cross(self.headings[index], near - self.points[index] + 0.1)
        centre = self.points[index] + sideways / np.linalg.norm(sideways) * radius
        # Its blood lingers, and is dimmer.
        ball = (centre, self.headings[index], radius, self.paths[index] + 60)
        return type(self)(*(np.concatenate([rows, [one]]) for rows, one in zip(astuple(self), ball, strict=True)))

    def part(self, chosen: np.ndarray) -> Self:
        return type(self)(self.points[chosen], self.headings[chosen], self.radii[chosen], self.paths[chosen])
