"""Telling a client which of its inference options had no effect."""

from collections.abc import Iterable, Mapping
from typing import Any

from vessel_tumor.imaging.checked import MARKS
from vessel_tumor.store.task_files import Tasks

# What clients send by themselves, whatever the model takes.
ANY_CLIENT = ("client_id", "image", "model")
SLICER = ("label", "label_info", "selected_label_name", "roi", "slice", "reset_state", "foreground", "background")
OHIF = ("restore_label_idx", "label_prompt", "frames", "shown")
STOCK_BATCH = ("multi_gpu", "gpus", "logging")
MOST_NAMED = 10
LONGEST_NAME = 40


def notes_on_unknown(params: Mapping[str, Any], options: Iterable[str], tasks: Tasks) -> list[str]:
    """Return a note that names the keys which are neither `options` nor a client's own. No note if there are none."""
    offered = dict.fromkeys(options)
    # Clicks come under the labels' names, and Slicer sends an empty list for each other segment.
    labels = [name for task in tasks.values() for name in task.names]
    known = {*offered, *ANY_CLIENT, *SLICER, *OHIF, *STOCK_BATCH, *MARKS, *labels}
    unknown = [key for key, value in params.items() if key not in known and value not in (None, [])]
    if not unknown:
        return []
    names = ", ".join(ascii(key[:LONGEST_NAME]) for key in unknown[:MOST_NAMED])
    return [f"Unknown options were ignored: {names}. The options are: {', '.join(offered)}."]
