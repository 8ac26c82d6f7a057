"""Running the server."""

import argparse
import logging
import shutil
from pathlib import Path

from vessel_tumor.cli.shared import Commands, studies
from vessel_tumor.options import ServerOptions


def serve(args: argparse.Namespace) -> int:
    from vessel_tumor.server import standalone

    logging.basicConfig(level=logging.INFO, format="%(levelname)s: %(message)s")
    conf = {key: str(value) for key in ServerOptions.model_fields if (value := getattr(args, key)) is not None}
    standalone.serve(args.studies, conf, args.host, args.port, args.tls_cert, args.tls_key)
    return 0


def demo(args: argparse.Namespace) -> int:
    from vessel_tumor.admin.demo import write_demo

    write_demo(args.folder)
    print(f"Generated studies are in {args.folder}")
    return 0


def slicer_module(args: argparse.Namespace) -> int:
    source = Path(__file__).parents[1] / "slicer_module"
    # File by file, so that the copy of a read-only installation can be replaced by the next.
    for file in source.rglob("*.py"):
        target = args.folder / file.relative_to(source)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, target)
    print(f"In Slicer, add {args.folder.resolve()} under Edit > Application Settings > Modules, and restart it.")
    return 0


def register(commands: Commands) -> None:
    command = commands.add_parser("serve", parents=[studies], help="run the server")
    command.add_argument("--host", default="127.0.0.1", help="the address to listen on; 0.0.0.0 for every one")
    command.add_argument("--tls-cert", type=Path, metavar="PEM", help="serve HTTPS with this certificate chain")
    command.add_argument("--tls-key", type=Path, metavar="PEM", help="its key, unless that is in the same file")
    command.add_argument("--port", type=int, default=8000)
    command.add_argument("--auto-train", metavar="on|off", help="retrain on new labels (default: on)")
    command.add_argument("--quiet-minutes", help="how long after the last new label (default: 5)")
    command.add_argument("--train-minutes", help="the budget of such a run (default: 10)")
    command.add_argument("--reserve-minutes", help="how long a case stays its annotator's (default: 240)")
    command.add_argument("--draft-ahead", metavar="on|off", help="score and draft in the background (default: on)")
    command.add_argument(
        "--auto-send", metavar="on|off", help="segment an archive's new studies and send the results (default: off)"
    )
    command.add_argument("--send-minutes", help="how long after a study's last new image (default: 15)")
    command.add_argument(
        "--plain-http", metavar="on|off|localhost", help="let other machines sign in without TLS (default: off)"
    )
    command.set_defaults(run=serve)

    command = commands.add_parser("demo", help="generate small studies to try the app on")
    command.add_argument("folder", type=Path, metavar="FOLDER")
    command.set_defaults(run=demo)

    command = commands.add_parser("slicer-module", help="write this app's module for 3D Slicer into a folder")
    command.add_argument("folder", type=Path, metavar="FOLDER")
    command.set_defaults(run=slicer_module)
