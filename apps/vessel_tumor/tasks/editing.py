"""Writing a new task's file, and adding a class to one. Both keep to what a person would type."""

import json
import re
import tomllib
from collections.abc import Sequence
from contextlib import suppress

from vessel_tumor.errors import Conflict, Refusal
from vessel_tumor.tasks.schema import NAME, NAME_RULE, Method
from vessel_tumor.tasks.task import PALETTE, Task, parse_task

# What collections call the classes that teams most often define.
USUAL_SYNONYMS = {
    "resection_cavity": ("rc", "cavity"),
    "cyst": ("cc", "cystic component"),
    "artery": ("arteries",),
    "vein": ("veins",),
}


def _toml(value: object) -> str:
    """JSON writes strings, lists and booleans as TOML does."""
    return json.dumps(value, ensure_ascii=False)


def _class_table(name: str, value: int, *more: str) -> str:
    if not NAME.fullmatch(name):
        raise Refusal(f"The name of the class {name!r} {NAME_RULE}.")
    colour, synonyms = PALETTE[(value - 1) % len(PALETTE)], USUAL_SYNONYMS.get(name, ())
    lines = [
        f"[labels.{name}]",
        f"value = {value}",
        f"colour = {_toml(colour)}",
        f"synonyms = {_toml(synonyms)}",
        *more,
    ]
    return "\n" + "".join(f"{line}\n" for line in lines)


def new_task(
    name: str, sequences: Sequence[str], labels: Sequence[str], cases: Sequence[str], method: Method | None = None
) -> Task:
    """Return a task of exclusive classes. Without a `method`, angiograms get UUr-cGAN and all else NNRET."""
    method = method or ("uur_cgan" if "tof" in sequences else "nnret")
    is_tube = method == "uur_cgan"
    targets = ", ".join(labels).replace("_", " ").capitalize()
    settings = {
        "description": f"{targets} in {', '.join(sequences).upper()}"[:200],
        "cases": list(cases),
        "sequences": list(sequences),
        "method": method,
        "register": not is_tube,
        "strip": not is_tube,
        "clicks": "tube" if is_tube else "lesion",
        "measures": "centrelines" if is_tube else "lesions",
        "can_be_empty": not is_tube,
    }
    text = "# docs/tasks.md explains each key.\n" + "".join(f"{key} = {_toml(one)}\n" for key, one in settings.items())
    if len({*labels}) < len(labels):
        raise Refusal("A class is listed twice.")
    # A single class often comes as a mask of 0 and 255.
    more = ["other_values = [255]"] if len(labels) == 1 else []
    return parse_task(name, text + "".join(_class_table(label, value, *more) for value, label in enumerate(labels, 1)))


def with_setting(task: Task, key: str, value: object) -> Task:
    """Return the task with one top-level key set: where its file had the key, or else before the first other key."""
    statements, line = _statements(task.text), f"{key} = {_toml(value)}\n"
    keys = [next(iter(tomllib.loads(statement)), None) for statement in statements]
    if key in keys:
        statements[keys.index(key)] = line
    else:
        statements.insert(next(index for index, other in enumerate(keys) if other), line)
    return parse_task(task.name, "".join(statements))


def _statements(text: str) -> list[str]:
    """Split valid TOML into its lines, but keep a value that spans several in one piece."""
    statements, pending = [], ""
    for line in re.findall(r".*\n|.+", text):
        pending += line
        with suppress(tomllib.TOMLDecodeError):
            tomllib.loads(pending)
            statements.append(pending)
            pending = ""
    return statements


def with_class(task: Task, name: str) -> Task:
    """Return the task with one more exclusive class. The rest of its file stays as it was written."""
    if name in task.colours:
        raise Conflict(f"The task {task.name} already has {name}.")
    return parse_task(
        task.name, task.text.rstrip("\n") + "\n" + _class_table(name, len(task.labels) + 1, "added = true")
    )
