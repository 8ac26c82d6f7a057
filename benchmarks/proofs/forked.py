"""A server that is forked from a process which has done the imports. They are most of what a restart costs."""

import multiprocessing
import os
import sys
import threading
from pathlib import Path

from harness import PlainServer
from proofs.moments import awaited
from vessel_tumor.cli import main

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload([__name__, "vessel_tumor.server.standalone", "onnx", "onnxruntime"])
# An exit code can be read only once, and starting a process reads those of all the others.
_reaping = threading.Lock()


def _serve(words: list[str], environment: dict[str, str], log: Path) -> None:
    os.environ.update(environment)
    with log.open("ab") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    sys.exit(main(words))


class _Fork:
    """The part of Popen's interface that a server's users need."""

    def __init__(self, words: list[str], environment: dict[str, str], log: Path) -> None:
        self._process = _context.Process(target=_serve, args=(words, environment, log))
        with _reaping:
            self._process.start()
        self.pid, self.kill = self._process.pid, self._process.kill

    def poll(self) -> int | None:
        with _reaping:
            return self._process.exitcode

    def wait(self) -> None:
        awaited(lambda: self.poll() is not None)


class ForkedServer(PlainServer):
    def _launch(self, environment: dict[str, str]) -> _Fork:
        return _Fork(self.command[1:], environment, self.log)
