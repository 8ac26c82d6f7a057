"""The form of a task's TOML file, and the rules that it must keep."""

import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches
from itertools import combinations
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError

from vessel_tumor.errors import Refusal

MOST_CLASSES, MOST_SEQUENCES, MOST_CHARACTERS = 32, 8, 1 << 16
NAME = re.compile(r"[a-z][a-z0-9_]{0,47}")
NAME_RULE = "must be lower-case letters, digits and underscores, and start with a letter"
# Viewers have segments of these names, or send options under them. Clicks are sent under a class's name.
RESERVED_CLASSES = {
    *("background", "foreground", "ignore", "to_check", "checked_slices", "background_scribbles"),
    *("foreground_scribbles", "label", "label_info", "model", "image", "version", "device", "sequence", "sequences"),
    *("series", "roi", "slice", "slices", "frames", "shown", "client_id"),
}
# The server has models of these endings for each task.
RESERVED_ENDINGS = ("_slices", "_clicks", "_scribbles")

Text = Annotated[str, StringConstraints(min_length=1, max_length=200, pattern=r"^[^\x00-\x1f]+$")]
# A DICOM code: its value, scheme and meaning.
Code = tuple[
    Annotated[str, StringConstraints(pattern=r"^[\w.-]{1,16}$")],
    Annotated[str, StringConstraints(pattern=r"^[\w.-]{1,16}$")],
    Annotated[str, StringConstraints(pattern=r"^[ -\[\]-~]{1,64}$")],
]
Method = Literal["nnret", "uur_cgan"]
# What pydantic would give as a pattern, or in Python's words.
CODE_FORM = (
    'a value, a scheme and a meaning in ASCII, of up to 16, 16 and 64 characters: ["6574001", "SCT", "Necrosis"]'
)
FORMS = {"code": CODE_FORM, "category": CODE_FORM, "colour": 'red, green and blue in hexadecimal: "#eb3c32"'}
PLAIN_ERRORS = {
    "missing": "it is missing",
    "too_short": "it must not be empty",
    "tuple_type": "it must be a list, in square brackets",
    "string_type": "it takes text, in quotes",
    "string_pattern_mismatch": "it must be text on one line",
}


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Appearance(_Table):
    colour: Annotated[str, StringConstraints(pattern=r"^#[0-9a-fA-F]{6}$")] | None = None
    code: Code | None = None
    synonyms: tuple[Text, ...] = ()


class LabelTable(Appearance):
    value: int
    other_values: tuple[Annotated[int, Field(gt=0)], ...] = ()
    added: bool = False


class RegionTable(Appearance):
    labels: tuple[str, ...]


class TaskFile(_Table):
    description: Text
    cases: tuple[Text, ...] = ()
    sequences: tuple[str, ...] = Field(min_length=1, max_length=MOST_SEQUENCES)
    spellings: dict[str, tuple[Text, ...]] = {}
    needs_one_of: tuple[str, ...] = ()
    parts_need: str | None = None
    method: Method
    should_register: bool = Field(alias="register")
    strip: bool
    clicks: Literal["lesion", "tube"]
    measures: Literal["lesions", "centrelines"]
    can_be_empty: bool = True
    category: Code = ("85756007", "SCT", "Tissue")
    outline_names: tuple[Text, ...] = ()
    validation: tuple[Text, ...] = ()
    approval: bool = False
    labels: dict[str, LabelTable] = Field(min_length=1, max_length=MOST_CLASSES)
    regions: dict[str, RegionTable] = Field(default={}, max_length=MOST_CLASSES)


def fold_class_name(name: str) -> tuple[str, ...]:
    """Return a name's words as labels are matched by them: case, separators and British spelling do not count."""
    plain = name.casefold().replace("tumour", "tumor").replace("nonenhancing", "non enhancing")
    return tuple(re.findall(r"[^\W_]+", plain))


def read_task_file(name: str, text: str) -> TaskFile:
    """Parse and check a task's file. Raises a refusal that states the first rule that it breaks."""
    try:
        if len(text) > MOST_CHARACTERS:
            raise ValueError(f"it is longer than {MOST_CHARACTERS:,} characters")
        file = TaskFile.model_validate(tomllib.loads(text))
        fault = next(_broken_rules(name, file), None)
    except ValidationError as error:
        fault = _describe_error(error)
    except (ValueError, RecursionError) as error:
        fault = f"it is not valid TOML: {error}"
    if fault:
        raise Refusal(f"The task file {name[:64]}.toml cannot be used: {fault}.")
    return file


def _describe_error(error: ValidationError) -> str:
    """State one fault in the file's own terms. A misspelt key comes first, since it also makes another go missing."""
    first = min(error.errors(), key=lambda one: one["type"] != "extra_forbidden")
    keys = [key for key in first["loc"] if isinstance(key, str)]
    if first["type"] == "extra_forbidden":
        rule = _unknown_key_rule(keys)
    elif len(keys) != 2 and keys[-1] in FORMS:
        rule = f"it must be {FORMS[keys[-1]]}"
    else:
        rule = PLAIN_ERRORS.get(first["type"], first["msg"])
    return f"{'.'.join(keys)}: {rule}"


def _unknown_key_rule(keys: list[str]) -> str:
    tables: dict[str, type[_Table]] = {"labels": LabelTable, "regions": RegionTable}
    known = _keys_of(tables[keys[0]] if len(keys) > 1 else TaskFile)
    if keys[-1] in _keys_of(TaskFile):
        return "this key belongs above the first [table] of the file"
    if similar := get_close_matches(keys[-1], known, 1):
        return f"there is no such key. Write {similar[0]}, if you meant that"
    return f"there is no such key. Choose from {', '.join(known)}"


def _keys_of(table: type[_Table]) -> list[str]:
    return [field.alias or name for name, field in table.model_fields.items()]


def _broken_rules(name: str, file: TaskFile) -> Iterator[str]:
    if not NAME.fullmatch(name) or name == "any" or name.endswith(RESERVED_ENDINGS):
        yield f"a task's name {NAME_RULE}. It cannot be `any`, or end with {', '.join(RESERVED_ENDINGS)}"
    yield from _broken_sequence_rules(file)
    yield from _broken_class_rules(file)
    yield from _broken_region_rules(file)
    yield from _ambiguities(file)


def _broken_sequence_rules(file: TaskFile) -> Iterator[str]:
    sequences = file.sequences
    for sequence in sequences:
        if not NAME.fullmatch(sequence) or sequence in ("unknown", "default"):
            yield f"the sequence {sequence!r} {NAME_RULE}"
    if len({*sequences}) < len(sequences):
        yield "a sequence is listed twice"
    if "tof" in sequences and len(sequences) > 1:
        yield "an angiogram is a case by itself, so `tof` cannot be listed with other sequences"
    named = {"spellings": file.spellings, "needs_one_of": file.needs_one_of, "parts_need": [file.parts_need]}
    for key, names in named.items():
        if strangers := [name for name in names if name and name not in sequences]:
            yield f"{key} names {strangers[0]!r}, which is not among the sequences"
    if file.parts_need and not (file.regions and file.needs_one_of):
        yield "parts_need takes a region, and a needs_one_of that says what may be missing"


def _broken_class_rules(file: TaskFile) -> Iterator[str]:
    for name in (*file.labels, *file.regions):
        if not NAME.fullmatch(name):
            yield f"the name {name!r} {NAME_RULE}"
        if name in RESERVED_CLASSES:
            yield f"the name {name!r} has another meaning in the viewers"
    if shared := file.labels.keys() & file.regions.keys():
        yield f"{min(shared)!r} names both a class and a region"
    if sorted(label.value for label in file.labels.values()) != list(range(1, len(file.labels) + 1)):
        yield f"the classes' values must be 1 to {len(file.labels)}, each once, since Slicer goes by position"
    if all(label.added for label in file.labels.values()):
        yield "at least one class must not be `added`"


def _broken_region_rules(file: TaskFile) -> Iterator[str]:
    members = {name: {*region.labels} for name, region in file.regions.items()}
    for name, labels in members.items():
        if strangers := labels - file.labels.keys():
            yield f"the region {name} lists {min(strangers)!r}, which is no class"
        if len(labels) < 2:
            yield f"the region {name} must hold at least two classes"
        if labels == {label for other in members.values() if other < labels for label in other}:
            yield f"the region {name} must hold a class that none of the regions inside it holds"
    for (first, one), (second, other) in combinations(members.items(), 2):
        if one & other and not (one < other or other < one):
            yield f"the regions {first} and {second} must be apart, or one must lie inside the other"
    if file.outline_names and not file.regions:
        yield "outline_names takes a region, whose outline they name"


def _ambiguities(file: TaskFile) -> Iterator[str]:
    """Yield each name, spelling or voxel value that is given two meanings."""
    tables: dict[str, Appearance] = {**file.labels, **file.regions}
    added = {name for name, label in file.labels.items() if label.added}
    # An added class may take a synonym from an older one.
    kinds: list[tuple[str, Mapping[str, Sequence[object]]]] = [
        ("name", {name: [name] for name in tables}),
        ("synonym", {name: table.synonyms for name, table in tables.items() if name not in added}),
        ("synonym", {name: table.synonyms for name, table in tables.items() if name in added}),
        ("spelling", file.spellings),
        ("other value", {name: label.other_values for name, label in file.labels.items()}),
    ]
    for kind, entries in kinds:
        owners: dict[tuple[str, ...], str] = {}
        for name, words in entries.items():
            for word in words:
                if (owner := owners.setdefault(fold_class_name(str(word)), name)) != name:
                    yield f"the {kind} {word!r} would mean both {owner} and {name}"
