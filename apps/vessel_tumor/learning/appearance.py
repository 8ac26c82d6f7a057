"""How a model's training scans looked, and in what another scan differs. No figure depends on the intensity scale."""

import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import combinations

import numpy as np

from vessel_tumor.imaging.scan import Scan, subsample
from vessel_tumor.recipes import MICROSCOPY_MM, Appearance
from vessel_tumor.tasks import Task

# By "<aspect> <detail> <sequence> [<sequence>]". Cards store these names, so a changed figure needs a new one.
Traits = dict[str, float]
PERCENTILES = (2, 10, 90, 98, 99.7)
GRAIN_MM = 2.0
# Times the brain's brightness. Inflow that is brighter still is no harder to find.
BRIGHT_ENOUGH = 2.0
GLARING = 1.5
# How much each figure varies between ordinary scans: its standard deviation on the glioma pool. Those of `peaks`
# and `glare` were chosen to part the two labelled angiograms, and crops of them, from T1 scans.
USUAL_SPREAD = {
    "contrast 2": 0.25,
    "contrast 10": 0.14,
    "contrast 90": 0.14,
    "contrast 98": 0.28,
    "contrast 99.7": 0.31,
    "grain near": 0.06,
    "peaks middle": 0.06,
    "glare tissue": 0.02,
    "agreement tissue": 0.23,
    "agreement bright": 0.17,
}


def traits_of(task: Task, scan: Scan) -> Traits:
    tissue = subsample(scan.tissue)
    tissue = tissue | (not tissue.any())
    traits, levels, not_fluid = {}, {}, {}
    for name, channel in zip(task.sequences, scan.channels, strict=True):
        if name in scan.missing:
            continue
        sample = subsample(channel)[tissue].astype(np.float32)
        # Sorting takes less time than it saves.
        ordered = np.sort(sample)
        low, median, high = np.percentile(ordered, [16, 50, 84]).tolist()
        spread = (high - low) / 2 or float(sample.std()) or 1.0
        bulk = median - 3 * spread, median + 3 * spread
        levels[name] = sample.clip(*bulk)
        not_fluid[name] = levels[name] > np.percentile(ordered.clip(*bulk), 30)
        for share, level in zip(PERCENTILES, np.percentile(ordered, PERCENTILES), strict=True):
            traits[f"contrast {share} {name}"] = math.asinh((level - median) / spread)
        traits[f"grain near {name}"] = max(_likeness_to_neighbours(channel, scan, bulk))
        if name == "tof" and scan.grid.spacing.min() > MICROSCOPY_MM:
            traits |= {f"{trait} {name}": value for trait, value in _inflow(channel, sample).items()}
    for one, other in combinations(levels, 2):
        traits[f"agreement tissue {one} {other}"] = _correlation(levels[one], levels[other])
        # Without the fluid, which is dark in both, a FLAIR differs from a T1.
        bright = not_fluid[one] & not_fluid[other]
        traits[f"agreement bright {one} {other}"] = _correlation(levels[one][bright], levels[other][bright])
    return {name: round(value, 3) for name, value in traits.items()}


def _likeness_to_neighbours(channel: np.ndarray, scan: Scan, bulk: tuple[float, float]) -> Iterator[float]:
    """Yield the correlation of nearby voxels along each axis. Anatomy is near 1, and noise near 0."""
    for axis, size in enumerate(scan.grid.spacing):
        step = max(1, round(GRAIN_MM / size)) if scan.grid.measured and size > MICROSCOPY_MM else 2
        here, there = ((*[slice(None)] * axis, part) for part in (slice(None, -step), slice(step, None)))
        both = subsample(scan.tissue[here]) & subsample(scan.tissue[there])
        yield _correlation(*(subsample(channel[part])[both].astype(np.float32).clip(*bulk) for part in (here, there)))


def _inflow(channel: np.ndarray, tissue: np.ndarray) -> Traits:
    """Measure how far the brightest voxels in the head's middle stand out, and how much else is bright."""
    middle = subsample(channel[tuple(slice(size // 4, size - size // 4) for size in channel.shape)])
    brain, brightest = np.percentile(middle.astype(np.float32), [75, 99.9])
    return {
        "peaks middle": math.log(min(brightest / brain, BRIGHT_ENOUGH) if brain > 0 else BRIGHT_ENOUGH),
        "glare tissue": float(np.mean(tissue > GLARING * brain)),
    }


def _correlation(one: np.ndarray, other: np.ndarray) -> float:
    return float(np.corrcoef(one, other)[0, 1]) if one.size > 1 and np.ptp(one) and np.ptp(other) else 0.0


def appearance_of(scans: Iterable[Traits], inherited: Appearance | None = None) -> Appearance:
    """Return each trait's range over the scans, widened by the range `inherited` from the parent version."""
    values: dict[str, list[float]] = {}
    for traits in scans:
        for name, value in traits.items():
            values.setdefault(name, []).append(value)
    ranges = dict(inherited or {})
    for name, own in values.items():
        low, high, count = ranges.get(name, (math.inf, -math.inf, 0))
        ranges[name] = min(low, *own), max(high, *own), max(count, len(own))
    return ranges


def oddities(traits: Mapping[str, float], appearance: Appearance) -> list[tuple[str, list[str]]]:
    """Return the aspects, each with its sequences, that lie well outside the training scans' range.

    The oddest is first.
    """
    found = []
    for name in traits.keys() & appearance.keys():
        (low, high, count), (aspect, detail, *sequences) = appearance[name], name.split()
        # The range of a few scans says little of the next one.
        margin = USUAL_SPREAD[f"{aspect} {detail}"] * (0.7 + 4 / math.sqrt(count))
        if (excess := max(low - traits[name], traits[name] - high) / margin) > 1:
            found.append((-excess, aspect, sequences))
    return [(aspect, sequences) for _, aspect, sequences in sorted(found)]
