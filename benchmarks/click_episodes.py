"""Simulated corrections of drafts, each click of which is one example for the click network."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch.nn import functional

from click_drafts import OWN, Draft
from clicker import next_click
from vessel_tumor.annotation.clicks.gestures import Gesture, apply_per_axis, box_round
from vessel_tumor.annotation.clicks.lattice import Lattice
from vessel_tumor.annotation.clicks.lesions import likely_change
from vessel_tumor.annotation.clicks.network_inputs import DISTANCE_MM, membership, movable, network_inputs
from vessel_tumor.imaging.labels import is_outline
from vessel_tumor.imaging.masks import bounding_box
from vessel_tumor.learning.evidence import CERTAIN, Evidence
from vessel_tumor.tasks import TUMOR

CLICKS = 6
# Voxels finer than this are taken at every second one, to choose a click and to score the answer.
FINE_MM = 1.3
# The shares of corrections of a draft with either kind of added fault, of an empty mask, and of a team's own task.
MISJUDGED, BLUNDERED, EMPTY, OWN_TASK = 0.2, 0.2, 0.03, 0.12
# The sequences that show the whole tumour, and those that show its core, the best first.
SHOWN_BY = (("flair", "t2"), ("t1c",))


@dataclass(frozen=True)
class Lesson:
    # (z, y, x, channel) on the lattice.
    points: torch.Tensor
    scalars: torch.Tensor
    # What changing each of some voxels would gain, and the matrices that lead to those from the lattice.
    gain: torch.Tensor
    to_scan: list[torch.Tensor]


def blended(draft: Draft, other: Draft, share: float) -> Draft:
    """The draft of a model between two. Between a weak one and one that learned the patient lies a good one."""
    beliefs = np.zeros_like(draft.evidence.beliefs[: len(other.evidence.beliefs)])
    box = (slice(len(beliefs)), *bounding_box((draft.evidence.beliefs[0] | other.evidence.beliefs[0]) > 3, 0))
    own, theirs = ((torch.from_numpy(one.evidence.beliefs[box]) / CERTAIN).logit(0.002) for one in (draft, other))
    beliefs[box] = np.minimum.accumulate((own.lerp(theirs, share).sigmoid() * CERTAIN).round().byte().numpy())
    return _believing(draft, beliefs)


def misjudged(draft: Draft, rng: np.random.Generator) -> Draft:
    """The draft of a model with other faults: its odds are off by a smooth random field."""
    beliefs = draft.evidence.beliefs.copy()
    box = (slice(None), *bounding_box(beliefs[0] > CERTAIN / 8, 4))
    spread, count = rng.uniform(0.8, 2.6), rng.integers(4, 9)
    knots = rng.normal(0, spread, (1, len(beliefs), count, count, count))
    knots += rng.normal(-spread / 4, spread / 3, (1, len(beliefs), 1, 1, 1))
    shift = functional.interpolate(torch.from_numpy(knots).float(), beliefs[box].shape[1:], mode="trilinear")[0]
    changed = ((torch.from_numpy(beliefs[box]) / CERTAIN).clamp(0.001, 0.99).logit() + shift).sigmoid()
    beliefs[box] = np.minimum.accumulate((changed * CERTAIN).round().byte().numpy())
    return _believing(draft, beliefs)


def blundered(draft: Draft, rng: np.random.Generator) -> Draft:
    """The draft of a model that is sure and wrong: a part of a region is missing, or it has a false bulge or piece."""
    beliefs, spacing = draft.evidence.beliefs.copy(), draft.evidence.prepared.spacing
    for _ in range(rng.integers(1, 3)):
        region = rng.integers(len(beliefs)) if rng.random() < 0.5 else 0
        if not len(marked := np.argwhere(beliefs[region, ::2, ::2, ::2] > CERTAIN / 2)):
            continue
        is_missing, radii = rng.random() < 0.55, rng.uniform(6, 22) * rng.uniform(0.7, 1.3, 3) / spacing
        furthest = max(rng.choice(marked, 6), key=lambda voxel: np.linalg.norm(voxel - marked.mean(axis=0)))
        centre = 2 * furthest + (0 if is_missing else rng.normal(0, 0.7, 3) * radii)
        centre = np.clip(centre, 0, np.array(beliefs.shape[1:]) - 1).astype(int)
        box = box_round(centre[None], radii.astype(int) + 2, beliefs.shape[1:])
        offsets = [(axis - middle) / radius for axis, middle, radius in zip(np.ogrid[box], centre, radii, strict=True)]
        blob = np.clip((1 - np.sqrt(sum(one**2 for one in offsets))) * radii.mean() / 2 + 0.5, 0, 1)
        if is_missing:
            beliefs[region:, *box] = beliefs[region:, *box] * (1 - blob)
        else:
            beliefs[: region + 1, *box] = np.maximum(beliefs[: region + 1, *box], CERTAIN * blob)
    return _believing(draft, beliefs)


def _believing(draft: Draft, beliefs: np.ndarray) -> Draft:
    labels, prepared = np.zeros_like(draft.labels), draft.evidence.prepared
    values = [*TUMOR.outline.values()] if is_outline(TUMOR, draft.truth) else map(TUMOR.shell_value, TUMOR.regions)
    for belief, value, threshold in zip(beliefs, values, (0.3, 0.5, 0.5), strict=False):
        prepared.paint(labels.T, belief.astype(np.float32), threshold * CERTAIN, value)
    return replace(draft, evidence=replace(draft.evidence, beliefs=beliefs), labels=labels)


def as_own_task(draft: Draft, rng: np.random.Generator) -> Draft:
    """One region as the only class of another task. Most of these have no model, and start from nothing.

    It has some of the sequences, in any order. One of them shows the region, as in any task that a team can label.
    """
    prepared = draft.evidence.prepared
    region = 0 if is_outline(TUMOR, draft.truth) else rng.integers(len(draft.evidence.beliefs))
    present = np.flatnonzero(prepared.voxels[:, ::8, ::8, ::8].any(axis=(1, 2, 3)))
    showing = next(index for index in map(TUMOR.sequences.index, SHOWN_BY[min(region, 1)]) if index in present)
    kept = rng.permutation(np.union1d(showing, rng.permutation(present)[: rng.choice([0, 0, 1, 2, 4])]))
    inside = membership(TUMOR)[:, region].astype(np.uint8)
    has_model = rng.random() < 0.3
    beliefs = draft.evidence.beliefs[region : region + has_model]
    evidence = Evidence(replace(prepared, image=prepared.voxels[kept]), beliefs, draft.evidence.grid)
    labels = inside[draft.labels] if has_model else np.zeros_like(draft.labels)
    return Draft(OWN, evidence, labels, inside[draft.truth])


def varied(draft: Draft, rng: np.random.Generator) -> Draft:
    if draft.task is OWN:
        return draft
    if draft.truth.any() and (fault := rng.random()) < MISJUDGED + BLUNDERED:
        draft = misjudged(draft, rng) if fault < MISJUDGED else blundered(draft, rng)
    if rng.random() < OWN_TASK:
        return as_own_task(draft, rng)
    return replace(draft, labels=np.zeros_like(draft.labels)) if rng.random() < EMPTY else draft


def casual_click(mask: np.ndarray, truth: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A voxel in any error: of a few, the one with the most of its error round it."""
    wrong = np.flatnonzero(mask != truth)

    def thickness(voxel: np.ndarray) -> int:
        box = box_round(voxel[None], 2, mask.shape)
        return np.count_nonzero((truth[box] == truth[tuple(voxel)]) & (mask[box] != truth[box]))

    return max(np.transpose(np.unravel_index(rng.choice(wrong, 8), mask.shape)), key=thickness)


def stroke(click: np.ndarray, mask: np.ndarray, truth: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A straight line through the click within one slice, which stops where its error does."""
    angle, voxels = rng.uniform(0, np.pi), [click]
    direction = np.insert([np.cos(angle), np.sin(angle)], rng.integers(3), 0)
    for sign in (1, -1):
        for step in range(1, rng.integers(4, 20)):
            voxel = np.rint(click + sign * step * direction).astype(int).clip(0, np.array(mask.shape) - 1)
            if any(one[tuple(voxel)] != one[tuple(click)] for one in (mask, truth)):
                break
            voxels.append(voxel)
    return np.array(voxels)


class Episode:
    """One annotator's correction of one draft, on a scan whose size and contrast are changed at random."""

    def __init__(self, draft: Draft, rng: np.random.Generator) -> None:
        self._draft, self._rng, self._mask = draft, rng, draft.labels.copy()
        self._seeds: dict[int, np.ndarray] = {}
        self._left = CLICKS
        self._zoom = np.exp(rng.normal(0, 0.15) + rng.normal(0, 0.07, 3))
        self._steps = np.where(draft.evidence.grid.spacing[::-1] < FINE_MM, 2, 1)
        if draft.task is OWN:
            # Most lesions are smaller than a glioma.
            self._zoom *= rng.uniform(0.6, 1)
        self._contrasts = self._random_contrasts()
        self._gains = self._gain_table()

    def _random_contrasts(self) -> np.ndarray:
        rng, count = self._rng, len(self._draft.evidence.prepared.voxels)
        gains = np.exp(rng.normal(0, 0.2, count))
        # In a scan with little else in it, a lesion stands out several times as far.
        gains *= rng.uniform(1, 3) if rng.random() < 0.12 else 1
        if self._draft.task is OWN:
            gains *= rng.choice([1, -1], count, p=[0.7, 0.3])
        return gains.astype(np.float32)[:, None, None, None]

    def _gain_table(self) -> np.ndarray:
        """[wanted, present, true]: about what the change of each ml adds to the regions' Dice."""
        draft, inside = self._draft, membership(self._draft.task).astype(int)
        counts = sum(
            np.bincount(one[::2, ::2, ::2].ravel(), minlength=len(inside)) for one in (self._mask, draft.truth)
        )
        # The constant keeps a tiny region from outweighing all the others.
        volumes = counts @ inside * 8 * draft.evidence.grid.voxel_ml + 6
        change = inside[:, None, None] - inside[None, :, None]
        return (change * np.where(inside, 1.1, -0.9) / volumes).sum(axis=-1).astype(np.float32)

    def _next_gesture(self) -> Gesture | None:
        rng, start = self._rng, self._rng.integers(self._steps)
        sparse = tuple(slice(first, None, step) for first, step in zip(start, self._steps, strict=True))
        mask, truth = np.ascontiguousarray(self._mask[sparse]), np.ascontiguousarray(self._draft.truth[sparse])
        if not self._left or np.array_equal(mask, truth):
            return None
        self._left -= 1
        if rng.random() < 0.3:
            click = casual_click(mask, truth, rng)
        else:
            click = np.array(next_click(mask, truth, self._draft.evidence.grid.spacing[::-1] * self._steps)[1])
        click = click * self._steps + start
        voxels = stroke(click, self._mask, self._draft.truth, rng) if rng.random() < 0.07 else click[None]
        return Gesture(int(self._draft.truth[tuple(click)]), int(self._mask[tuple(click)]), voxels)

    def next_lesson(self) -> Lesson | None:
        """Make the next gesture. None when the annotator has finished."""
        if not (gesture := self._next_gesture()):
            return None
        draft, evidence, seeds = self._draft, self._draft.evidence, self._seeds
        lattice = Lattice.round(gesture.voxels, evidence.grid)
        lattice = replace(lattice, size=lattice.size * self._zoom)
        self._gesture, self._lattice = gesture, lattice
        # OHIF sends each click alone.
        if self._rng.random() < 0.08:
            seeds.clear()
        seeds[gesture.wanted] = np.concatenate([seeds.get(gesture.wanted, gesture.voxels[:0]), gesture.voxels])
        image = self._contrasts * lattice.sample(evidence, evidence.prepared.voxels)
        channels, scalars = network_inputs(draft.task, evidence, self._mask, gesture, seeds, lattice, image)
        sparse = tuple(
            slice(side.start + self._rng.integers(step), side.stop, step)
            for side, step in zip(lattice.box, self._steps, strict=True)
        )
        table = self._gains[gesture.wanted] * movable(draft.task, gesture)[:, None]
        gain = table.take(self._mask[sparse] * np.uint8(len(table)) + draft.truth[sparse])
        to_scan = lattice.to_scan(sparse)
        gain *= apply_per_axis(1 / (1 + (DISTANCE_MM / 35) ** 2), to_scan)
        gain *= evidence.grid.voxel_ml * self._steps.prod()
        # Between counting each click alike and counting it by what is at stake.
        gain /= (gain.clip(0).sum() / 0.03 + 0.05) ** 0.6 * 0.03
        points = torch.from_numpy(channels).bfloat16().movedim(0, -1).contiguous()
        return Lesson(points, torch.from_numpy(scalars), torch.from_numpy(gain), [*map(torch.from_numpy, to_scan)])

    def answer(self, logits: np.ndarray) -> None:
        """Change the mask as the network answered the last lesson."""
        patch = likely_change(self._draft.task, self._mask, self._gesture, self._lattice, logits)
        self._mask[tuple(patch.joined_to(self._gesture.voxels).T)] = self._gesture.wanted
