"""A result for the web page. All of it is made at once from one mask, so no later change can set its parts apart."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vessel_tumor.errors import NotFound, Refusal
from vessel_tumor.imaging.geometry import Volume
from vessel_tumor.preprocessing.registration import apply_motion
from vessel_tumor.reporting.findings import DrawnLabel, Findings, Row
from vessel_tumor.reporting.outputs import is_mask, outputs_of
from vessel_tumor.reporting.page_layers import LAYERS, write_layers, write_surface
from vessel_tumor.reporting.vessel_distance import VesselDistance, nearest_artery
from vessel_tumor.reporting.wording import plain_words
from vessel_tumor.store.cases.case import Case

FACTS = "facts.json"
# The vessels' own colour is also the necrotic core's.
VESSELS_COLOUR = "#ff82be"
Facts = dict[str, Any]


@dataclass(frozen=True, eq=False)
class FindingsWithVessels(Findings):
    """A lesion's findings, with the vessels of its study's angiogram and the distance to them."""

    vessels: Findings
    distance: VesselDistance

    @classmethod
    def joining(cls, lesion: Findings, vessels: Findings) -> "FindingsWithVessels":
        return cls(lesion.view, lesion.result, lesion.aligned, vessels, nearest_artery(lesion, vessels))

    @property
    def remarks(self) -> list[str]:
        doubts = [f"The angiogram: {notice['text']}" for notice in self.vessels.result.notices]
        return [*super().remarks, f"The vessels are the {self.vessels.origin}.", *doubts, *self.distance.notes]

    def tables(self) -> dict[str, list[Row]]:
        return super().tables() | {"Distance to the nearest artery": self.distance.rows()}


def write_page_result(folder: Path, findings: Findings) -> Facts:
    """Write the viewer's layers and the downloads into a folder. Return the facts that the page shows."""
    case, is_label = findings.view.case, isinstance(findings.result, DrawnLabel)
    layers, legend = write_layers(folder / LAYERS, findings), findings.legend()
    results = [findings.result]
    if isinstance(findings, FindingsWithVessels):
        results.append(findings.vessels.result)
        tree = apply_motion(findings.vessels.mask, findings.distance.motion)
        layers["surfaces"] += write_surface(
            folder / LAYERS / "vessels.mz3", Volume(tree.voxels > 0, tree.grid), VESSELS_COLOUR
        )
        layers["distance"] = findings.distance.summary()
        legend["Vessels (in 3D)"] = VESSELS_COLOUR
    downloads = []
    for output in outputs_of(findings.task):
        file, why_not = folder / f"result{output.ending}", ""
        try:
            output.write(file, findings)
        except Refusal as refusal:
            why_not = plain_words(str(refusal), [findings.task])
        # Under the case's own name, a mask could replace its scan, and a label's files the model's.
        suffix = "_label" if is_label else "_mask" if is_mask(file) else ""
        downloads.append(download(output.title, file, f"{file_stem(case)}{suffix}{output.ending}", why_not))
    return (findings.summary | layers) | {
        "title": case.title,
        "origin": findings.origin,
        "shows_label": any(isinstance(result, DrawnLabel) for result in results),
        "remarks": findings.remarks,
        "tables": findings.tables(),
        "legend": legend,
        "downloads": downloads,
    }


def download(title: str, file: Path, saved_as: str, why_not: str = "") -> dict[str, str]:
    return {"title": title, "file": file.name, "saved_as": saved_as, "why_not": why_not}


def file_stem(case: Case) -> str:
    """Return the start of a download's name: the patient and the date, or else the case's id."""
    if not (case.identity.file_stem and case.study):
        return case.id
    # An anonymiser may give everyone the same name, and the end of the study's UID tells them apart.
    number = "" if case.identity.key else f"_{case.id[-10:]}"
    return f"{case.identity.file_stem}{number}_{case.task.name}"


class PageResult:
    """A finished folder of a result or a comparison."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.facts: Facts = json.loads((folder / FACTS).read_bytes())

    @classmethod
    def finish(cls, folder: Path, facts: Facts) -> "PageResult":
        """Write the facts. They come last, so a folder that has them is whole."""
        (folder / FACTS).write_text(json.dumps(facts | {"id": folder.name}))
        return cls(folder)

    def layer(self, name: str) -> Path:
        """Return one of the files that the viewer draws."""
        for path in (self._folder / LAYERS).iterdir():
            if path.name == name:
                return path
        raise NotFound(f"The result has no picture {name!r}.")

    def download(self, name: str) -> tuple[Path, str]:
        """Return the file, and the name to save it under."""
        found = next((one for one in self.facts["downloads"] if one["file"] == name), None)
        if not found:
            raise NotFound(f"The result has no file {name!r}.")
        if found["why_not"]:
            raise NotFound(found["why_not"])
        return self._folder / name, found["saved_as"]
