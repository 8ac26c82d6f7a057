"""The `vessel-tumor` command. Each subcommand imports what it needs, so that help starts without torch."""

import argparse
import sqlite3
import sys
from collections.abc import Sequence

from vessel_tumor import __version__
from vessel_tumor.cli import data, measuring, models, segmenting, serving, studies, tasks, training, users
from vessel_tumor.cli.terminal import printable
from vessel_tumor.errors import Refusal, SystemFault
from vessel_tumor.failures import admin_message


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="vessel-tumor", description="Segment brain vessels and glioma. Research software, not a medical device."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (serving, studies, tasks, segmenting, measuring, training, models, data, users):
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
