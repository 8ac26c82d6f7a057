"""Which unlabelled scans are most worth a label."""

import numpy as np
from scipy.spatial.distance import cdist
from scipy.stats import rankdata

# Coverage is judged on an even sample of this many scans, so that time grows only with their number.
WITNESSES = 128
# A feature that varies less than this, such as one scanner's voxel size, tells nothing.
LEAST_SPREAD = 0.05
# One corrupt scan must not set the scale of every distance.
FARTHEST = 3.0


def coverage_gain(candidates: np.ndarray, covered: np.ndarray) -> np.ndarray:
    """Return how much nearer each candidate's label would bring the candidates to a labelled scan.

    With nothing `covered`, the most typical scan gains most. An outlier helps only itself, and gains little.
    """
    together = np.concatenate([candidates, covered])
    scaled = (together - np.median(together, 0)) / np.maximum(together.std(0), LEAST_SPREAD)
    scaled = scaled.clip(-FARTHEST, FARTHEST)
    count = len(candidates)
    witnesses = scaled[np.linspace(0, count - 1, min(count, WITNESSES)).astype(int)]
    distances = cdist(scaled, witnesses)
    nearest = distances[count:].min(0) if len(covered) else distances.max()
    gain: np.ndarray = (nearest - distances[:count]).clip(min=0).mean(1)
    return gain


def percentile_ranks(scores: np.ndarray) -> np.ndarray:
    """Return each score's place from 0 to 1, so that unlike scores can be added.

    One that is NaN stands in the middle.
    """
    places = (rankdata(scores, nan_policy="omit") - 0.5) / max(1, np.count_nonzero(~np.isnan(scores)))
    return np.nan_to_num(places, nan=0.5)


def worth_by(strategy: str, errors: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """Return what each scan's label is worth to a strategy, from the expected errors and the coverage gains."""
    typical = percentile_ranks(gains)
    return {"uncertainty": errors, "diversity": typical, "auto": (percentile_ranks(errors) + typical) / 2}[strategy]
