"""Where a team stands: each case's state, how much drafts still need changing, what to review, and the models."""

from collections.abc import Iterator

from vessel_tumor.imaging.names import title_of
from vessel_tumor.learning.metrics import mean_over_regions, scored_names
from vessel_tumor.reporting.model_history import Row, version_rows
from vessel_tumor.store.database import timestamp
from vessel_tumor.store.labels.record import APPROVED, FLAGGED, VERDICT, LabelRecord
from vessel_tumor.store.labels.tags import DRAFT, FINAL, PARTIAL, SET_ASIDE
from vessel_tumor.store.workspace import Workspace

STATES = ("unlabelled", "reserved", "partly labelled", "labelled", APPROVED, FLAGGED)
UNLABELLED, RESERVED, PARTLY, LABELLED = STATES[:4]


def overview(workspace: Workspace) -> dict[str, list[Row]]:
    """Returns the lists that `vessel-tumor team` prints."""
    board = Dashboard(workspace)
    parts = (board.reservations, board.effort, board.agreements, board.disagreements, board.to_settle)
    return {part.__name__: list(part()) for part in parts}


def team_view(workspace: Workspace) -> Row:
    """Returns what the web page's team view shows."""
    board = Dashboard(workspace)
    return {"states": STATES} | {part.__name__: list(part()) for part in (board.cases, board.models, board.to_settle)}


class Dashboard:
    """The workspace, read once for all the lists."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._cases = workspace, workspace.studies.catalog.cases
        self._records, self._verdicts = workspace.labels.records.all(), workspace.reviews.verdicts()
        self._counted = workspace.reviews.counted(self._cases.values())
        self._reserved = workspace.reservations.current()
        self._served = {name: workspace.versions.served_id(task) for name, task in workspace.tasks.all().items()}

    def _record(self, case_id: str, tag: str) -> LabelRecord:
        return self._records.get((case_id, tag), LabelRecord())

    def cases(self) -> Iterator[Row]:
        finished = self._workspace.labels.finished(self._cases)
        flagged = {case_id: tag for (case_id, tag), verdict in self._verdicts.items() if verdict == FLAGGED}
        for case_id, case in self._cases.items():
            state, tag = UNLABELLED, ""
            label = self._counted.get(case_id)
            if label and (case_id, label.tag) in self._verdicts:
                state, tag = APPROVED, label.tag
            elif label and label.tag == PARTIAL:
                state, tag = PARTLY, PARTIAL
            elif label and case_id in finished:
                state, tag = LABELLED, label.tag
            elif case_id in flagged:
                state, tag = FLAGGED, flagged[case_id]
            annotator = self._record(case_id, tag).author
            if case_id in self._reserved and state in (UNLABELLED, PARTLY, FLAGGED):
                state, annotator = RESERVED, self._reserved[case_id].annotator
            yield {"case": case_id, "model": case.task.name, "state": state, "annotator": annotator}

    def models(self) -> Iterator[Row]:
        versions, efforts = self._workspace.versions, self.effort()
        for task in self._workspace.tasks.all().values():
            yield {
                "name": task.name,
                "classes": {name: title_of(name) for name in scored_names(task, outline_only=False)},
                "served": versions.served_id(task),
                "previous": versions.previous_id(task),
                "versions": list(version_rows(versions, task, self._cases)),
                "effort": [row["share_changed"] for row in efforts if row["model"] == task.name],
            }

    def reservations(self) -> Iterator[Row]:
        for case_id, held in self._reserved.items():
            yield {"case": case_id, "annotator": held.annotator, "until": timestamp(held.until)}

    def effort(self) -> list[Row]:
        """Returns how much of each draft was changed, in the order of labelling. Saving again adds no row."""
        rows = {}
        for case_id, record in self._workspace.labels.records.corrections_of_drafts():
            if case_id in self._cases and record.draft and (change := record.change):
                rows[case_id, record.author, record.draft["model_version"]] = {
                    "case": case_id,
                    "model": self._cases[case_id].task.name,
                    "annotator": record.author,
                    "saved_at": record.saved_at,
                    "draft": record.draft["model_version"],
                    "slices": change["slices"],
                    "voxels_changed": change["voxels"],
                    "share_changed": change["share"],
                    "dice": change["dice"],
                }
        return list(rows.values())

    def agreements(self) -> list[Row]:
        """Returns the Dice between two people's latest labels of a case, the lowest first."""
        rows: dict[tuple[str, ...], Row] = {}
        for (case_id, _), record in sorted(self._records.items(), key=lambda item: item[1].saved_at or ""):
            if case_id not in self._cases:
                continue
            for other in record.agreement or ():
                pair = sorted((record.author, other["annotator"]))
                mean = round(mean_over_regions(self._cases[case_id].task, other["dice"]), 4)
                rows[case_id, *pair] = {"case": case_id, "annotators": pair, "agreement": mean, "dice": other["dice"]}
        return sorted(rows.values(), key=lambda row: row["agreement"])

    def disagreements(self) -> list[Row]:
        """Returns 1 - Dice between each label that counts and the served version, the largest first."""
        found, rows = self._workspace.assessments.of_all(self._cases), list[Row]()
        for case_id, label in self._counted.items():
            one, version = found.get(case_id), self._served[self._cases[case_id].task.name]
            if one and one.disagreement is not None and one.compared == label.beside(version):
                row = {
                    "case": case_id,
                    "tag": label.tag,
                    "version": version,
                    "disagreement": round(one.disagreement, 4),
                    "trained_on": bool(one.trained_on),
                    "verdict": self._verdicts.get((case_id, label.tag), ""),
                }
                rows.append(row)
        return sorted(rows, key=lambda row: -row["disagreement"])

    def to_settle(self) -> Iterator[Row]:
        """Yields work that does not reach training as it stands, and drafts that passed without a change."""
        reasons = [*self._held_back(), *((*key, self._why_unsettled(*key)) for key in sorted(self._records))]
        for case_id, tag, reason in reasons:
            if reason:
                yield {"case": case_id, "tag": tag, "annotator": self._record(case_id, tag).author, "reason": reason}
        for path, case_id, tag, at, refusal in self._workspace.reviews.refused():
            reason = f"An edit was refused at {at}, and kept as {path}. {refusal}"
            yield {"case": case_id, "tag": tag, "annotator": "", "reason": reason}

    def _held_back(self) -> Iterator[tuple[str, str, str]]:
        """Yields the case id, tag and reason of each label that the last run held back, if it is still as it was."""
        for run in self._workspace.runs.latest().values():
            for case_id, held in sorted(run.held_back.items()):
                label = self._counted.get(case_id)
                if label and label.state == held.label and (case_id, label.tag) not in self._verdicts:
                    reason = f"Training holds it back: {held.reason}. If the label is right, approve it."
                    yield case_id, label.tag, reason

    def _why_unsettled(self, case_id: str, tag: str) -> str | None:
        record, verdict = self._records[case_id, tag], self._verdicts.get((case_id, tag))
        counts = self._counted[case_id].tag if case_id in self._counted else ""
        approved = (case_id, counts) in self._verdicts
        if verdict == FLAGGED and not approved:
            instead = f"{counts} counts" if counts else "the case is left out of training"
            return f"It is flagged, so {instead}. {record.extra[VERDICT].get('comment') or ''}".strip()
        if verdict or record.model_version or tag == DRAFT or tag.startswith(SET_ASIDE):
            return None
        if approved:
            is_newer = record.is_newer_than(self._record(case_id, counts))
            return f"It is newer than the approved label {counts}, which counts." if is_newer else None
        if tag not in (FINAL, PARTIAL):
            return "It counts once it is approved."
        unchanged = record.change and record.change["voxels"] == 0
        return "It is the model's draft, submitted with no change." if unchanged else None
