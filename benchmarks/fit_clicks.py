"""Fit the network that judges how far a click on a glioma's mask reaches, on simulated clicks and strokes."""

import argparse
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import save_file
from torch import nn
from torch.nn import functional

from clicker import next_click
from vessel_tumor.annotation.clicks.correction import apply_gestures
from vessel_tumor.annotation.clicks.gestures import Gesture, Patch, Seeds, box_round, corner
from vessel_tumor.annotation.clicks.lesion_cues import Surroundings, movable, ranks
from vessel_tumor.annotation.clicks.lesions import JUDGES, LesionProposer, ReachNetwork
from vessel_tumor.inference.segment import model_of
from vessel_tumor.learning.evidence import CERTAIN, Evidence
from vessel_tumor.learning.metrics import as_outline
from vessel_tumor.learning.prepare import bounding_box
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import TUMOR
from vessel_tumor.training.examples import labelled_cases, read_example

CLICKS = 6
POINTS = 500
WIDTH = 32
STEPS = 3000
BATCH = 512
CUE_NOISE = 0.3


@dataclass(frozen=True)
class Draft:
    evidence: Evidence
    labels: np.ndarray
    truth: np.ndarray


# (point, cue), and what changing each point would gain.
Lesson = tuple[np.ndarray, np.ndarray]


def misjudged(draft: Draft, rng: np.random.Generator, spread: float) -> Draft:
    """The draft of a model with other faults: its odds are off by a smooth random field."""
    beliefs = torch.from_numpy(draft.evidence.beliefs) / CERTAIN
    box = (slice(None), *bounding_box(draft.evidence.beliefs[0] > 0, 0))
    knots = rng.normal(0, spread, (1, 3, 5, 5, 5)) + rng.normal(-spread / 3, spread / 2, (1, 3, 1, 1, 1))
    shift = functional.interpolate(torch.from_numpy(knots).float(), beliefs[box].shape[1:], mode="trilinear")[0]
    before = beliefs[box].clamp(max=0.99)
    weighted = before * shift.exp()
    beliefs[box] = weighted / (weighted + 1 - before)
    for index in range(1, len(beliefs)):
        torch.minimum(beliefs[index], beliefs[index - 1], out=beliefs[index])
    labels, prepared = np.zeros_like(draft.labels), draft.evidence.prepared
    thresholds = (TUMOR.recipes["default"].outline, 0.5, 0.5)
    for belief, region, threshold in zip(beliefs, TUMOR.regions, thresholds, strict=True):
        prepared.paint(labels, belief, threshold, TUMOR.shell_value(region))
    return Draft(Evidence.of(prepared, beliefs, draft.evidence.grid), labels, draft.truth)


def with_less(draft: Draft, rng: np.random.Generator) -> Draft:
    """Without a sequence or two. Without contrast T1, the mask is an outline."""
    lacking = [("t1c",), ("t1c", "t1", "t2"), ("t1c", "flair"), ("flair",), ("t1", "t2")][rng.integers(5)]
    image = draft.evidence.prepared.image.clone()
    image[[TUMOR.sequences.index(name) for name in lacking]] = 0
    evidence = replace(draft.evidence, prepared=replace(draft.evidence.prepared, image=image))
    if TUMOR.parts_need not in lacking:
        return replace(draft, evidence=evidence)
    return Draft(evidence, as_outline(TUMOR, draft.labels), as_outline(TUMOR, draft.truth))


def gains(draft: Draft) -> np.ndarray:
    """[present, new, true]: about what one voxel's change adds to the regions' Dice, in units of 0.00001."""
    rank = ranks(TUMOR)
    counts = sum(np.bincount(mask.T[mask.T > 0], minlength=len(rank)) for mask in (draft.labels, draft.truth))
    table = np.zeros((len(rank),) * 3)
    for region in range(len(TUMOR.regions)):
        inside = (rank > region).astype(int)
        # The constant keeps a tiny region from outweighing all the others.
        table += (inside[:, None] - inside[:, None, None]) * np.where(inside, 1.1, -0.9) / (counts @ inside + 6000)
    return table * 1e5


def off_centre(click: Sequence[int], error: np.ndarray, rng: np.random.Generator, radius: int) -> np.ndarray:
    box = box_round(np.array([click]), radius, error.shape)
    near = np.argwhere(error[box]) + corner(box)
    return rng.choice(near[np.linalg.norm(near - click, axis=1) <= radius])


def stroke(click: Sequence[int], right: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A straight line through the click within one slice, which stops where its class does."""
    angle, voxels = rng.uniform(0, np.pi), [np.array(click)]
    direction = np.insert([np.cos(angle), np.sin(angle)], rng.integers(3), 0)
    for sign in (1, -1):
        for step in range(1, rng.integers(4, 25)):
            voxel = np.rint(click + sign * step * direction).astype(int).clip(0, np.array(right.shape) - 1)
            if not right[tuple(voxel)]:
                break
            voxels.append(voxel)
    return np.array(voxels)


class Annotator:
    """Corrects one draft. With no judge, each gesture mends the error near it."""

    def __init__(self, draft: Draft, judge: ReachNetwork | None) -> None:
        self.draft, self.judge, self.mask = draft, judge, draft.labels
        self.seeds: dict[int, np.ndarray] = {}

    def mark(
        self, rng: np.random.Generator, astray: int = 0, *, scribble: bool = False
    ) -> list[tuple[Surroundings, Seeds]]:
        """Add one gesture, at most `astray` voxels off the deepest point. Gives what the judge was shown."""
        evidence, labels, truth = self.draft.evidence, self.draft.labels, self.draft.truth
        if not (chosen := next_click(self.mask, truth, evidence.grid.spacing)):
            return []
        value, click = chosen
        if astray:
            click = off_centre(click, (self.mask != truth) & (truth == value), rng, astray)
        voxels = stroke(click, truth == value, rng) if scribble else np.array([click])
        self.seeds[value] = np.concatenate([self.seeds.get(value, voxels[:0]), voxels])
        proposer, shown = LesionProposer(TUMOR, self.judge, evidence, labels.T), []

        def propose(gesture: Gesture, seeds: Seeds) -> Patch:
            shown.append((proposer.surroundings(gesture), seeds))
            if self.judge:
                return proposer(gesture, seeds)
            box = gesture.box(10, labels.T.shape)
            return Patch(box, (truth.T[box] == gesture.wanted) & (labels.T[box] != gesture.wanted))

        self.mask = apply_gestures(TUMOR, propose, evidence.grid, labels, self.seeds)
        return shown


def lessons(draft: Draft, judge: ReachNetwork | None, rng: np.random.Generator) -> Iterator[Lesson]:
    annotator, table = Annotator(draft, judge), gains(draft)
    for _ in range(CLICKS):
        shown = annotator.mark(rng, astray=4 * (rng.random() < 0.25), scribble=rng.random() < 0.08)
        for around, seeds in shown:
            wanted = around.gesture.wanted
            present, true = (around.lattice.nearest(mask.T)[around.judged] for mask in (draft.labels, draft.truth))
            # Points that cannot change still shape the edge, through interpolation.
            settled = np.where(movable(TUMOR, around.gesture)[true], -0.2, 0.2)
            gain = np.where(movable(TUMOR, around.gesture)[present], table[present, wanted, true], settled)
            share = np.sqrt(np.abs(gain)) * np.where(gain > 0, 2, 1) / (1 + (around.distance / 12) ** 2)
            share = np.minimum(1, share * POINTS / share.sum())
            drawn = rng.random(len(share)) < share
            cues = around.cues(draft.labels.T, seeds)[:, drawn].T
            gain = gain[drawn] / share[drawn]
            # Halfway between counting each gesture alike and counting it by what is at stake.
            gain /= np.sqrt(np.abs(gain).sum() * len(shown))
            yield np.hstack([cues, np.tile(around.shared, (len(cues), 1))]), gain.astype(np.float32)


def varied_lessons(draft: Draft, judge: ReachNetwork, rng: np.random.Generator) -> Iterator[Lesson]:
    mild = misjudged(draft, rng, 1.2)
    for variant in (draft, mild, misjudged(draft, rng, 3.0), with_less(mild, rng)):
        yield from lessons(variant, judge, rng)


def fitted(taught: Sequence[Lesson]) -> ReachNetwork:
    torch.manual_seed(0)
    cues, gain = (torch.from_numpy(np.concatenate(part)) for part in zip(*taught, strict=True))
    first, centre = nn.Linear(cues.shape[1], WIDTH), cues.mean(dim=0)
    network = nn.Sequential(first, nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 1))
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.2, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-2, total_steps=STEPS)
    for batch in torch.multinomial(gain.abs(), STEPS * BATCH, replacement=True).view(STEPS, BATCH):
        # Noise keeps it from telling the few patients apart.
        noisy = cues[batch] - centre + CUE_NOISE * torch.randn(BATCH, len(centre))
        optimiser.zero_grad()
        functional.binary_cross_entropy_with_logits(network(noisy)[:, 0], (gain[batch] > 0).float()).backward()
        optimiser.step()
        schedule.step()
    network.requires_grad_(False)
    first.bias -= first.weight @ centre
    return ReachNetwork({name: tensor.numpy() for name, tensor in network.state_dict().items()})


def learned(drafts: Sequence[Draft]) -> ReachNetwork:
    """A first judge is fitted only so that the second sees the clicks that follow a judge's own mistakes."""
    rng = np.random.default_rng(0)
    first = fitted([lesson for draft in drafts for lesson in lessons(draft, None, rng)])
    return fitted([lesson for draft in drafts for lesson in varied_lessons(draft, first, rng)])


def unseen_drafts(studies: Path, workspaces: Sequence[Path]) -> Iterator[Draft]:
    versions = [Workspace(folder, starters=None).versions.get(TUMOR, "latest") for folder in workspaces]
    with tempfile.TemporaryDirectory() as scratch:
        workspace = Workspace(studies, Path(scratch), starters=None)
        for case in labelled_cases(workspace, TUMOR):
            example = read_example(workspace, TUMOR, case)
            for version in versions:
                if not version.card.has_seen(example.digests):
                    prediction = model_of(version, torch.device("cpu")).segment(example.scan)
                    yield Draft(prediction.evidence, prediction.labels.voxels, np.asfortranarray(example.label.voxels))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", type=Path, help="labelled gliomas")
    parser.add_argument(
        "trained", type=Path, nargs="+", help="studies whose latest models draft what they have not seen"
    )
    parser.add_argument("--output", type=Path, default=JUDGES / f"{TUMOR.name}.safetensors")
    args = parser.parse_args()
    if not (drafts := list(unseen_drafts(args.studies, args.trained))):
        parser.error("These models have seen every labelled case.")
    save_file(dict(learned(drafts).weights), args.output)


if __name__ == "__main__":
    main()
