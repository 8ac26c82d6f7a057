"""Finding the case that a label file among the scans belongs to."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.formats import split_name
from vessel_tumor.imaging.names import UNKNOWN, parse_name, strip_label_word, words
from vessel_tumor.store.cases.groups import FileGroup, Skipped
from vessel_tumor.store.cases.listing import home_of
from vessel_tumor.tasks import BUILT_IN, default_task

LABEL_FOLDERS = {
    *("labels", "label", "labelstr", "labelsts", "segmentations", "segmentation", "seg", "segs"),
    *("gt", "groundtruth", "ground_truth", "annotations", "derivatives"),
}
# A folder that has one of these words in its name, as images_segm has, serves the scans in the folders beside it.
LABEL_WORDS = {*LABEL_FOLDERS, "segm", "annotation"} - {"derivatives"}
BY_A_PROGRAM = re.compile(r"auto|pred|infer|model|output|result|pseudo", re.IGNORECASE)
# Words in a label's name that say what it marks, not whose it is.
TOPICS = {
    spelling: task for name, task in BUILT_IN.items() for spelling in (name, f"{name}s", name.replace("or", "our"))
}


def attach_labels(root: Path, groups: list[FileGroup], labels: list[Path]) -> list[Skipped]:
    """Give each group its label. Returns the files that belong to none."""
    owners = _Owners(root, groups, labels)
    skipped = []
    claims: dict[int, tuple[FileGroup, list[Path]]] = {}
    for path in labels:
        try:
            group = owners.of(path)
        except Refusal as refusal:
            skipped.append(Skipped(path, str(refusal)))
        else:
            claims.setdefault(id(group), (group, []))[1].append(path)
    for group, paths in claims.values():
        finished = [path for path in paths if path.parent.name.lower() == "final"] or paths
        if len(finished) == 1:
            group.label = finished[0]
            skipped += [Skipped(path, "The label in labels/final counts.") for path in paths if path != group.label]
        else:
            reason = f"{' and '.join(path.name for path in paths)} label the same case. Keep one."
            skipped += [Skipped(path, reason) for path in paths]
    return skipped


class _Owners:
    def __init__(self, root: Path, groups: list[FileGroup], labels: list[Path]) -> None:
        self._root = root
        self._label_counts = Counter(home_of(path, root) for path in labels)
        self._in_folder: dict[Path, list[FileGroup]] = defaultdict(list)
        self._below: dict[tuple[Path, tuple[str, ...]], list[FileGroup]] = defaultdict(list)
        for group in groups:
            self._in_folder[group.folder].append(group)
            names = {words(group.name), words(group.patient or group.folder.name)} - {()}
            for folder in self._places(group.folder):
                for name in names:
                    self._below[folder, name].append(group)

    def _places(self, folder: Path) -> Iterator[Path]:
        return (place for place in (folder, *folder.parents) if place.is_relative_to(self._root))

    def of(self, path: Path) -> FileGroup:
        # A folder of labels serves the scans under its parent; any other label serves those under its own folder.
        homes = [place for place in self._places(path.parent) if place.name.lower() in LABEL_FOLDERS]
        folder = home_of(path, self._root)
        if not homes and folder not in self._in_folder and _is_for_labels(folder):
            homes = [folder]
        scope = homes[-1].parent if homes and homes[-1] != self._root else folder
        stem = split_name(path.name)[0]
        name = parse_name(stem)
        patient = words(name.patient)
        plain = tuple(word for word in patient if word not in TOPICS and word != "manual")
        spellings = (words(stem), words(strip_label_word(stem)), patient, plain)
        spelling = next((spelling for spelling in spellings if (scope, spelling) in self._below), ())
        found = self._below.get((scope, spelling), [])
        if not found and plain in ((), words(scope.name)):
            # p1/p1_seg may label p1/scan_flair, but never p1/p2_flair.
            beside = self._in_folder.get(scope, [])
            found = [group for group in beside if not plain or not any(map(str.isdigit, group.name))]
        if not found and self._label_counts[folder] == len(beside := self._in_folder.get(folder, [])) == 1:
            # The one label in a patient's folder is theirs, unless it has another's number.
            found = [group for group in beside if not _is_renumbered(plain, group)]
        tasks = [TOPICS[word] for word in patient if word in TOPICS and word not in spelling]
        for task in [*tasks, *([default_task(name.sequence)] if name.sequence != UNKNOWN else [])]:
            found = [group for group in found if task in map(default_task, group.sequences)]
        # The nearest scans, then the one so named, then BraTS's habit of one _seg for a set of sequences.
        found = [group for group in found if group.folder == folder] or found
        found = [group for group in found if words(group.name) == patient] or found
        if len({group.folder for group in found}) == 1:
            found = [group for group in found if group.is_prefix] or found
        if len(found) != 1:
            raise Refusal(f"It is a label, but its name fits {len(found) or 'no'} cases. Name it <case>_seg.")
        return found[0]


def _is_for_labels(folder: Path) -> bool:
    return not LABEL_WORDS.isdisjoint(words(folder.name)) and not BY_A_PROGRAM.search(folder.name)


def _is_renumbered(label: tuple[str, ...], group: FileGroup) -> bool:
    """Return whether a label's name is like the group's but for its numbers, as p2 is like p1."""

    def pattern(name: tuple[str, ...]) -> str:
        return re.sub(r"\d+", "0", "".join(name))

    own = words(group.name or group.folder.name)
    shorter = min(len(label), len(own))
    return pattern(label[:shorter]) == pattern(own[:shorter]) and label[:shorter] != own[:shorter]
