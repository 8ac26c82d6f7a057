"""Train the click network on simulated corrections of drafts of the pools' patients."""

import argparse
import sys
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import pools
from bench import Bench
from click_drafts import Draft, train_drafters, undrafted, write_drafts
from click_episodes import Episode, Lesson, blended, varied
from vessel_tumor.annotation.clicks.lesions import WEIGHTS
from vessel_tumor.annotation.clicks.network_inputs import CHANNELS, SCALARS
from vessel_tumor.learning.devices import mixed_precision
from vessel_tumor.learning.optimiser import Optimiser
from vessel_tumor.networks.click_unet import ClickUNet
from vessel_tumor.tasks import TUMOR

# In each batch: new clicks, and recent ones again, since making a lesson costs as much as learning it.
NEW, REPEATED, RECENT = 2, 4, 1000
RATE, WARM_UP, AVERAGING = 0.003, 60, 0.995
# The share of drafts that are blended with the starter's.
BLENDED = 0.4
# How often each kind of patient is drawn: with a model's draft, and as a case of a task that has no model.
DRAFTED = {pools.gliomas: 0.39, pools.low_grade: 0.46, pools.controls: 0.02}
UNDRAFTED = {pools.low_grade: 0.06, pools.after_surgery: 0.07}


def logits_of(network: ClickUNet, lessons: Sequence[Lesson], rng: np.random.Generator) -> list[torch.Tensor]:
    """The network's answers, each to its lesson mirrored and turned at random, and turned back."""
    flips = [np.flatnonzero(rng.random(3) < 0.5).tolist() for _ in lessons]
    # Thick slices are mostly axial.
    orders = [(rng.permutation(3) if rng.random() < 0.3 else np.r_[0, 1 + rng.permutation(2)]) for _ in lessons]
    turns = list(zip(lessons, flips, orders, strict=True))
    points = torch.stack([lesson.points.flip(flip).permute(*order, 3) for lesson, flip, order in turns])
    # The first three scalars are the voxel's sides.
    scalars = torch.stack([lesson.scalars[[*order, *range(3, SCALARS)]] for lesson, _, order in turns])
    with mixed_precision(torch.device("cpu")):
        logits = network(points if torch.is_autocast_enabled("cpu") else points.float(), scalars).float()
    return [one.permute(*np.argsort(order)).flip(flip) for one, (_, flip, order) in zip(logits, turns, strict=True)]


def loss_of(logits: torch.Tensor, lesson: Lesson) -> torch.Tensor:
    """Cross-entropy weighted by what is at stake, so that even odds mean that a change is expected to gain nothing."""
    deep, tall, wide = lesson.to_scan
    on_scan = tall @ (torch.tensordot(deep, logits, 1) @ wide.T)
    gain = lesson.gain
    return functional.binary_cross_entropy_with_logits(on_scan, (gain > 0).float(), gain.abs(), reduction="sum")


def clicks_of(drafts: Sequence[Sequence[Path]], rng: np.random.Generator) -> Iterator[tuple[Episode, Lesson]]:
    """One annotator's clicks on draft after draft. `drafts` holds those of each kind of patient."""
    while True:
        paths = drafts[rng.choice(len(drafts), p=[*DRAFTED.values(), *UNDRAFTED.values()])]
        path = paths[rng.integers(len(paths))]
        draft, starters = Draft.load(path), Draft.load(path.with_suffix("").with_suffix(".0.pt"))
        # A spoiled scan may be cropped otherwise.
        is_alike = draft.task is TUMOR and draft.evidence.prepared.box == starters.evidence.prepared.box
        if is_alike and rng.random() < BLENDED:
            draft = blended(draft, starters, rng.uniform(0.2, 0.7))
        episode = Episode(varied(draft, rng), rng)
        while lesson := episode.next_lesson():
            yield episode, lesson


def train(network: ClickUNet, drafts: Sequence[Sequence[Path]], rates: np.ndarray, output: Path) -> None:
    rng = np.random.default_rng(len(rates))
    optimiser = Optimiser(network, TUMOR.recipes["default"].optimisation)
    annotators = [clicks_of(drafts, rng) for _ in range(8 * NEW)]
    recent: deque[Lesson] = deque(maxlen=RECENT)
    average, losses = AveragedModel(network, multi_avg_fn=get_ema_multi_avg_fn(AVERAGING)), []
    for step, rate in enumerate(rates, 1):
        episodes, new = zip(
            *(next(annotators[(step * NEW + one) % len(annotators)]) for one in range(NEW)), strict=True
        )
        recent.extend(new)
        lessons = [*new, *(recent[index] for index in rng.integers(len(recent), size=REPEATED))]
        logits = logits_of(network, lessons, rng)
        each = torch.stack([*map(loss_of, logits, lessons)])
        # The logarithm keeps one click that goes badly wrong from throwing the weights.
        optimiser.descend((each / 8).log1p().mean(), rate)
        average.update_parameters(network)
        for episode, answer in zip(episodes, logits, strict=False):
            episode.answer(answer.detach().numpy())
        losses.append(each[:NEW].mean().item())
        if step % 250 == 0 or step == len(rates):
            print(f"Step {step}: loss {np.mean(losses[-250:]):.3f}", file=sys.stderr, flush=True)
            save_file({name: one.half().contiguous() for name, one in average.module.state_dict().items()}, output)


def kept_drafts(bench: Bench, folder: Path, left_out: Collection[str]) -> list[list[Path]]:
    """The files of each kind of draft. They are made first, unless the folder has them."""
    drafted, bare = ([kind(bench.data, "pool") for kind in kinds] for kinds in (DRAFTED, UNDRAFTED))
    if not (folder / "written").exists():
        versions = [bench.starter(TUMOR), *train_drafters(bench, drafted[:2])]
        write_drafts(bench.studies("click-drafts", [*chain(*drafted)]), versions, folder)
        (folder / "undrafted").mkdir(exist_ok=True)
        for patient in chain(*bare):
            undrafted(patient).save(folder / "undrafted" / f"{patient.id}.0.pt")
        (folder / "written").touch()
    return [
        [path for one in kind if one.id not in left_out for path in sorted(place.glob(f"{one.id}.*.pt"))]
        for place, kinds in ((folder, drafted), (folder / "undrafted", bare))
        for kind in kinds
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path(__file__).parent / "results", help="keeps 15 GB of drafts")
    parser.add_argument("--steps", type=int, default=24_000)
    parser.add_argument("--start-from", type=Path, help="weights to go on from")
    parser.add_argument("--validate", action="store_true", help="leave out the validation patients")
    parser.add_argument("--output", type=Path, default=WEIGHTS)
    args = parser.parse_args()
    drafts = kept_drafts(Bench(args.folder, 1), args.folder / "click-drafts", pools.VALIDATION if args.validate else ())
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    network = ClickUNet(CHANNELS, SCALARS).to(memory_format=torch.channels_last_3d)
    if args.start_from:
        network.load_state_dict(load_file(args.start_from))
    rates = np.interp(np.arange(args.steps), [0, WARM_UP, args.steps / 3, args.steps], [0, RATE, RATE, 0])
    train(network, drafts, rates, args.output)


if __name__ == "__main__":
    main()
