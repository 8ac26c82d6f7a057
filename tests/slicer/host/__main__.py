"""Runs in slicer-core's environment, and does what the tests ask: a method's name and arguments in, its result out."""

import importlib
import os
import pickle
import sys
import traceback

import application  # noqa: F401
from annotator import Refused
from widgets import SETTINGS

import slicer


class Host:
    annotator = None

    def start(self, module, kind, *arguments, **options):
        """Does as much as restarting Slicer."""
        if self.annotator:
            self.annotator.close()
        self.annotator = None
        slicer.mrmlScene.Clear(0)
        SETTINGS.clear()
        self.annotator = getattr(importlib.import_module(module), kind)(*arguments, **options)

    def __getattr__(self, name):
        return getattr(self.annotator, name)


def serve():
    # The modules print as they go.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    host = Host()
    while sys.stdin.buffer.peek():
        name, arguments, options = pickle.load(sys.stdin.buffer)
        try:
            answer = "done", getattr(host, name)(*arguments, **options)
        except Refused as refusal:
            answer = "refused", str(refusal)
        except Exception:
            answer = "failed", traceback.format_exc()
        pickle.dump(answer, answers)
        answers.flush()


serve()
