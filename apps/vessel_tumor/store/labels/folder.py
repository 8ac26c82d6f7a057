"""The label files in one tag's folder, which may hold thousands and change with every save."""

import os
import time
from pathlib import Path

from vessel_tumor.imaging.formats import split_name
from vessel_tumor.imaging.names import fold_name
from vessel_tumor.store.cases.listing import stamp_of

COARSEST_TICK_NS = 3 * 10**9
Files = dict[str, list[Path]]


class LabelFolder:
    def __init__(self, path: Path) -> None:
        self._path = path
        # One value, as threads share it: the folder's stamp if that can be trusted, its names, and their files.
        self._last: tuple[object, set[str], Files] = None, set(), {}

    def files(self) -> Files:
        """Returns the label files by folded stem."""
        stamp, (trusted, known, files) = stamp_of(self._path), self._last
        if stamp == trusted:
            return files
        # A second change within one tick of the file system's clock would leave the folder's stamp as it is.
        settled = stamp and time.time_ns() - stamp[1] > COARSEST_TICK_NS
        names = set(os.listdir(self._path)) if self._path.is_dir() else set()  # noqa: PTH208
        if changed := names ^ known:
            files = dict(files)
        for name in sorted(changed):
            stem, extension = split_name(name)
            if extension and not name.startswith("."):
                paths = [path for path in files.pop(fold_name(stem), ()) if path.name != name]
                if name in names:
                    paths.append(self._path / name)
                if paths:
                    files[fold_name(stem)] = paths
        self._last = stamp if settled else None, names, files
        return files
