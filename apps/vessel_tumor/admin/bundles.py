"""Several files as one: a plain zip, whose last member lists the others with their checksums."""

import hashlib
import os
import stat
import time
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, Literal

from pydantic import BaseModel, Field, ValidationError

from vessel_tumor import __version__
from vessel_tumor.errors import Conflict, NotFound, Refusal, TooLarge
from vessel_tumor.imaging.formats.unpacking import require_credible, require_short_directory
from vessel_tumor.store.database import now
from vessel_tumor.store.files import replacing

MANIFEST = "manifest.json"
# In bytes, the manifest and the zip's own list. A backup's is enough for some two million files.
LONGEST_LIST = {"model": 1 << 16, "backup": 1 << 29}
CHUNK = 1 << 20
PRIVATE = 0o600
Kind = Literal["model", "backup"]


class Member(BaseModel):
    sha256: str
    # Caches and drafts know a file by it.
    modified_ns: int = Field(ge=-(2**62), lt=2**63)


class Manifest(BaseModel):
    format: Literal[1] = 1
    kind: Kind
    release: str = __version__
    created: str
    about: dict[str, str]
    files: dict[str, Member] = {}


def _copied(source: IO[bytes], target: IO[bytes]) -> str:
    digest = hashlib.sha256()
    while chunk := source.read(CHUNK):
        digest.update(chunk)
        target.write(chunk)
    return digest.hexdigest()


class Packer:
    def __init__(self, archive: zipfile.ZipFile, manifest: Manifest) -> None:
        self._archive, self.manifest = archive, manifest

    def add(self, name: str, path: Path) -> None:
        with path.open("rb") as source, self._archive.open(_entry(name), "w", force_zip64=True) as target:
            modified = os.fstat(source.fileno()).st_mtime_ns
            self.manifest.files[name] = Member(sha256=_copied(source, target), modified_ns=modified)


def _entry(name: str) -> zipfile.ZipInfo:
    entry = zipfile.ZipInfo(name, time.localtime()[:6])
    entry.external_attr = (stat.S_IFREG | PRIVATE) << 16
    return entry


@contextmanager
def packing(path: Path, kind: Kind, about: dict[str, str]) -> Iterator[Packer]:
    """Yields a packer for a new bundle. The file appears whole or not at all, and only its owner may read it."""
    if os.path.lexists(path):
        raise Conflict(f"{path} exists, and stays. Give another name.")
    with replacing(path) as partial:
        partial.touch(PRIVATE)
        with zipfile.ZipFile(partial, "w") as archive:
            yield (packer := Packer(archive, Manifest(kind=kind, created=now(), about=about)))
            archive.writestr(_entry(MANIFEST), packer.manifest.model_dump_json(indent=1))


@contextmanager
def _as_sentence() -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise type(refusal)(f"{str(refusal).capitalize()}.") from None


class Bundle:
    """An opened bundle, whose names are all plain relative paths of plain files."""

    def __init__(self, archive: zipfile.ZipFile, kind: Kind, most_bytes: int) -> None:
        self._archive = archive
        entries = [entry for entry in archive.infolist() if not entry.filename.endswith("/")]
        self.sizes = {entry.filename: entry.file_size for entry in entries}
        for entry in entries:
            name, mode = entry.filename, stat.S_IFMT(entry.external_attr >> 16)
            if {"", ".", ".."} & {*name.split("/")} or mode not in (0, stat.S_IFREG):
                raise Refusal(f"It holds {name!r}, which is a link or leads out of its folder.")
            # The other methods are unpacked without regard to the stated size.
            if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or entry.flag_bits & 1:
                raise Refusal("It was packed again, with a password or an unusual method.")
        if (total := sum(self.sizes.values())) > most_bytes:
            raise TooLarge(f"It unpacks to {total:,} bytes, and there is room for {most_bytes:,}.")
        with _as_sentence():
            require_credible(total, sum(entry.compress_size for entry in entries))
        if not 0 < (size := self.sizes.pop(MANIFEST, 0)) <= LONGEST_LIST[kind]:
            raise Refusal(f"It is cut short, or not a {kind} file of vessel-tumor.")
        try:
            with archive.open(MANIFEST) as stream:
                self.manifest = Manifest.model_validate_json(stream.read(size))
        except ValidationError:
            raise Refusal("Its list of contents is damaged, or from a newer release.") from None
        if self.manifest.kind != kind:
            raise Refusal(f"It is a {self.manifest.kind} file, not a {kind} file.")
        if self.manifest.files.keys() != self.sizes.keys() or len(entries) != len(self.sizes) + 1:
            raise Refusal("Its files are not those that its list of contents names.")

    def unpack(self, name: str, path: Path) -> None:
        member = self.manifest.files[name]
        path.parent.mkdir(parents=True, exist_ok=True)
        with self._archive.open(name) as source, path.open("xb") as target:
            if _copied(source, target) != member.sha256:
                raise Refusal(f"{name} in it was changed or damaged: its checksum differs.")
        os.utime(path, ns=(member.modified_ns, member.modified_ns))


@contextmanager
def opened(file: Path | IO[bytes], kind: Kind, most_bytes: int) -> Iterator[Bundle]:
    if isinstance(file, Path) and not file.is_file():
        raise NotFound(f"There is no file {file}.")
    try:
        with file.open("rb") if isinstance(file, Path) else nullcontext(file) as stream:
            with _as_sentence():
                require_short_directory(stream, LONGEST_LIST[kind])
            with zipfile.ZipFile(stream) as archive:
                yield Bundle(archive, kind, most_bytes)
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, UnicodeDecodeError):
        raise Refusal(f"It is cut short or damaged, or not a {kind} file of vessel-tumor.") from None
