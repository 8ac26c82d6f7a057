"""Finding the brain in a head, with deepbet.

Only the first of deepbet's two networks runs. On working voxels it gives nearly the second's mask in a fifth of the
time. It was trained on T1 of healthy adults, so several views vote, and must agree.
"""

import itertools
import warnings
from collections.abc import Mapping
from functools import cache

import numpy as np
import torch
from deepbet.utils import DATA_PATH, load_model, normalize
from scipy import ndimage
from torch.nn import functional

from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.names import titles
from vessel_tumor.preprocessing.registration import BODY_LEVEL, WORKING_MM, cranium_of
from vessel_tumor.preprocessing.skull import fill_holes

# In working voxels: a usual T1's field of view. A thin stack is padded to it, not stretched.
WINDOW = (96, 120, 120)
ABOVE_CROWN = 10
NETWORK_SHAPE = (128, 128, 128)
# In T2, beside the brain's median. Fat, CSF and lesions are brighter.
BRIGHTEST_BRAIN = 1.3
LEAST_AGREEMENT = 0.85
# T2 gives the loosest mask, so it counts only where no other sequence reaches.
T2_VOTE = 0.01
# Of the cranium's volume, scalp and sinuses included.
LEAST_BRAIN_SHARE = 0.25


@cache
def _network() -> torch.nn.Module:
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        # On a lone volume, torch would otherwise choose convolutions that are three times slower.
        return torch.jit.optimize_for_inference(load_model(f"{DATA_PATH}/models/bbox_model.pt", no_gpu=True))


def _probability(head: np.ndarray) -> np.ndarray:
    with torch.inference_mode():
        voxels = functional.interpolate(torch.from_numpy(head.copy())[None, None], NETWORK_SHAPE, mode="trilinear")
        found = _network()(normalize(voxels, 0.0, float(np.percentile(head[head > 0], 99))))[:, 1:]
        return functional.interpolate(found, head.shape, mode="trilinear")[0, 0].numpy()


def _largest_piece(mask: np.ndarray) -> np.ndarray:
    pieces = ndimage.label(mask)[0]
    return mask & (pieces == np.bincount(pieces[mask], minlength=1).argmax())


def _window(cranium: np.ndarray) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
    """Return where the window and the grid meet, in the voxels of each."""
    (box,) = ndimage.find_objects(cranium.view(np.uint8))
    start = np.array([side.start + side.stop for side in box]) // 2 - np.array(WINDOW) // 2
    if box[2].start:
        start[2] = min(start[2], box[2].stop + ABOVE_CROWN - WINDOW[2])
    low, high = start.clip(0), np.minimum(start + WINDOW, cranium.shape)
    return tuple(map(slice, low - start, high - start)), tuple(map(slice, low, high))


def _darken_fluid(t2: np.ndarray, cranium: np.ndarray) -> np.ndarray:
    """Make a T2 more like T1: the further a voxel's brightness exceeds the brain's, the darker it becomes."""
    tissue = cranium & (t2 > BODY_LEVEL)
    deep = tissue & ndimage.minimum_filter(cranium, (15, 15, 1))
    ceiling = BRIGHTEST_BRAIN * np.median(t2[deep if deep.any() else tissue])
    return np.where(t2 > ceiling, np.maximum(1.8 * ceiling - 0.8 * t2, 0.3 * ceiling), t2)


def extract_brain(heads: Mapping[str, np.ndarray], largest_ml: float) -> np.ndarray:
    """Return the brain's mask from registered sequences on one working grid, each NaN where it shows nothing."""
    covered = {name: np.isfinite(head) for name, head in heads.items()}
    heads = {name: np.nan_to_num(head) for name, head in heads.items()}
    cranium = cranium_of(_largest_piece(fill_holes(np.maximum.reduce(list(heads.values())) > BODY_LEVEL)))
    in_window, in_grid = _window(cranium)

    def predict(head: np.ndarray, mirror: int = 1) -> np.ndarray:
        window = np.zeros(WINDOW, np.float32)
        window[in_window] = head[in_grid]
        probability = np.zeros(head.shape, np.float32)
        probability[in_grid] = _probability(window[::mirror])[::mirror][in_window]
        return probability

    # In plain T2 the network takes in bone, but it misses no cyst.
    loose = predict(heads["t2"]) if "t2" in heads else None
    views = []
    # A lone sequence gets a second opinion from its mirror image.
    mirrors = (1, -1) if len(heads) == 1 else (1,)
    for (name, head), mirror in itertools.product(heads.items(), mirrors):
        if name == "t2" and loose is not None:
            view = np.minimum(predict(_darken_fluid(head, cranium), mirror), loose)
        else:
            view = predict(head, mirror)
        views.append((name, np.where(covered[name], view, np.nan)))
    trusted = [(name, one) for name, one in views if any(one is not other and _agree(one, other) for _, other in views)]
    brain = np.zeros(cranium.shape, bool)
    if trusted:
        votes = [(view - 0.5) * (T2_VOTE if name == "t2" else 1) for name, view in trusted]
        brain = np.nansum(votes, axis=0) > 0
        # A dark lesion at the surface looks like the outside, so whatever one view has well within the brain stays.
        for _, view in trusted:
            brain |= ndimage.binary_erosion(view > 0.5, iterations=2)
        if loose is not None:
            brain |= ndimage.binary_erosion(loose > 0.5, iterations=3)
    brain = fill_holes(_largest_piece(brain))
    if not LEAST_BRAIN_SHARE * cranium.sum() <= brain.sum() <= largest_ml * 1000 / WORKING_MM**3:
        raise Refusal(
            f"The brain could not be found in {titles(list(heads))}. Check that it shows a head and that its header "
            "gives the right orientation, or remove the skull with another tool."
        )
    return brain


def _agree(first: np.ndarray, second: np.ndarray) -> bool:
    both = np.isfinite(first + second)
    one, other = first[both] > 0.5, second[both] > 0.5
    return bool(2 * np.sum(one & other) > LEAST_AGREEMENT * (one.sum() + other.sum()))
