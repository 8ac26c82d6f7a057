"""Comparing visits on disk into files on disk."""

import datetime
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from vessel_tumor.errors import Conflict, Refusal
from vessel_tumor.reporting.drawn_labels import LabelChoice, NoLabel, label_findings, studies_round
from vessel_tumor.reporting.follow_up.comparison import Comparison
from vessel_tumor.reporting.follow_up.visits import Visit, study_date
from vessel_tumor.reporting.outputs import is_mask
from vessel_tumor.reporting.segment_files import only_view, segment_case
from vessel_tumor.reporting.written_files import is_as_written, replacing_with_digest
from vessel_tumor.store.models.versions import Version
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

    def read(self, source: Path, date: datetime.date | None = None) -> Visit:
        """Return the one case in `source`, with its label if one counts and with the model's mask otherwise."""
        if self.use not in get_args(Use):
            raise Refusal(f"`use` is one of: {', '.join(get_args(Use))}.")
        with studies_round(source, self.studies, self.workspace) as studies:
            view = only_view(self.task, source, studies, self.sequences)
            date = date or study_date(view)
            if self.operator:
                studies.audit.record(self.operator, "compared", view.case.id, self.task.name)
            if self.use != "model":
                try:
                    return Visit(label_findings(studies, view, LabelChoice(names=self.label_names)), None, date)
                except NoLabel:
                    if self.use == "labels":
                        raise
            version = self.version()
            return Visit(segment_case(self.task, view, version, self.device, studies), version, date)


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
    with replacing_with_digest(paths[0]) as partial:
        write_follow_up_report(partial, comparison, pictures)
    with replacing_with_digest(paths[1]) as partial:
        pictures.write(partial)
    with replacing_with_digest(paths[2]) as partial:
        partial.write_text(json.dumps(summary, indent=1))
    return summary | {"files": [str(path) for path in paths]}
