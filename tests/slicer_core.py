"""3D Slicer's C++ core in a process and an environment of its own, with the stock module or this app's loaded."""

import os
import pickle
import subprocess
import sys
from functools import partial
from pathlib import Path

from harness import REPOSITORY

PYTHON = REPOSITORY / ".venv-slicer/bin/python"
STOCK_MODULE = Path(sys.prefix, "monailabel/plugins/slicer/MONAILabel")


class Refused(Exception):
    """Slicer showed an error."""


class Slicer:
    """Any other method is that of the annotator in tests/slicer/host/."""

    def __init__(self, folder, *module_paths):
        environment = {"PYTHONPATH": os.pathsep.join(map(str, (STOCK_MODULE, *module_paths))), "TMPDIR": str(folder)}
        self._log = folder / "slicer.log"
        with self._log.open("wb") as log:
            command = [PYTHON, REPOSITORY / "tests/slicer/host"]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            self._process = subprocess.Popen(command, env=environment | {"OMP_NUM_THREADS": "1"}, **pipes)

    def close(self):
        with self._process:
            self._process.kill()

    def with_stock_module(self, url, **options):
        self.start("stock", "StockAnnotator", url, **options)
        return self

    def with_own_module(self, url, **options):
        self.start("own", "OwnAnnotator", url, **options)
        return self

    def __getattr__(self, name):
        return partial(self._call, name)

    def _call(self, method, /, *arguments, **options):
        pickle.dump((method, arguments, options), self._process.stdin)
        self._process.stdin.flush()
        assert self._process.stdout.peek(), f"Slicer ended:\n{self._log.read_text()[-3000:]}"
        outcome, result = pickle.load(self._process.stdout)
        if outcome == "refused":
            raise Refused(result)
        assert outcome == "done", result
        return result
