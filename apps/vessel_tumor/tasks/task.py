"""A task, and what follows from its classes and regions."""

import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache, cached_property
from typing import Literal

from vessel_tumor.recipes import Recipe
from vessel_tumor.tasks import methods
from vessel_tumor.tasks.schema import Appearance, Code, Method, TaskFile, fold_class_name, read_task_file

# For a class that states no colour, by its value.
PALETTE = (
    *("#eb3c32", "#28c896", "#f0e132", "#c864ff", "#ff9628", "#32dcf0", "#ff82be", "#96dc32"),
    *("#8c5aff", "#c89664", "#00a0a0", "#ffc8a0", "#a0a0ff", "#b4283c", "#64a050", "#dcdcdc"),
    *("#1e50c8", "#ff00c8", "#00ff50", "#826400", "#78ffd2", "#780078", "#ff6464", "#006446"),
    *("#ffff96", "#5a8caa", "#d2b4ff", "#aa5000", "#b4b400", "#ff0064", "#787878", "#aad7ff"),
)
OUTLINE_COLOUR = "#4682ff"
# DICOM keeps the schemes that start with 99 for local codes.
LOCAL_SCHEME = "99VESSELTUMOR"


@dataclass(frozen=True, eq=False)
class Task:
    """Equal files give the very same object, so tasks are compared by identity."""

    name: str
    # The file that it was read from.
    text: str
    description: str
    # Patterns for the ids of the cases that it claims.
    cases: tuple[str, ...]
    # Channel order. The first one that a case has gives the case its grid.
    sequences: tuple[str, ...]
    # By sequence: words for it in file names and series descriptions, besides those that the app knows.
    spellings: Mapping[str, tuple[str, ...]]
    # A case needs one of these sequences; the others may be missing. Empty if it needs them all.
    needs_one_of: tuple[str, ...]
    # Without this sequence, only the outermost region can be told.
    parts_need: str | None
    method: Method
    register: bool
    strip: bool
    clicks: Literal["lesion", "tube"]
    measures: Literal["lesions", "centrelines"]
    can_be_empty: bool
    # Patterns for the ids of the cases that candidates are judged on, and never trained on.
    validation: tuple[str, ...]
    # Whether every promotion waits for an admin.
    approval: bool
    # The classes with their voxel values, in that order. A voxel has one class.
    labels: Mapping[str, int]
    # The classes that older labels say nothing of.
    added: frozenset[str]
    # What a network predicts, each with the classes that it holds: the stated regions, and each class that is not just
    # what is left of one. A region comes before those inside it.
    regions: Mapping[str, tuple[str, ...]]
    # Other names that people give to classes and regions.
    synonyms: Mapping[str, tuple[str, ...]]
    # Names that mean the outline when they are a label's only class.
    outline_names: tuple[str, ...]
    # Other voxel values in use for a class, in files that carry no names.
    other_values: Mapping[int, str]
    colours: Mapping[str, str]
    # In a DICOM SEG: the segments' category, and each class's or region's type.
    category: Code
    codes: Mapping[str, Code]

    def __reduce__(self) -> tuple[object, ...]:
        return parse_task, (self.name, self.text)

    def __repr__(self) -> str:
        return f"Task({self.name!r})"

    def claims(self, case_id: str) -> bool:
        return _matches(case_id, self.cases)

    def validates_on(self, case_id: str) -> bool:
        return _matches(case_id, self.validation)

    def can_use(self, sequences: Collection[str]) -> bool:
        """Return whether a case with these sequences shows the target."""
        if self.needs_one_of:
            return any(name in sequences for name in self.needs_one_of)
        return all(name in sequences for name in self.sequences)

    @cached_property
    def outline(self) -> dict[str, int]:
        """The name and value of a mask that gives the first region but not its parts. Empty if that has none."""
        name, labels = next(iter(self.regions.items()))
        return {name: len(self.labels) + 1} if len(labels) > 1 else {}

    @cached_property
    def names(self) -> dict[str, int]:
        """Every voxel value that a mask may hold."""
        return {**self.labels, **self.outline}

    def values_of(self, name: str) -> list[int]:
        """Return the voxel values of a region or a class."""
        members = {name, *self.regions.get(name, ())}
        return [value for label, value in self.names.items() if label in members]

    @cached_property
    def parents(self) -> list[int | None]:
        """For each region, the index of the smallest one round it."""
        members = [{*labels} for labels in self.regions.values()]
        return [max((index for index, other in enumerate(members) if own < other), default=None) for own in members]

    @cached_property
    def roots(self) -> list[int]:
        """The indices of the regions that lie in no other."""
        return [index for index, parent in enumerate(self.parents) if parent is None]

    def shell_value(self, region: str) -> int:
        """Return the value of a voxel that lies in this region and in none inside it."""
        own = {*self.regions[region]}
        inner = {label for labels in self.regions.values() if {*labels} < own for label in labels}
        (label,) = own - inner
        return self.labels[label]

    @cached_property
    def recipes(self) -> Mapping[str, Recipe]:
        """The method's recipes, fitted to this task's sequences and regions."""
        fitting = methods.Fit(len(self.regions), self.parents[1:2] == [0], bool(self.needs_one_of))
        is_glioma = "whole_tumor" in self.outline and "tumor_core" in self.regions
        return methods.recipes_of(self.method, fitting, is_glioma=is_glioma, is_angiogram=self.sequences == ("tof",))


@cache
def parse_task(name: str, text: str) -> Task:
    """Parse a TOML file's text. Raises a refusal that states the first rule that it breaks."""
    file = read_task_file(name, text)
    labels = dict(sorted(((label, table.value) for label, table in file.labels.items()), key=lambda entry: entry[1]))
    tables: dict[str, Appearance] = {**file.labels, **file.regions}
    palette = {label: PALETTE[(value - 1) % len(PALETTE)] for label, value in labels.items()}
    added = frozenset(label for label, table in file.labels.items() if table.added)
    # A class takes its own name from another's synonyms. An added class takes its synonyms too.
    taken = [*tables, *(synonym for label in added for synonym in tables[label].synonyms)]
    return Task(
        name=name,
        text=text,
        description=file.description,
        cases=file.cases,
        sequences=file.sequences,
        spellings=file.spellings,
        needs_one_of=file.needs_one_of,
        parts_need=file.parts_need,
        method=file.method,
        register=file.should_register,
        strip=file.strip,
        clicks=file.clicks,
        measures=file.measures,
        can_be_empty=file.can_be_empty,
        validation=file.validation,
        approval=file.approval,
        labels=labels,
        added=added,
        regions=_predicted_regions(file, labels),
        synonyms={own: _without(table.synonyms, tables if own in added else taken) for own, table in tables.items()},
        outline_names=_without(file.outline_names, taken),
        other_values={value: label for label, table in file.labels.items() for value in table.other_values},
        colours={own: table.colour or palette.get(own, OUTLINE_COLOUR) for own, table in tables.items()},
        category=file.category,
        codes={own: table.code or _local_code(own) for own, table in tables.items()},
    )


def _without(names: tuple[str, ...], taken: Collection[str]) -> tuple[str, ...]:
    folded = {*map(fold_class_name, taken)}
    return tuple(name for name in names if fold_class_name(name) not in folded)


def _matches(case_id: str, patterns: Collection[str]) -> bool:
    return any(fnmatchcase(case_id.casefold(), pattern.casefold()) for pattern in patterns)


def _local_code(name: str) -> Code:
    """Return a DICOM code for a name. Its value has room for 16 characters, so a long name ends in a digest."""
    value = name if len(name) <= 16 else f"{name[:7]}-{zlib.crc32(name.encode()):08x}"
    return value, LOCAL_SCHEME, name.replace("_", " ")


def _predicted_regions(file: TaskFile, labels: Mapping[str, int]) -> dict[str, tuple[str, ...]]:
    stated = {name: tuple(label for label in labels if label in region.labels) for name, region in file.regions.items()}
    regions: dict[str, tuple[str, ...]] = {}

    def add_within(outer: tuple[str, ...], is_region: bool) -> None:
        inside = {name: held for name, held in stated.items() if {*held} <= {*outer} and name not in regions}
        for name, held in inside.items():
            if name not in regions and not any({*held} < {*other} for other in inside.values()):
                regions[name] = held
                add_within(held, True)
        rest = [label for label in outer if not any(label in held for held in inside.values())]
        # A region's first class of its own needs no channel: it is wherever nothing else of the region is.
        if is_region:
            rest = rest[1:]
        regions.update({label: (label,) for label in rest})

    add_within(tuple(labels), False)
    return regions
