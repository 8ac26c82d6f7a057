"""Whether tumour labels whose values have no names are numbered as BraTS numbers them. A folder is judged as one."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.geometry import Volume
from vessel_tumor.imaging.labels import Label, read_label, values_in_file
from vessel_tumor.imaging.tumor_anatomy import contradiction
from vessel_tumor.store.cases.case import Case
from vessel_tumor.store.cases.listing import stamp_of
from vessel_tumor.store.memo import Memo

# So many of a folder's labels are compared with their scans to judge the folder. Each is also compared when read.
MOST_WITNESSES = 8
STATE_THE_NUMBERING = (
    'State what the values mean in a dataset.json beside the scans, as {"labels": {"edema": 1, "enhancing_tumor": 2}} '
    "with your own values, or in label_info when you submit a label."
)
Labelled = tuple[Case, Path]


def contradiction_in(case: Case, label: Label, volumes: Mapping[str, Volume] | None = None) -> str | None:
    sequence = label.task.parts_need
    scan = (volumes or case.read([sequence]))[sequence] if sequence and sequence in case.sequences else None
    return contradiction(label.task, label.volume, scan)


def require_plausible(case: Case, label: Label, volumes: Mapping[str, Volume] | None = None) -> None:
    """Refuse a label that was read by the usual numbering, if its scan speaks against that."""
    if label.unnamed and label.task.parts_need and (doubt := contradiction_in(case, label, volumes)):
        raise Refusal(f"The label's values are not numbered as in BraTS: {doubt}. {STATE_THE_NUMBERING}")


class Numbering:
    def __init__(self, labels: Sequence[Labelled], memo: Memo) -> None:
        """`labels` are all the label files of one task that have no names."""
        self._memo = memo
        # A label's collection is the nearest folder that holds another one too: most patients have their own folder.
        counts = Counter(folder for _, path in labels for folder in path.parents)
        self._folders = {path: next((one for one in path.parents if counts[one] > 1), path) for _, path in labels}
        self._collections: dict[Path, list[Labelled]] = defaultdict(list)
        for case, path in labels:
            self._collections[self._folders[path]].append((case, path))
        self._doubts: dict[Path, str | None] = {}

    def require_settled(self, path: Path) -> None:
        """Refuse a label whose neighbours cast doubt on the usual numbering."""
        if not (folder := self._folders.get(path)):
            return
        if folder not in self._doubts:
            labels = self._collections[folder]
            self._doubts[folder] = self._doubt_of_values(labels) or self._doubt_of_scans(labels)
        if doubt := self._doubts[folder]:
            raise Refusal(f"The numbering of the labels in its folder is in doubt: {doubt}. {STATE_THE_NUMBERING}")

    def _doubt_of_values(self, labels: list[Labelled]) -> str | None:
        task = labels[0][0].task
        holders = {value: case.id for case, path in reversed(labels) for value in self._values(path)}
        for value, name in task.other_values.items():
            if value in holders and (usual := task.labels[name]) in holders:
                return (
                    f"{holders[usual]} holds the value {usual} and {holders[value]} the value {value}, "
                    f"and only one of those can be {name}. Keep collections that differ in separate folders"
                )
        return None

    def _values(self, path: Path) -> list[int]:
        def read() -> list[int]:
            with suppress(Refusal):
                values = values_in_file(path)
                # A lone value may be an outline, which is refused by itself and says nothing of the classes.
                return sorted(values) if len(values) > 1 else []
            return []

        return self._memo.answer(("values", path, stamp_of(path)), read)

    def _doubt_of_scans(self, labels: list[Labelled]) -> str | None:
        witnesses = [(case, path) for case, path in labels if self._values(path)][:MOST_WITNESSES]
        against = {case.id: doubt for case, path in witnesses if (doubt := self._contradiction(case, path))}
        if len(witnesses) < 2 or 2 * len(against) <= len(witnesses):
            return None
        case_id, doubt = next(iter(against.items()))
        return f"in {case_id} and others, {doubt}"

    def _contradiction(self, case: Case, path: Path) -> str | None:
        def compare() -> str | None:
            with suppress(Refusal):
                return contradiction_in(case, read_label(path, [case.task], case.grids))
            return None

        return self._memo.answer(("contradiction", path, stamp_of(path), case.stamp), compare)
