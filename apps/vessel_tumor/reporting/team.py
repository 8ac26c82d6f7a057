"""Where a team stands: who holds which case, how much drafts still need changing, and what to review."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from vessel_tumor.learning.metrics import mean_over_regions
from vessel_tumor.store.labels.record import FLAGGED, VERDICT, author_of
from vessel_tumor.store.labels.tags import DRAFT, FINAL, PARTIAL, SET_ASIDE
from vessel_tumor.store.workspace import Workspace

Row = dict[str, Any]


def overview(workspace: Workspace) -> dict[str, list[Row]]:
    parts = (reservations, effort, agreements, disagreements, to_settle)
    return {part.__name__: list(part(workspace)) for part in parts}


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")


def reservations(workspace: Workspace) -> Iterator[Row]:
    for case_id, held in workspace.reservations.current().items():
        yield {"case": case_id, "annotator": held.annotator, "until": timestamp(held.until)}


def effort(workspace: Workspace) -> Iterator[Row]:
    """In the order of labelling. Saving the same work again is no new point on the curve."""
    cases, rows = workspace.studies.catalog.cases, {}
    for case_id, info in workspace.labels.submissions():
        if case_id in cases:
            change, version = info["change"], info["draft"]["model_version"]
            rows[case_id, author_of(info), version] = {
                "case": case_id,
                "model": cases[case_id].task.name,
                "annotator": author_of(info),
                "saved_at": info["saved_at"],
                "draft": version,
                "slices": change["slices"],
                "voxels_changed": change["voxels"],
                "share_changed": change["share"],
                "dice": change["dice"],
            }
    yield from rows.values()


def agreements(workspace: Workspace) -> list[Row]:
    """Between two people's latest labels of a case, the lowest first."""
    cases, rows = workspace.studies.catalog.cases, {}
    for (case_id, _), info in sorted(workspace.labels.all_info().items(), key=lambda item: item[1].get("saved_at", "")):
        for other in info.get("agreement", ()) if case_id in cases else ():
            pair = sorted((author_of(info), other["annotator"]))
            mean = round(mean_over_regions(cases[case_id].task, other["dice"]), 4)
            rows[case_id, *pair] = {"case": case_id, "annotators": pair, "agreement": mean, "dice": other["dice"]}
    return sorted(rows.values(), key=lambda row: row["agreement"])


def disagreements(workspace: Workspace) -> list[Row]:
    """Between each label that counts and the served version, the largest first."""
    cases, verdicts = workspace.studies.catalog.cases, workspace.reviews.verdicts()
    found, rows = workspace.assessments.of_all(cases), []
    served = {name: workspace.versions.served_id(task) for name, task in workspace.tasks.all().items()}
    for case_id, label in workspace.reviews.counted(cases.values()).items():
        one, version = found.get(case_id), served[cases[case_id].task.name]
        if one and one.disagreement is not None and one.compared == label.beside(version):
            rows.append(
                {
                    "case": case_id,
                    "tag": label.tag,
                    "version": version,
                    "disagreement": round(one.disagreement, 4),
                    "trained_on": bool(one.trained_on),
                    "verdict": verdicts.get((case_id, label.tag), ""),
                }
            )
    return sorted(rows, key=lambda row: -row["disagreement"])


def to_settle(workspace: Workspace) -> Iterator[Row]:
    """Work that does not reach training as it stands, and drafts that passed without a change."""
    verdicts = workspace.reviews.verdicts()
    counted = workspace.reviews.counted(workspace.studies.catalog.cases.values())
    for (case_id, tag), info in sorted(workspace.labels.all_info().items()):
        verdict, counts = verdicts.get((case_id, tag)), counted.get(case_id)
        approved = counts and (case_id, counts.tag) in verdicts
        reason = None
        if verdict == FLAGGED and not approved:
            instead = f"{counts.tag} counts" if counts else "the case is left out of training"
            reason = f"It is flagged, so {instead}. {info[VERDICT].get('comment') or ''}".strip()
        elif verdict or info.get("model_version") or tag == DRAFT or tag.startswith(SET_ASIDE):
            continue
        elif approved and counts and info.get("saved_at", "") > _saved_at(workspace, case_id, counts.tag):
            reason = f"It is newer than the approved label {counts.tag}, which counts."
        elif not approved and tag not in (FINAL, PARTIAL):
            reason = "It counts once it is approved."
        elif not approved and info.get("change", {}).get("voxels") == 0:
            reason = "It is the model's draft, submitted with no change."
        if reason:
            yield {"case": case_id, "tag": tag, "reason": reason}
    for path, case_id, tag, at, refusal in workspace.reviews.refused():
        yield {"case": case_id, "tag": tag, "reason": f"An edit was refused at {at}, and kept as {path}. {refusal}"}


def _saved_at(workspace: Workspace, case_id: str, tag: str) -> str:
    return str(workspace.labels.info(workspace.studies.catalog.cases[case_id], tag).get("saved_at", ""))
