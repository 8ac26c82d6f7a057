"""Comparing visits on disk into files on disk."""

import datetime
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from vessel_tumor.errors import Conflict, Refusal
from vessel_tumor.reporting.drawn_labels import LabelChoice, NoLabel, label_findings, studies_round
from vessel_tumor.reporting.follow_up.comparison import Comparison
from vessel_tumor.reporting.follow_up.visits import Visit, parse_dates
from vessel_tumor.reporting.outputs import is_mask
from vessel_tumor.reporting.segment_files import find_views, only_view, segment_case
from vessel_tumor.reporting.written_files import is_as_written, replacing_with_digest
from vessel_tumor.store.cases.case import View
from vessel_tumor.store.models.versions import Version
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import Task

Use = Literal["auto", "labels", "model"]


@dataclass(frozen=True)
class VisitReader:
    """How a visit gets its mask."""

    task: Task
    # Called only if a visit needs the model: labels are compared without one.
    version: Callable[[], Version]
    use: Use = "auto"
    device: str = "auto"
    sequences: str | None = None
    label_names: Sequence[str] = ()
    studies: Path | None = None
    workspace: Path | None = None
    # For the audit trail, if it is to say who compared them.
    operator: str = ""

    def read_all(
        self, sources: Sequence[Path], dates: Sequence[str | datetime.date] = (), series: Sequence[str] = ()
    ) -> Iterator[Visit]:
        """Yield the one case of each source or, of a lone source, its DICOM studies by date.

        `dates` and `series` are empty, or have an entry for each source.
        """
        if self.use not in get_args(Use):
            raise Refusal(f"`use` is one of: {', '.join(get_args(Use))}.")
        if len(sources) == 1:
            if dates or series:
                raise Refusal("To state dates or series, give each visit's own folder or zip.")
            with studies_round(sources[0], self.studies, self.workspace) as studies:
                views = _by_date(sources[0], find_views(self.task, sources[0], studies, self.sequences, "")[0])
                yield from (self._read(studies, view, None) for view in views)
            return
        if series and len(series) != len(sources):
            raise Refusal(f"Give `series` once for each of the {len(sources)} visits. An empty one chooses nothing.")
        choices = series or [""] * len(sources)
        for source, date, choice in zip(sources, parse_dates(dates, len(sources)), choices, strict=True):
            with studies_round(source, self.studies, self.workspace) as studies:
                yield self._read(studies, only_view(self.task, source, studies, self.sequences, choice), date)

    def _read(self, studies: Workspace, view: View, date: datetime.date | None) -> Visit:
        """Return a case with its label if one counts, and with the model's mask otherwise."""
        date = date or view.case.identity.date
        if self.operator:
            studies.audit.record(self.operator, "compared", view.case.id, self.task.name)
        if self.use != "model":
            try:
                return Visit(label_findings(studies, view, LabelChoice(names=self.label_names)), None, date)
            except NoLabel as missing:
                if self.use == "labels":
                    raise NoLabel(f"{view.case.id} has no label that counts for the whole scan.") from missing
        version = self.version()
        return Visit(segment_case(self.task, view, version, self.device, studies), version, date)


def _by_date(source: Path, views: Sequence[View]) -> list[View]:
    """Return an export's studies, the earliest first. Names say too little of their order to go by."""
    dated = {date: view for view in views if (date := view.case.identity.date)}
    if not 1 < len(dated) == len(views) or len({view.case.patient_digest() for view in views}) > 1:
        raise Refusal(
            f"{source} does not hold several DICOM studies of one patient, each of another day. "
            "Give each visit's own file, folder or zip, the earliest first."
        )
    return [dated[date] for date in sorted(dated)]


def require_folder(output: Path) -> None:
    """Refuse an output that is a file, or is named like one."""
    if not output.is_dir() and (output.exists() or is_mask(output) or output.suffix[1:].isalpha()):
        raise Refusal(f"A comparison is several files, so the output must be a folder, and {output.name} is not.")


def write_comparison(folder: Path, comparison: Comparison) -> dict[str, Any]:
    """Write the report, the pictures and the JSON. Return the summary, with the `files`."""
    from vessel_tumor.reporting.follow_up.pictures import LinkedPictures
    from vessel_tumor.reporting.follow_up.report import write_follow_up_report

    require_folder(folder)
    first, last = (comparison.visits[index].findings.view.case.id for index in (0, -1))
    paths = [folder / f"{first}_to_{last}{ending}" for ending in (".pdf", ".png", ".json")]
    for path in paths:
        if path.exists() and not is_as_written(path):
            raise Conflict(f"{path} was edited or is not from this command, so it stays. Choose another output.")
    summary, pictures = comparison.summary(), LinkedPictures(comparison)
    # Visits named like january and april give every patient's files the same names.
    if paths[2].exists() and not _scans(json.loads(paths[2].read_bytes())) & _scans(summary):
        raise Conflict(f"{paths[0]} is of other scans, maybe another patient's, so it stays. Choose another output.")
    with replacing_with_digest(paths[0]) as partial:
        write_follow_up_report(partial, comparison, pictures)
    with replacing_with_digest(paths[1]) as partial:
        pictures.write(partial)
    with replacing_with_digest(paths[2]) as partial:
        partial.write_text(json.dumps(summary, indent=1))
    return summary | {"files": [str(path) for path in paths]}


def _scans(summary: dict[str, Any]) -> set[str]:
    return {visit["scan"] for visit in summary["visits"]}
