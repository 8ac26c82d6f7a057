"""Model versions: immutable folders, and a log of which one is served."""

import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from vessel_tumor.errors import Conflict, NotFound, SystemFault
from vessel_tumor.store.database import Database, now
from vessel_tumor.store.files import replacing, sha256, sync_folder, unfinished
from vessel_tumor.store.models.cards import Card
from vessel_tumor.tasks import BUILT_IN, Task

SHIPPED_STARTERS = Path(__file__).parents[2] / "weights"
CARD, WEIGHTS, INT8 = "card.json", "weights.safetensors", "int8.onnx"
STARTER = "starter"


def starters_named(text: str | None) -> Path | None:
    """Return the folder of starters that an admin named: the shipped ones by default, and None for "none"."""
    if not text or text == "none":
        return None if text else SHIPPED_STARTERS
    if not any(Path(text).glob(f"*/{CARD}")):
        raise NotFound(f"{text} holds no starter model. Expected, for example, tumor/{CARD} in it.")
    return Path(text)


@dataclass(frozen=True)
class Version:
    card: Card
    weights: Path

    @property
    def id(self) -> str:
        return self.card.id

    @property
    def int8(self) -> Path | None:
        return None if self.card.int8_dice_lost is None else self.weights.with_name(INT8)


class VersionStore:
    def __init__(self, folder: Path, database: Database, starters: Path | None) -> None:
        self._folder, self._database, self._starters = folder, database, starters
        self._opened: dict[Path, Version] = {}

    def trained_ids(self, task: Task) -> list[str]:
        """Return the ids of the versions in the workspace, the oldest first."""
        names = [path.name for path in (self._folder / task.name).glob("v*") if re.fullmatch(r"v\d+", path.name)]
        return sorted(names, key=lambda name: int(name[1:]))

    def starter(self, task: Task) -> Version | None:
        folder = self._starters / task.name if self._starters else None
        return self._open(folder) if folder and (folder / CARD).exists() else None

    def nearest_starter(self, task: Task) -> Version | None:
        """Return the task's own starter or, failing that, one of its method that knows some of its sequences."""
        alike = (other for other in BUILT_IN.values() if other.method == task.method)
        near = [other for other in alike if {*other.sequences} & {*task.sequences}]
        return next(filter(None, map(self.starter, (task, *near))), None)

    def all(self, task: Task) -> list[Version]:
        starter = self.starter(task)
        return [*([starter] if starter else []), *(self.get(task, name) for name in self.trained_ids(task))]

    def served(self, task: Task) -> Version | None:
        name = self._served_name(task)
        return self.starter(task) if name == STARTER else self.get(task, name)

    def served_id(self, task: Task) -> str | None:
        if (name := self._served_name(task)) != STARTER:
            return name
        return starter.id if (starter := self.starter(task)) else None

    def choices(self, task: Task) -> list[str]:
        return ["served", "latest", *([STARTER] if self.starter(task) else []), *self.trained_ids(task)]

    def get(self, task: Task, name: str = "served") -> Version:
        trained, starter = self.trained_ids(task), self.starter(task)
        if name == "latest" and trained:
            name = trained[-1]
        if name in trained:
            return self._open(self._folder / task.name / name)
        if starter and name in (STARTER, starter.id):
            return starter
        if name not in ("served", "latest"):
            choices = ", ".join(self.choices(task))
            raise NotFound(f"The {task.name} model has no version {name!r}. Choose from: {choices}.")
        if served := self.served(task):
            return served
        raise Conflict(f"No {task.name} model is served yet. Submit a label and train one.")

    def cases_learned(self, task: Task, version: Version | None) -> set[str]:
        """Return the ids of this workspace's cases that the version or its ancestors trained on."""
        ids, trained = set[str](), self.trained_ids(task)
        name = version.id if version else None
        # A damaged ancestor must not stop all training.
        with suppress(SystemFault):
            while name in trained and not (card := self.get(task, name).card).imported_as:
                ids.update(use.case for use in card.trained_on)
                trained.remove(name)
                name = card.started_from
        return ids

    def add(self, task: Task, card: Card, weights: bytes, int8: bytes | None = None) -> Version:
        """Store a version under the next free id. It appears whole or not at all."""
        partial = unfinished(self._folder / task.name / "version")
        try:
            return self.get(task, self._store(partial, task, card, weights, int8))
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def _store(self, partial: Path, task: Task, card: Card, weights: bytes, int8: bytes | None) -> str:
        checksums = {}
        for file, content in ((WEIGHTS, weights), (INT8, int8)):
            if content:
                with replacing(partial / file) as path:
                    path.write_bytes(content)
                checksums[file] = sha256(partial / file)
        with self._database.writing():
            name = f"v{max((int(name[1:]) for name in self.trained_ids(task)), default=0) + 1}"
            card = card.model_copy(update={"id": name, "checksums": checksums})
            with replacing(partial / CARD) as path:
                path.write_text(card.model_dump_json(indent=1), encoding="utf-8")
            for path in partial.iterdir():
                path.chmod(0o444)
            partial.rename(partial.with_name(name))
            sync_folder(partial.parent)
        return name

    def serve(self, task: Task, name: str, still_served: Callable[[str | None], bool] = lambda _: True) -> None:
        """Log a version as served, if the id of the one that is served until then passes `still_served`."""
        version = self.get(task, name)
        with self._database.writing() as connection:
            if not still_served(served_id := self.served_id(task)):
                raise Conflict(f"The served {task.name} version is {served_id} by now, so nothing was changed.")
            if served_id != version.id:
                name = STARTER if version == self.starter(task) else version.id
                connection.execute(
                    "INSERT INTO served (task, version, since) VALUES (?, ?, ?)", (task.name, name, now())
                )

    def previous_id(self, task: Task) -> str | None:
        """Return the id of the version that a rollback would serve."""
        query = "SELECT version FROM served WHERE task = ? AND NOT undone ORDER BY id DESC LIMIT 2"
        names = [*(str(name) for (name,) in self._database.read(query, task.name)), STARTER]
        if len(names) < 2:
            return None
        return names[1] if names[1] != STARTER else starter.id if (starter := self.starter(task)) else None

    def roll_back(self, task: Task, expected: tuple[str, str] | None = None) -> Version:
        """Serve what was served before the current version. `expected` are those two ids, the current one first."""
        with self._database.writing() as connection:
            if expected and expected != (self.served_id(task), self.previous_id(task)):
                raise Conflict(f"The served {task.name} version has changed meanwhile, so nothing was rolled back.")
            entries = connection.execute(
                "SELECT id FROM served WHERE task = ? AND NOT undone ORDER BY id", (task.name,)
            )
            ids = [row[0] for row in entries]
            if len(ids) < (1 if self.starter(task) else 2):
                raise Conflict(f"No earlier {task.name} version was served.")
            connection.execute("UPDATE served SET undone = 1 WHERE id = ?", (ids[-1],))
        return self.get(task)

    def _served_name(self, task: Task) -> str:
        query = "SELECT version FROM served WHERE task = ? AND NOT undone ORDER BY id DESC LIMIT 1"
        rows = self._database.read(query, task.name)
        return str(rows[0][0]) if rows else STARTER

    def _open(self, folder: Path) -> Version:
        if folder not in self._opened:
            try:
                self._opened[folder] = Version(Card.model_validate_json((folder / CARD).read_bytes()), folder / WEIGHTS)
            except (OSError, ValidationError):
                raise SystemFault(f"The card of version {folder.name} is damaged, or from a newer release.") from None
        return self._opened[folder]
