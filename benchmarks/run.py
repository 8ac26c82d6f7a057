"""Measure accuracy, robustness and speed on the public scans. Exits with 1 if a figure misses its target."""

import argparse
import json
import sys
from pathlib import Path

import torch

import accuracy
import choosing
import comparisons
import effort
import follow_up
import hospitals
import latency
import lesion_clicks
import own_tasks
import picking
import promotions
import raw_studies
import report
import robustness
import second_lesions
import slips
import speed
import thin_vessels
import vessel_clicks
from bench import Bench
from figures import all_met
from vessel_tumor.learning.devices import device_named
from vessel_tumor.store.models.versions import SHIPPED_STARTERS

# In order: `nnunet` is compared with `few-labels`; `vessel-fine-tuning` uses `angiograms`' models.
PARTS = {
    part.__name__.replace("_", "-"): part
    for part in (
        accuracy.starter,
        hospitals.low_grade,
        hospitals.controls,
        hospitals.partial_studies,
        second_lesions.second_lesions,
        follow_up.follow_up_labels,
        follow_up.follow_up_masks,
        thin_vessels.rendered_tree,
        thin_vessels.unseen_angiogram,
        accuracy.fast_path,
        accuracy.few_labels,
        accuracy.nnunet,
        accuracy.angiograms,
        accuracy.two_photon,
        own_tasks.own_task,
        own_tasks.added_class,
        own_tasks.exclusive_classes,
        slips.slips,
        promotions.new_hospital,
        promotions.bad_labels,
        promotions.two_photon_promotions,
        choosing.choosing,
        robustness.tumor_shifts,
        robustness.vessel_shifts,
        raw_studies.raw_studies,
        comparisons.vessel_ablation,
        comparisons.tumor_ablation,
        comparisons.more_labels,
        comparisons.tumor_fine_tuning,
        comparisons.vessel_fine_tuning,
        effort.uncertainty,
        effort.glioma_replay,
        effort.two_photon_replay,
        lesion_clicks.clicks,
        lesion_clicks.clicks_from_nothing,
        vessel_clicks.vessel_clicks,
        picking.next_sample,
        latency.quick_requests,
        latency.tenfold,
        speed.speed_ratios,
        speed.tumor_speed,
        speed.vessel_speed,
        speed.loading,
    )
}

# They need --starters with a tumour starter that has seen no low-grade study, such as 0.5.0's.
ASKED_FOR = {"new-hospital", "bad-labels", "choosing"}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)} (default: all that need no --starters)"
    )
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results")
    parser.add_argument("--time-factor", type=float, default=1.0, help="multiplies every training budget")
    parser.add_argument("--report-only", action="store_true", help="run nothing; report the results so far")
    parser.add_argument("--starters", type=Path, default=SHIPPED_STARTERS, help="score these in place of the shipped")
    parser.add_argument("--validate", action="store_true", help="score the tumour starter on the validation patients")
    parser.add_argument("--seeds", type=int, default=5, help="how many replays new-hospital and bad-labels make")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    bench = Bench(args.output, args.time_factor, args.starters, validate=args.validate, seeds=args.seeds)
    chosen = [name for name in PARTS if name in (args.parts or PARTS.keys() - ASKED_FOR)]
    setting = {"threads": torch.get_num_threads(), "device": str(device_named("auto")), "time_factor": args.time_factor}
    setting["validation"] = args.validate
    for name in [] if args.report_only else chosen:
        print(f"Running {name}", file=sys.stderr, flush=True)
        result = PARTS[name](bench) | setting
        (args.output / f"{name}.json").write_text(json.dumps(result, indent=1))
    results = {name: json.loads(path.read_bytes()) for name in PARTS if (path := args.output / f"{name}.json").exists()}
    report.write(results, args.output)
    wanted = {name: result for name, result in results.items() if name in chosen}
    print(report.figures_table(wanted))
    return int(not all_met(wanted.values()))


if __name__ == "__main__":
    raise SystemExit(main())
