"""A result for the web page. All of it is made at once from one mask, so no later change can set its parts apart."""

import io
import json
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from vessel_tumor.errors import NotFound, Refusal
from vessel_tumor.imaging.names import UNKNOWN, titles
from vessel_tumor.imaging.pictures import (
    PLANES,
    colour_table,
    first_slices,
    projection_picture,
    slice_picture,
    states_directions,
)
from vessel_tumor.reporting.findings import Findings
from vessel_tumor.reporting.outputs import is_mask, outputs_of

FACTS, MASK = "facts.json", "mask.npy"


def write_page_result(folder: Path, findings: Findings, *, uploaded: bool) -> None:
    """Write all that the page shows of a result into a folder: voxels, downloads and facts."""
    grid = findings.mask.grid
    downloads = []
    np.save(folder / MASK, np.asfortranarray(findings.mask.voxels))
    for sequence in findings.aligned.volumes:
        np.save(folder / f"{sequence}.npy", findings.levels(sequence))
    for output in outputs_of(findings.task):
        file = folder / f"result{output.ending}"
        # Under the case's own name, a mask could replace its scan.
        suffix = "_mask" if is_mask(file) else ""
        saved_as = f"{findings.view.case.id}{suffix}{output.ending}"
        download = {"title": output.title, "file": file.name, "saved_as": saved_as, "why_not": ""}
        try:
            output.write(file, findings)
        except Refusal as refusal:
            download["why_not"] = str(refusal)
        downloads.append(download)
    first = first_slices(findings.mask.voxels)
    planes = {
        name: {
            "slices": grid.shape[plane.axis],
            "first_shown": first[plane.axis],
            "extent": plane.extent(grid),
            "marks": plane.marks if states_directions(findings.view.grid) else "",
        }
        for name, plane in PLANES.items()
    }
    facts = findings.summary | {
        "id": folder.name,
        "case": findings.view.case.id,
        "uploaded": uploaded,
        "model": findings.task.name,
        "tables": findings.tables(),
        "legend": findings.legend(),
        "colours": colour_table(findings.task).tolist(),
        "shown": {name: "scan" if name == UNKNOWN else titles([name]) for name in findings.aligned.volumes},
        "planes": planes,
        "projections": findings.task.measures == "centrelines",
        "downloads": downloads,
    }
    (folder / FACTS).write_text(json.dumps(facts))


class PageResult:
    """Reads the folder that `write_page_result` wrote."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.facts: dict[str, Any] = json.loads((folder / FACTS).read_bytes())

    def png(self, sequence: str, plane: str, index: int | None, *, overlay: bool) -> bytes:
        """Draw a slice as a PNG or, without an index, a projection."""
        if sequence not in self.facts["shown"] or plane not in PLANES:
            raise NotFound(f"Choose a sequence from {', '.join(self.facts['shown'])}, and {' or '.join(PLANES)}.")
        if index is not None and not 0 <= index < self.facts["planes"][plane]["slices"]:
            raise NotFound(f"There is no {plane} slice {index}.")
        levels = np.load(self._folder / f"{sequence}.npy", mmap_mode="r")
        mask = np.load(self._folder / MASK, mmap_mode="r") if overlay else None
        colours = np.array(self.facts["colours"], np.uint8)
        if index is None:
            picture = projection_picture(levels, mask, colours, PLANES[plane])
        else:
            picture = slice_picture(levels, mask, colours, PLANES[plane], index)
        file = io.BytesIO()
        Image.fromarray(picture).save(file, "png", compress_level=1)
        return file.getvalue()

    def download(self, name: str) -> tuple[Path, str]:
        """Return the file, and the name to save it under."""
        found = next((one for one in self.facts["downloads"] if one["file"] == name), None)
        if not found:
            raise NotFound(f"The result has no file {name!r}.")
        if found["why_not"]:
            raise NotFound(found["why_not"])
        return self._folder / name, found["saved_as"]
