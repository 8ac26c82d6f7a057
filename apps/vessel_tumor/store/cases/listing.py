"""The files in a folder of scans, and their headers."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.formats import read_header, split_name
from vessel_tumor.imaging.formats.header import Header
from vessel_tumor.store.cases import datasets

IMAGE_FOLDERS = {"images", "imagestr", "imagests"}
# A folder's workspace has this name; a zip's lies beside it, with this added to its name.
WORKSPACE_NAME = ".vessel_tumor"

Stamp = tuple[int, ...]
Listing = Mapping[Path, Stamp]


def stamp_of(path: Path) -> Stamp:
    """Return a file's size and time of writing, which a faithful copy shares."""
    return exact_stamp_of(path)[:2]


def exact_stamp_of(path: Path) -> Stamp:
    """Return the stamp, and when the file itself last changed. Uncompressed scans from one zip may share the rest."""
    try:
        status = path.stat()
    except OSError:
        # A dangling link, or a file that has just gone. Reading it gives the reason.
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def home_of(path: Path, root: Path) -> Path:
    """Return the folder that a file belongs to. Some downloads wrap each file in a folder of its own name."""
    is_wrapped = path.parent != root and path.parent.name in (path.name, split_name(path.name)[0])
    return path.parent.parent if is_wrapped else path.parent


def list_files(root: Path, ignored: Path | None = None, pause: Callable[[], None] = lambda: None) -> dict[Path, Stamp]:
    """Return every visible file, but for the tagged labels in root/labels, which the label store reads.

    `pause` is called before each file.
    """
    listing: dict[Path, Stamp] = {}
    # Each folder that is still to be walked, and where it really is. Resolving them all would double the time.
    pending = [(root, root.resolve())]
    while pending:
        folder, real = pending.pop()
        inner = []
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in (entry for entry in entries if not entry.name.startswith(".")):
                pause()
                path = folder / entry.name
                if not (os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()):  # noqa: PTH112
                    listing[path] = exact_stamp_of(path)
                elif not entry.name.startswith(("__MACOSX", "@eaDir")) and not entry.name.endswith(WORKSPACE_NAME):
                    inner.append((path, path.resolve() if entry.is_symlink() else real / entry.name))
        if inner and folder != root / "labels":
            pending += [
                one for one in reversed(inner) if one[1] != ignored and not _leads_back(one[1], real, folder, root)
            ]
    # Stock MONAI Label is usually pointed at a dataset's imagesTr.
    if root.name.lower() in IMAGE_FOLDERS and (outer := root.parent / datasets.FILE_NAME).is_file():
        listing[outer] = stamp_of(outer)
    return listing


def _leads_back(target: Path, real: Path, folder: Path, root: Path) -> bool:
    """Return whether a linked folder contains a folder that the walk is already in."""
    if target.parent == real:
        return False
    above = (place for place in (folder, *folder.parents) if place.is_relative_to(root))
    return any(place.resolve().is_relative_to(target) for place in above)


class HeaderCache:
    """Reads a file's header once for each state of the file."""

    def __init__(self) -> None:
        self._known: dict[Path, tuple[Stamp, Header | str]] = {}

    def __call__(self, path: Path, stamp: Stamp) -> Header:
        if path not in self._known or self._known[path][0] != stamp:
            try:
                self._known[path] = stamp, read_header(path)
            except Refusal as refusal:
                self._known[path] = stamp, str(refusal)
        if isinstance(found := self._known[path][1], str):
            raise Refusal(found)
        return found

    def with_stand_in(self, path: Path, file: Path) -> "HeaderCache":
        """Return a copy that answers for a path not yet written, listed with an empty stamp."""
        copy = HeaderCache()
        copy._known = {**self._known, path: ((), read_header(file))}
        return copy
