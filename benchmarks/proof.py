"""Put the real server through faults and load, on generated scans. Exits with 1 if a figure misses its target."""

import argparse
import json
import os
import platform
import shutil
import sys
import time
from dataclasses import fields
from importlib import import_module
from pathlib import Path

import psutil

from figures import Result, all_met, table
from proofs.trial import Trial

# Each is the function `run` of the module in proofs/ that has its name.
PARTS = ("kills", "full-disk", "crowd", "memory", "growth", "bad-files", "api")
OPTIONS = [option for option in fields(Trial) if option.metadata]
FAULTS_SHOWN = 10


def hardware() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    processor = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())
    memory = psutil.virtual_memory().total / 2**30
    return f"{len(os.sched_getaffinity(0))} cores of {processor}, {memory:.0f} GiB, Python {platform.python_version()}"


def run_part(name: str, output: Path, options: dict[str, int]) -> Result:
    """Its folder, with the servers' logs, is kept if it misses a target."""
    folder, started = output.resolve() / name, time.monotonic()
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    result = import_module(f"proofs.{name.replace('-', '_')}").run(Trial(folder, **options))
    result |= {"seconds": round(time.monotonic() - started), "hardware": hardware(), "options": options}
    (output / f"{name}.json").write_text(json.dumps(result, indent=1))
    if all_met([result]):
        shutil.rmtree(folder)
    return result


def report(results: dict[str, Result], options: dict[str, int]) -> str:
    rows = [
        [part, one["name"], one["target"], f"{round(one['value'], 2):g}" + " MISSED" * (not one["met"])]
        for part, result in results.items()
        for one in result["figures"]
    ]
    faults = [f"{part}: {one}" for part, result in results.items() for one in result.get("faults", [])[:FAULTS_SHOWN]]
    took = ", ".join(f"{part} {result['seconds']} s" for part, result in results.items())
    chosen = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in options.items())
    return "\n".join([table(["Part", "Figure", "Target", "Result"], rows), "", *faults, hardware(), chosen, took])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", default=PARTS, help="which to run")
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results" / "proof", help="a folder")
    for option in OPTIONS:
        parser.add_argument(f"--{option.name.replace('_', '-')}", type=int, default=option.default, **option.metadata)
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    options, results = {option.name: getattr(args, option.name) for option in OPTIONS}, {}
    for name in args.parts:
        print(f"Running {name}", file=sys.stderr, flush=True)
        results[name] = run_part(name, args.output, options)
    print(report(results, options))
    return int(not all_met(results.values()))


if __name__ == "__main__":
    raise SystemExit(main())
