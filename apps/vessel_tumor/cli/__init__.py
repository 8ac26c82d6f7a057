"""The `vessel-tumor` command. Each subcommand imports what it needs, so that help starts without torch."""

import argparse
import gc
import importlib
import sqlite3
import sys
from collections.abc import Sequence
from functools import cache
from types import ModuleType

from vessel_tumor import __version__
from vessel_tumor.cli.terminal import printable
from vessel_tumor.errors import Refusal, SystemFault
from vessel_tumor.failures import admin_message
from vessel_tumor.imaging.blas import use_one_blas_thread

MODULES = ("serving", "studies", "tasks", "segmenting", "measuring", "training", "models", "data", "users")


@cache
def _command_modules() -> list[ModuleType]:
    """Import the commands. This is much of the time that a short one takes."""
    use_one_blas_thread()
    # Modules live until the end, so searching them for garbage, now or at exit, finds none.
    gc.disable()
    if "pydicom" not in sys.modules:
        # nibabel would load pydicom, and that an HTTP client, for a kind of header extension that is not read here.
        sys.modules["pydicom"] = None  # type: ignore[assignment]
        importlib.import_module("nibabel")
        del sys.modules["pydicom"]
    modules = [importlib.import_module(f"{__name__}.{name}") for name in MODULES]
    gc.freeze()
    gc.enable()
    return modules


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="vessel-tumor", description="Segment brain vessels and glioma. Research software, not a medical device."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in _command_modules():
        module.register(commands)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    args = _parser().parse_args(words, argparse.Namespace(words=words))
    try:
        return int(args.run(args))
    except (Refusal, SystemFault, OSError, sqlite3.Error) as error:
        print(printable(f"vessel-tumor: {admin_message(error)}"), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("vessel-tumor: stopped", file=sys.stderr)
        return 130
