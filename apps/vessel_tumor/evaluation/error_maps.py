"""Where a mask and a label disagree, as a volume to open in a viewer and as a picture."""

from pathlib import Path

import numpy as np
from PIL import Image

from vessel_tumor.imaging.formats import write_volume
from vessel_tumor.imaging.formats.header import Notes
from vessel_tumor.imaging.geometry import Volume, resampled
from vessel_tumor.imaging.scan import is_absent, subsample
from vessel_tumor.store.cases.case import Case
from vessel_tumor.store.files import replacing
from vessel_tumor.tasks import Task
from vessel_tumor.training.examples import Example

OUTCOMES = {"agreed": 1, "missed": 2, "extra": 3, "wrong_class": 4}
# Green, blue, red and yellow, in shades that colour-blind readers can tell apart.
COLOURS = np.array([(0, 0, 0), (0, 158, 115), (0, 114, 255), (230, 60, 0), (240, 228, 66)])
PANEL_PIXELS = 400


def write_error_map(
    folder: Path, task: Task, case: Case, example: Example, predicted: np.ndarray, version: str
) -> None:
    """Write where a prediction and its label disagree, as a NIfTI volume and a PNG."""
    truth, grid = example.label.voxels, example.scan.grid
    outcome = np.zeros(truth.shape, np.uint8, order="F")
    outcome[truth > 0] = OUTCOMES["wrong_class"]
    outcome[(truth > 0) & (predicted == truth)] = OUTCOMES["agreed"]
    outcome[(truth > 0) & (predicted == 0)] = OUTCOMES["missed"]
    outcome[(truth == 0) & (predicted > 0)] = OUTCOMES["extra"]
    with replacing(folder / f"{case.id}_errors.nii.gz") as path:
        # Marked as a model's work, so that it can never pass for a label.
        on_case_grid = resampled(Volume(outcome, grid), case.grids[case.reference], labels=True)
        write_volume(path, on_case_grid, Notes(labels=OUTCOMES, model_version=version))
    projected = task.measures == "centrelines"
    channels = [channel for channel in example.scan.channels if not is_absent(channel)]
    rows = [
        np.hstack([_panel(channel, outcome, axis, grid.spacing, projected=projected) for axis in (2, 1, 0)])
        for channel in channels[:2]
    ]
    with replacing(folder / f"{case.id}_errors.png") as path:
        Image.fromarray(np.vstack(rows)).save(path)


def _panel(scan: np.ndarray, outcome: np.ndarray, axis: int, spacing: np.ndarray, *, projected: bool) -> np.ndarray:
    """Draw the slice with the most errors. Vessels are seen through the whole scan instead."""
    across = tuple(other for other in range(3) if other != axis)
    if projected:
        counts = np.stack([np.count_nonzero(outcome == value, axis=axis) for value in OUTCOMES.values()])
        grey = scan.max(axis)
        marks = (counts.argmax(0) + 1) * counts.any(0)
    else:
        errors = np.count_nonzero(outcome > OUTCOMES["agreed"], axis=across)
        index = (errors if errors.any() else np.count_nonzero(outcome, axis=across)).argmax()
        grey, marks = scan.take(index, axis), outcome.take(index, axis)
    dark, bright = np.percentile(grey if projected else subsample(scan), [1, 99.9])
    shades = 255 * ((grey - dark) / (bright - dark or 1)).clip(0, 1)[..., None]
    strength = 1.0 if projected else 0.45
    unmarked = shades * 0.5 if projected else shades
    coloured = np.where(marks[..., None] > 0, shades + strength * (COLOURS[marks] - shades), unmarked)
    extent = grey.shape * spacing[list(across)]
    width, height = (max(1, round(side)) for side in extent * PANEL_PIXELS / extent.max())
    picture = Image.fromarray(np.rot90(coloured).astype(np.uint8)).resize((width, height), Image.Resampling.NEAREST)
    panel = Image.new("RGB", (PANEL_PIXELS, PANEL_PIXELS))
    panel.paste(picture, ((PANEL_PIXELS - width) // 2, (PANEL_PIXELS - height) // 2))
    return np.asarray(panel)
