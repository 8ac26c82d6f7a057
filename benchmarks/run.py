"""Measure accuracy, robustness and speed on the public scans. Exits with 1 if a figure misses its target."""

import argparse
import json
import sys
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

import torch

import report
from bench import Bench
from figures import Result, all_met
from vessel_tumor.learning.devices import device_named
from vessel_tumor.store.files import replacing
from vessel_tumor.store.models.versions import SHIPPED_STARTERS

# Each module's parts. A module is imported on use, so that a bare training host can run those that need no server.
# In order: `nnunet` is compared with `few-labels-direct`; `vessel-fine-tuning` uses `angiograms`' models.
MODULES = {
    "accuracy": (
        "starter",
        "fast-path",
        "few-labels",
        "few-labels-direct",
        "nnunet",
        "angiograms",
        "two-photon",
        "paper-tumor",
        "paper-vessel",
    ),
    "hospitals": ("low-grade", "controls", "partial-studies"),
    "second_lesions": ("second-lesions",),
    "follow_up": ("follow-up-labels", "follow-up-masks"),
    "thin_vessels": ("rendered-tree", "unseen-angiogram", "vessel-fast-path"),
    "own_tasks": ("own-task", "added-class", "exclusive-classes"),
    "slips": ("slips",),
    "promotions": ("new-hospital", "bad-labels", "two-photon-promotions"),
    "choosing": ("choosing",),
    "robustness": ("tumor-shifts", "vessel-shifts"),
    "raw_studies": ("raw-studies",),
    "comparisons": ("vessel-ablation", "tumor-ablation", "more-labels", "tumor-fine-tuning", "vessel-fine-tuning"),
    "effort": ("uncertainty", "glioma-replay", "two-photon-replay"),
    "lesion_clicks": ("clicks", "clicks-from-nothing"),
    "vessel_clicks": ("vessel-clicks",),
    "picking": ("next-sample",),
    "latency": ("quick-requests", "tenfold"),
    "speed": ("speed-ratios", "tumor-speed", "vessel-speed", "loading"),
    "reading": ("raw-reading",),
}
PARTS = {part: module for module, parts in MODULES.items() for part in parts}
# They need --starters with a tumour starter that has seen no low-grade study, such as 0.5.0's, or else a GPU.
ASKED_FOR = {"new-hospital", "bad-labels", "choosing", "paper-tumor", "paper-vessel"}


def part_named(name: str) -> Callable[[Bench], Result]:
    return getattr(import_module(PARTS[name]), name.replace("-", "_"))


def _machine() -> Result:
    device = device_named("auto")
    return {
        "threads": torch.get_num_threads(),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "processor": torch.cpu.get_capabilities().get("cpu_name"),
        "torch": torch.__version__,
    }


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts",
        nargs="*",
        metavar="PART",
        help=f"any of {', '.join(PARTS)} (default: all that need no --starters or GPU)",
    )
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results")
    parser.add_argument("--data", type=Path, help="the scans, if they are already unpacked")
    budget = parser.add_mutually_exclusive_group()
    budget.add_argument("--time-factor", type=float, default=1.0, help="multiplies every training budget")
    budget.add_argument("--minutes", type=float, help="each training run's budget, in the parts of accuracy.py")
    parser.add_argument("--report-only", action="store_true", help="run nothing; report the results so far")
    parser.add_argument("--starters", type=Path, default=SHIPPED_STARTERS, help="score these in place of the shipped")
    parser.add_argument("--validate", action="store_true", help="score the tumour starter on the validation patients")
    parser.add_argument("--seeds", type=int, default=5, help="how many replays new-hospital and bad-labels make")
    return parser


def main() -> int:
    parser = _parser()
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    bench = Bench(
        args.output,
        args.time_factor,
        args.starters,
        validate=args.validate,
        seeds=args.seeds,
        minutes=args.minutes,
        data=args.data,
    )
    chosen = [name for name in PARTS if name in (args.parts or PARTS.keys() - ASKED_FOR)]
    # Some other parts count their budgets in steps.
    if args.minutes is not None and not (args.minutes > 0 and set(chosen) <= set(MODULES["accuracy"])):
        parser.error(f"--minutes must be over 0, and is only for {', '.join(MODULES['accuracy'])}")
    setting = _machine() | {"time_factor": args.time_factor, "minutes": args.minutes, "validation": args.validate}
    # Imported first, so that a lacking package shows at once and not after hours.
    parts = {} if args.report_only else {name: part_named(name) for name in chosen}
    for name, part in parts.items():
        print(f"Running {name}", file=sys.stderr, flush=True)
        started = time.monotonic()
        result = part(bench) | setting | {"part_seconds": round(time.monotonic() - started)}
        # Parts that run in other processes read it for their reports.
        with replacing(args.output / f"{name}.json") as file:
            file.write_text(json.dumps(result, indent=1))
    results = {name: result for name in PARTS if (result := bench.result(name))}
    report.write(results, args.output)
    wanted = {name: result for name, result in results.items() if name in chosen}
    print(report.figures_table(wanted))
    return int(not all_met(wanted.values()))


if __name__ == "__main__":
    raise SystemExit(main())
