"""The cases in a DICOM study: which series stands for each sequence, and where the user must choose."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import numpy as np

from vessel_tumor.errors import NotFound, Refusal
from vessel_tumor.imaging.dicom.records import Seg, Series
from vessel_tumor.imaging.dicom.seg_sources import possible_sources
from vessel_tumor.imaging.dicom.slabs import ANGIOGRAM, join, joined_volumes, shows_other_tissue
from vessel_tumor.imaging.formats.header import Header
from vessel_tumor.imaging.names import TITLES, UNKNOWN, sequence_named, titles
from vessel_tumor.store.cases.assignment import TaskAssignment
from vessel_tumor.store.cases.case import Case, Source, Study, View
from vessel_tumor.store.cases.listing import stamp_of
from vessel_tumor.tasks import TUMOR, VESSEL, Task, default_task, stands_alone

# By study, then by sequence: the chosen series' UID, or LEFT_OUT.
Choices = Mapping[str, Mapping[str, str]]
LEFT_OUT, AUTOMATIC = "none", "auto"
THIN_SLICE_MM = 2.0
# A series that spans less than this along some axis shows only a part of the brain.
WHOLE_BRAIN_MM = 90
UNDATED = datetime.min.replace(tzinfo=UTC)
HOW_TO_CHOOSE = "Choose with the option `series`"


def uid_as_name(uid: str) -> str:
    """Returns a UID as a safe file name: a file may hold anything in place of digits and dots."""
    return uid if re.fullmatch(r"\d[\d.]{0,99}", uid, re.ASCII) else hashlib.sha256(uid.encode()).hexdigest()[:32]


def case_id(study_uid: str, task: Task) -> str:
    """Returns the id of one of a study's two cases: its angiogram, or its other sequences."""
    return uid_as_name(study_uid) + (f"_{ANGIOGRAM}" if ANGIOGRAM in task.sequences else "")


def case_ids(study_uid: str) -> list[str]:
    """Return the ids of both cases that a study may hold, the angiogram's last."""
    return [case_id(study_uid, task) for task in (TUMOR, VESSEL)]


def tasks_of(study: Study) -> list[Task]:
    """Return the tasks of a study's cases. A case that cannot be given one is left out."""
    found = dict.fromkeys(study.sequence_of(series) for series in study.series)
    tasks = []
    for alone in (True, False):
        if sequences := [name for name in found if name != UNKNOWN and stands_alone(name) == alone]:
            with suppress(Refusal):
                tasks.append(study.assignment.task_of(case_id(study.uid, default_task(sequences[0])), sequences))
    return tasks


def series_identifiers(series: Series) -> dict[str, Any]:
    """Returns a series as clients see it. A joined volume goes by its lowest slab, and lists them all."""
    first, *others = series.slabs or [series]
    fields = {"SeriesInstanceUID": first.uid, "SeriesNumber": first.number, "SeriesDescription": first.description}
    return fields | ({"slabs": [series_identifiers(slab) for slab in series.slabs]} if others else {})


def studies_of(
    series: Iterable[Series], segs: Iterable[Seg], choices: Choices, assignment: TaskAssignment
) -> list[Study]:
    members: dict[str, list[Series]] = defaultdict(list)
    drawn: dict[str, list[Seg]] = defaultdict(list)
    for one in sorted(series, key=lambda one: (one.number or 0, one.uid)):
        members[one.study_uid].append(one)
    for seg in sorted(segs, key=lambda seg: (seg.made_at or UNDATED, seg.uid)):
        drawn[seg.study_uid].append(seg)
    studies = []
    for uid, found in members.items():
        chosen = choices.get(uid, {})
        # Joined volumes first, so that a file leads to its whole volume.
        volumes = joined_volumes(found, set(chosen.values()) - {LEFT_OUT})
        studies.append(Study(uid, (*volumes, *found), tuple(drawn[uid]), chosen, assignment=assignment))
    return studies


def cases_of(study: Study) -> list[Case]:
    return [case for task in tasks_of(study) if (case := _case(study, task))]


def view_of_series(study: Study, uid: str) -> View:
    """Returns the view of a series, in a case that uses it before any other of its sequence."""
    series = next((series for series in study.series if series.uid == uid), None)
    if not series:
        raise NotFound("Its series is not in the study.")
    if not series.grid or (sequence := study.sequence_of(series)) == UNKNOWN:
        advice = f" If it is one of the sequences, say so with the option `series`, such as flair={series.short_name}."
        raise Refusal(f"No model here can use {series}. {series.unused or ''}{advice if series.grid else ''}".strip())
    task = next((task for task in tasks_of(study) if sequence in task.sequences), None)
    if not task or not (case := _case(study, task, series)):
        raise Refusal(f"The task of this study's case does not use {series}.")
    return View(case, sequence, uid)


def series_of_seg(study: Study, seg: Seg) -> Series:
    """Returns the series that a SEG was drawn on, or refuses with why that is unknown.

    Where different sequences share its voxels, it lies on the task's first, as a label file does.
    """
    matches = possible_sources(seg, study.series)
    if not matches and seg.source_uid:
        raise NotFound("Its series is not in the study.")
    if not matches:
        raise Refusal("It names no series, and lies on the voxels of none that shares its frame of reference.")
    usable = [series for series in matches if study.sequence_of(series) != UNKNOWN] or matches
    if len(usable) == 1:
        return usable[0]
    usable = [one for one in usable if study.chosen.get(study.sequence_of(one), one.uid) == one.uid] or usable
    by_sequence = {study.sequence_of(series): series for series in usable}
    order = default_task(next(iter(by_sequence))).sequences
    if len(by_sequence) == len(usable) and by_sequence.keys() <= set(order):
        return next(by_sequence[sequence] for sequence in order if sequence in by_sequence)
    raise Refusal(
        f"It names no series, and lies on the voxels of {' and '.join(map(str, usable))} alike. "
        f"{HOW_TO_CHOOSE} which to use, or export it again with its references."
    )


def view_of_seg(study: Study, seg: Seg) -> View:
    view = view_of_series(study, series_of_seg(study, seg).uid)
    # A draft is kept by its case's stamp.
    if study.stamp and (usual := _case(study, view.case.task)) and usual.aliases == view.case.aliases:
        return replace(view, case=replace(view.case, fixed_stamp=study.stamp))
    return view


def _segs_with_series(study: Study) -> dict[Seg, Series]:
    """Returns the segmentations in a folder's study that may be labels, newest first, each with its series."""
    found = {}
    for seg in () if study.in_archive else reversed(study.segs):
        if seg.may_be_label:
            with suppress(Refusal):
                found[seg] = series_of_seg(study, seg)
    return found


def requested_choices(text: str) -> dict[str, str]:
    """Text such as "flair=7, t1=none" by sequence."""
    requested: dict[str, str] = {}
    for entry in filter(None, map(str.strip, re.split("[,;]", text))):
        name, _, series = entry.partition("=")
        sequence = name.strip().lower() if (usual := sequence_named(name)) == UNKNOWN else usual
        if not series.strip() or sequence in requested:
            raise Refusal(
                f"`series` must give each sequence ({', '.join(TITLES)}) at most once, with a series' number or UID, "
                f"`{LEFT_OUT}` or `{AUTOMATIC}`, such as flair=7,t1=none. It has {entry!r}."
            )
        requested[sequence] = series.strip().lower()
    return requested


def with_choices(study: Study, requested: Mapping[str, str]) -> Study:
    known = [*dict.fromkeys(name for task in study.assignment.tasks.values() for name in task.sequences)]
    if strangers := requested.keys() - known:
        raise Refusal(f"`series` must give each sequence as one of {', '.join(known)}, and has {min(strangers)!r}.")
    chosen = {
        sequence: name if name in (LEFT_OUT, AUTOMATIC) else _series_named(study, name).uid
        for sequence, name in requested.items()
    }
    uids = [uid for uid in chosen.values() if uid not in (LEFT_OUT, AUTOMATIC)]
    if len(set(uids)) < len(uids):
        raise Refusal("One series cannot stand for two sequences.")
    merged = {sequence: uid for sequence, uid in study.chosen.items() if uid not in uids} | chosen
    return replace(study, chosen={sequence: uid for sequence, uid in merged.items() if uid != AUTOMATIC})


def _series_named(study: Study, name: str) -> Series:
    if "+" in name:
        slabs = [_series_named(study, part.strip()) for part in name.split("+")]
        try:
            return join([stored for slab in slabs for stored in slab.slabs or [slab]])
        except Refusal as refusal:
            raise Refusal(f"The series {name} are not the slabs of one volume: {refusal}.") from None
    found = [series for series in study.series if name in (series.uid.lower(), series.short_name)]
    if not found:
        raise NotFound(f"The study has no series {name!r}. It has: {', '.join(map(str, study.series))}.")
    if len(found) > 1:
        raise Refusal(f"Several series have the number {name}. Name one by its UID: {_uids(found)}.")
    if not found[0].grid:
        raise Refusal(f"No model here can use {found[0]}. {found[0].unused}")
    return found[0]


def _uids(series: list[Series]) -> str:
    return ", ".join(one.uid for one in series)


def _merit(series: Series) -> tuple[bool, ...]:
    assert series.grid
    grid = series.grid
    thin = bool(grid.spacing[2] <= THIN_SLICE_MM)
    axial = bool(np.abs(grid.affine[:3, 2]).argmax() == 2)
    covers_brain = bool((grid.spacing * grid.shape).min() >= WHOLE_BRAIN_MM)
    return not series.incomplete, covers_brain, not series.derived, thin, thin or axial


def _best(sequence: str, volumes: list[Series]) -> list[Series]:
    """Returns the series of most merit, or those that tie. No slab of an angiogram stands for the others."""
    merit = max(map(_merit, volumes))
    best = [series for series in volumes if _merit(series) == merit]
    if sequence != ANGIOGRAM:
        return best
    return [series for series in volumes if series in best or shows_other_tissue(series, best[0])]


def _case(study: Study, task: Task, asked: Series | None = None) -> Case | None:
    fitting = {
        sequence: [series for series in study.series if series.grid and study.sequence_of(series) == sequence]
        for sequence in task.sequences
    }
    own = {series.uid for candidates in fitting.values() for series in candidates}
    segs = {seg: series.uid for seg, series in _segs_with_series(study).items() if series.uid in own}
    sources, doubts, notes = {}, [], []
    for sequence, candidates in fitting.items():
        choice = study.chosen.get(sequence)
        if not candidates or (choice == LEFT_OUT and asked not in candidates):
            continue
        by_uid = {series.uid: series for series in candidates}
        wishes = (asked and asked.uid, choice, *segs.values())
        best = [by_uid[uid] for uid in wishes if uid in by_uid][:1]
        volumes = [series for series in candidates if not any(series in other.slabs for other in candidates)]
        best = best or _best(sequence, volumes)
        series, title = best[0], titles([sequence])
        if len(best) > 1:
            doubts.append(_tie(sequence, best))
        elif series.incomplete and series.uid != choice:
            doubts.append(
                f"Its {title}, {series}, is incomplete. {series.incomplete} {HOW_TO_CHOOSE}: "
                f"{sequence}={series.short_name} uses it with any gaps interpolated, "
                f"{sequence}={LEFT_OUT} leaves it out."
            )
        elif series.incomplete:
            notes.append(f"The chosen {title}, {series}, is incomplete. {series.incomplete}")
        if len(best) == 1 and (others := [other for other in volumes if other is not series]):
            notes.append(f"For {title}, {series} was used and not {', '.join(map(_passed_over, others))}.")
        if series.slabs:
            notes.append(f"For {title}, the slabs of {series} were joined.")
        sources[sequence] = _source(series)
    if not sources:
        return None
    if len(sources) < len(task.sequences):
        unused = (one for one in study.series if one.unused and one.uid not in study.chosen.values())
        notes += [f"Not used: {series}. {series.unused}" for series in unused]
    aliases = {source.series.uid.lower(): sequence for sequence, source in sources.items() if source.series}
    return Case(
        case_id(study.uid, task), task, sources, aliases, study=study, segs=list(segs), doubts=doubts, notes=notes
    )


def _passed_over(series: Series) -> str:
    return f"{series}{', which is incomplete' if series.incomplete else ''}"


def _tie(sequence: str, tied: list[Series]) -> str:
    first, second = (series.short_name for series in tied[:2])
    example = f"{sequence}={tied[0].uid if first == second else first}"
    if sequence == "t1" and first != second:
        example += f", or t1={first},t1c={second} if the second has contrast"
    if sequence == ANGIOGRAM and first != second:
        example += f", or {sequence}={first}+{second} to join slabs"
    return f"For {titles([sequence])}, {' and '.join(map(str, tied))} fit equally. {HOW_TO_CHOOSE}, such as {example}."


def _source(series: Series) -> Source:
    assert series.grid
    paths = sorted({frame.file.path for frame in series.frames if frame})
    state = hashlib.sha256(repr([series.uid, *map(stamp_of, paths)]).encode())
    return Source(paths[0], 0, Header(series.grid, 1), (int.from_bytes(state.digest()[:16]),), series)
