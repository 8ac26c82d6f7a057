"""Whether tumour labels whose values have no names are numbered as BraTS numbers them. A folder is judged as one."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.geometry import Volume
from vessel_tumor.imaging.labels import Label, read_label, values_in_file
from vessel_tumor.imaging.tumor_anatomy import contradiction, has_glioma_classes
from vessel_tumor.store.cases.case import Case
from vessel_tumor.store.cases.listing import exact_stamp_of
from vessel_tumor.store.memo import Memo

# So many of a folder's labels are compared with their scans to judge the folder. Each is also compared when read.
MOST_WITNESSES = 8
STATE_THE_NUMBERING = (
    'State what the values mean in a dataset.json beside the scans, as {"labels": {"edema": 1, "enhancing_tumor": 2}} '
    "with your own values, or in label_info when you submit a label."
)
Labelled = tuple[Case, Path]


def contradiction_in(case: Case, label: Label, volumes: Mapping[str, Volume] | None = None) -> str | None:
    scan = (volumes or case.read(["t1c"]))["t1c"] if "t1c" in case.sequences else None
    return contradiction(label.task, label.volume, scan)


def require_plausible(case: Case, label: Label, volumes: Mapping[str, Volume] | None = None) -> None:
    """Refuse a label that was read by the usual numbering, if its scan speaks against that."""
    if label.unnamed and has_glioma_classes(label.task) and (doubt := contradiction_in(case, label, volumes)):
        raise Refusal(f"The label's values are not numbered as in BraTS: {doubt}. {STATE_THE_NUMBERING}")


class Numbering:
    def __init__(self, labels: Sequence[Labelled], memo: Memo) -> None:
        """Settle the numbering. `labels` are all the label files of one task that have no names."""
        self._memo = memo
        # A label's collection is the nearest folder that holds another one too: most patients have their own folder.
        counts = Counter(folder for _, path in labels for folder in path.parents)
        self._folders = {path: next((one for one in path.parents if counts[one] > 1), path) for _, path in labels}
        self._collections: dict[Path, list[Labelled]] = defaultdict(list)
        for case, path in labels:
            self._collections[self._folders[path]].append((case, path))
        # By a collection's first label: a case that holds each value.
        self._holders: dict[Path, dict[int, str]] = {}
        self._doubts: dict[Path, str | None] = {}

    def has_own_values(self, path: Path) -> bool:
        """Return whether the label's folder uses a value for the task's own class of that value, not for another."""
        labels = self._collections.get(self._folders.get(path, path))
        return bool(labels and any(value in labels[0][0].task.labels.values() for value, _ in self._clashes(labels)))

    def require_settled(self, path: Path) -> None:
        """Refuse a label whose neighbours cast doubt on the usual numbering."""
        if doubt := self.doubt(path):
            raise Refusal(f"The numbering of the labels in its folder is in doubt: {doubt}. {STATE_THE_NUMBERING}")

    def doubt(self, path: Path) -> str | None:
        """Return what speaks against the usual numbering in the label's folder."""
        if not (folder := self._folders.get(path)):
            return None
        if folder not in self._doubts:
            labels = self._collections[folder]
            self._doubts[folder] = (
                self._doubt_of_values(labels) or self._lack_of_evidence(labels) or self._doubt_of_scans(labels)
            )
        return self._doubts[folder]

    def _clashes(self, labels: list[Labelled]) -> Iterator[tuple[int, str]]:
        """Yield each other value of a class that the labels hold beside the class's own, with the words to say so."""
        task = labels[0][0].task
        if (holders := self._holders.get(labels[0][1])) is None:
            found = {value: case.id for case, path in reversed(labels) for value in self._values(path)}
            holders = self._holders[labels[0][1]] = found
        for value, name in task.other_values.items():
            if value in holders and (usual := task.labels[name]) in holders:
                yield (
                    value,
                    f"{holders[usual]} holds the value {usual} and {holders[value]} the value {value}, "
                    f"and only one of those can be {name}. Keep collections that differ in separate folders",
                )

    def _doubt_of_values(self, labels: list[Labelled]) -> str | None:
        own = labels[0][0].task.labels.values()
        return next((doubt for value, doubt in self._clashes(labels) if value not in own), None)

    def _lack_of_evidence(self, labels: list[Labelled]) -> str | None:
        """Return the doubt about labels of just 1 and 2, which only a contrast T1 tells from HD-GLIO's."""
        if not has_glioma_classes(labels[0][0].task) or any("t1c" in case.sequences for case, _ in labels):
            return None
        if {value for _, path in labels for value in self._values(path)} != {1, 2}:
            return None
        return "they hold only 1 and 2, and there is no contrast T1 to show whether 2 is edema or enhancing tumour"

    def _values(self, path: Path) -> list[int]:
        def read() -> list[int]:
            with suppress(Refusal):
                values = values_in_file(path)
                # A lone value may be an outline, which is refused by itself and says nothing of the classes.
                return sorted(values) if len(values) > 1 else []
            return []

        return self._memo.answer(("values", path, exact_stamp_of(path)), read)

    def _doubt_of_scans(self, labels: list[Labelled]) -> str | None:
        witnesses = [(case, path) for case, path in labels if self._values(path)][:MOST_WITNESSES]
        against = {case.id: doubt for case, path in witnesses if (doubt := self._contradiction(case, path))}
        if len(witnesses) < 2 or 2 * len(against) <= len(witnesses):
            return None
        case_id, doubt = next(iter(against.items()))
        return f"in {case_id} and others, {doubt}"

    def _contradiction(self, case: Case, path: Path) -> str | None:
        own_values = self.has_own_values(path)

        def compare() -> str | None:
            with suppress(Refusal):
                return contradiction_in(case, read_label(path, [case.task], case.grids, own_values=own_values))
            return None

        return self._memo.answer(
            ("contradiction", path, exact_stamp_of(path), case.cache_key, case.task.text, own_values), compare
        )
