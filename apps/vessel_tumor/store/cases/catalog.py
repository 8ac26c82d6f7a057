"""Giving cases their ids, and finding a case by any name that a client may send."""

import unicodedata
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from vessel_tumor.errors import NotFound, Refusal
from vessel_tumor.imaging.formats import split_name
from vessel_tumor.imaging.names import UNKNOWN, fold_name, parse_name, sequence_named
from vessel_tumor.store.cases.case import RIGHT_HANDED, SEQUENCE_MARK, Case, Source, Study, View
from vessel_tumor.store.cases.deleted import DELETED
from vessel_tumor.store.cases.dicom_cases import view_of_series
from vessel_tumor.store.cases.discovery import Discovery
from vessel_tumor.store.cases.groups import FileGroup, Skipped
from vessel_tumor.store.cases.patient_keys import GENERIC_FOLDERS
from vessel_tumor.tasks import Task, stands_alone


class Catalog:
    """The studies at one moment.

    The first of the `discoveries` is of the studies, and any other of uploads that lie apart. `remembered` maps groups
    to earlier ids, which labels are filed under.
    """

    def __init__(
        self,
        discoveries: Sequence[Discovery],
        remembered: Mapping[str, str],
        archived: tuple[Sequence[Study], Sequence[Case]] = ((), ()),
    ) -> None:
        discovery = discoveries[0]
        self.assignment = discovery.assignment
        groups = _by_key([group for found in discoveries for group in found.groups], discovery.labelled)
        self.dicom_studies = [*discovery.dicom.studies, *archived[0]]
        self._of_series = {series.uid: study for study in self.dicom_studies for series in study.series}
        self.ids = self._assign_ids(groups, remembered)
        self.skipped = [entry for found in discoveries for entry in found.skipped]
        # A deleted patient's files may have been moved, or sent again.
        for key in [key for key, case_id in self.ids.items() if discovery.deleted.has("case", case_id)]:
            self.skipped += [Skipped(path, DELETED) for path in groups.pop(key).files]
            del self.ids[key]
        # By id, usable or not.
        self.groups = {case_id: groups[key] for key, case_id in self.ids.items()}
        self.cases: dict[str, Case] = {}
        self._faults: dict[str, str] = {}
        self._by_name: dict[str, View] = {}
        stems = Counter(stem for group in groups.values() for stem in _stems(group))
        self._shared_stems = {stem for stem, count in stems.items() if count > 1}
        taken = self._shared_stems | {fold_name(case_id) for case_id in self.ids.values()}
        for key, case_id in sorted(self.ids.items(), key=lambda entry: entry[1]):
            group = groups[key]
            aliases = {stem: sequence for stem, sequence in _stems(group).items() if stem not in taken}
            try:
                case = self._case_of(case_id, group, aliases)
            except Refusal as fault:
                self._faults |= dict.fromkeys((fold_name(case_id), *aliases), f"{case_id} cannot be used. {fault}")
                self.skipped += [Skipped(path, str(fault)) for path in group.files]
                continue
            unused = f"The task {case.task.name} does not use this sequence."
            used = {source.path for source in case.sequences.values()}
            self.skipped += [
                Skipped(path, unused) for path, sequence in group.files.items() if sequence and path not in used
            ]
            self.cases[case_id] = case
            self._by_name |= {stem: View(case, sequence) for stem, sequence in case.aliases.items()}
            self._by_name[fold_name(case_id)] = View(case)
        for case in sorted((*discovery.dicom.cases, *archived[1]), key=lambda case: case.id):
            # A converted copy that is named after its study keeps the name, and with it its labels.
            if fold_name(case.id) not in self._by_name:
                self.cases[case.id] = case
                self._by_name[fold_name(case.id)] = View(case)

    def _case_of(self, case_id: str, group: FileGroup, aliases: Mapping[str, str | None]) -> Case:
        """Return the group's files as a case of its task, with the sequences that the task uses."""
        if group.fault:
            raise Refusal(group.fault)
        if len({stands_alone(sequence) for sequence in group.sequences}) != 1:
            raise Refusal("Its channels are not the sequences of one task.")
        task = self.assignment.task_of(case_id, group.sequences, has_label_file=bool(group.label))
        if not (sequences := _sequences_for(task, group.sequences)):
            raise Refusal(f"Its task, {task.name}, uses none of its sequences. Name it in the `cases` of another.")
        aliases = {stem: sequence for stem, sequence in aliases.items() if not sequence or sequence in sequences}
        label = group.label, group.legend, group.legend_is_certain
        return Case(case_id, task, sequences, aliases, *label, notes=group.notes, patient_name=group.patient_key())

    def study(self, name: str) -> Study:
        """Return the DICOM study of a case, or the one with this UID or series."""
        by_uid = (study for study in self.dicom_studies if study.uid == name)
        if study := self._of_series.get(name) or next(by_uid, None) or self.view(name).case.study:
            return study
        raise Refusal(f"{name} did not come as DICOM, so it has no series to choose from.")

    def view(self, name: str) -> View:
        """Find a case by id, `case@sequence` or `case_sequence`, by one of its files, or by a series' UID."""
        case_name, _, sequence = name.rpartition(SEQUENCE_MARK)
        if found := self._by_name.get(fold_name(name)):
            return found
        if (plain := name.removesuffix(RIGHT_HANDED)) != name and not plain.endswith(RIGHT_HANDED):
            return self.view(plain).made_right_handed()
        if study := self._of_series.get(name):
            return self._view_of_series(study, name)
        if found := self._by_name.get(fold_name(case_name)):
            return View(found.case, chosen_sequence(sequence))
        if fault := self._faults.get(fold_name(name)):
            raise Refusal(fault)
        if fold_name(name) in self._shared_stems:
            raise Refusal(f"Several cases have a file named {name!r}. Use <case>_{name}.")
        with suppress(Refusal):
            parsed = parse_name(name, self.assignment.spellings)
            found = self._by_name.get(fold_name(parsed.patient))
            if found and not parsed.is_label and parsed.sequence != UNKNOWN and parsed.sequence in found.case.sequences:
                return View(found.case, parsed.sequence)
        raise NotFound(f"There is no case {name!r} in the studies.")

    def knows(self, name: str) -> bool:
        """Return whether the name means a case, usable or not."""
        try:
            self.view(name)
        except Refusal as refusal:
            return not isinstance(refusal, NotFound)
        return True

    def _view_of_series(self, study: Study, uid: str) -> View:
        view = view_of_series(study, uid)
        if not (usual := self.cases.get(view.case.id)) or usual.study is not study:
            return view
        if not usual.fetched:
            raise NotFound(f"{usual.id} has not been fetched from the archive.")
        stamp = usual.fixed_stamp if usual.aliases == view.case.aliases else ""
        return replace(view, case=replace(view.case, label_file=usual.label_file, fixed_stamp=stamp))

    def _assign_ids(self, groups: Mapping[str, FileGroup], remembered: Mapping[str, str]) -> dict[str, str]:
        ids = {key: remembered[key] for key in groups if key in remembered}
        taken = {fold_name(case_id) for case_id in ids.values()}
        crowding = Counter((group.folder, group.is_prefix) for group in groups.values())
        choices = {
            key: self._choices(group, alone=crowding[group.folder, group.is_prefix] == 1)
            for key, group in groups.items()
            if key not in ids
        }
        for rank in range(3):
            wanted = Counter(fold_name(names[rank]) for key, names in choices.items() if key not in ids)
            for key, names in choices.items():
                if key not in ids and wanted[name := fold_name(names[rank])] == 1 and name not in taken:
                    ids[key] = names[rank]
                    taken.add(name)
        for key in sorted(choices.keys() - ids.keys()):
            numbered = (f"{choices[key][-1]}_{number}" for number in range(2, len(groups) + 2))
            ids[key] = next(name for name in numbered if fold_name(name) not in taken)
            taken.add(fold_name(ids[key]))
        return ids

    def _choices(self, group: FileGroup, *, alone: bool) -> list[str]:
        """Three ids, best first, each less likely to clash than the one before."""
        parts = [part for part in group.folder.relative_to(group.root).parts if part.lower() not in GENERIC_FOLDERS]
        folder = parts[-1] if parts else group.name or group.root.name
        names_a_patient = any(map(str.isdigit, group.name)) if group.is_prefix else group.patient
        if group.name and (names_a_patient or not alone):
            choices = [group.name, folder if alone else "_".join([*parts[-1:], group.name])]
        else:
            # Beside a patient's sequences, p1/tof.nii leaves the folder's name to them.
            choices = [folder, folder if group.is_prefix else "_".join([*parts[-1:], group.name])]
        path = [*parts, group.name] if group.name != folder else parts or [folder]
        choices.append("_".join(filter(None, path)) or folder)
        return [unicodedata.normalize("NFC", choice).encode(errors="replace").decode() for choice in choices]


def chosen_sequence(text: str) -> str | None:
    """Return a client's choice of sequence in any spelling; None for no choice."""
    if text in ("", "default"):
        return None
    return text if (sequence := sequence_named(text)) == UNKNOWN else sequence


def _stems(group: FileGroup) -> dict[str, str | None]:
    several = len(group.sequences) > 1 or group.is_prefix
    return {
        fold_name(split_name(path.name)[0]): sequence if several else None for path, sequence in group.files.items()
    }


def _sequences_for(task: Task, sources: Mapping[str, Source]) -> dict[str, Source]:
    """Return the sources that the task uses, in its order.

    An unnamed volume is its only sequence, unless it must prove so.
    """
    if UNKNOWN in sources:
        return {UNKNOWN if stands_alone(task.sequences[0]) else task.sequences[0]: sources[UNKNOWN]}
    return {name: sources[name] for name in task.sequences if name in sources}


def _by_key(groups: list[FileGroup], labelled: Collection[str]) -> dict[str, FileGroup]:
    """Return each group by its own key, unless its files were labelled under another: a label's case keeps its id."""
    taken = {group.keys[0] for group in groups}
    keyed = {}
    for group in groups:
        free = (key for key in group.keys if key in labelled and (key == group.keys[0] or key not in taken))
        key = next(free, group.keys[0])
        while key in keyed:
            key += "+"
        taken.add(key)
        keyed[key] = group
    return keyed
