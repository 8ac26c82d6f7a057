"""The results as Markdown tables and learning curves."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from matplotlib import ticker
from scipy import stats

from figures import Result, table
from replay import FULL
from vessel_tumor.cli.evaluation_tables import figure_text
from vessel_tumor.tasks import TUMOR

COSTS = {"cases": "Cases labelled", "share_of_slices": "Share of the slices checked", "voxels": "Voxels corrected"}
TITLES = {"dice": "Dice", "iou": "IoU", "hd95_mm": "HD95, mm", "cldice": "clDice"}


def _titles(kinds: Iterable[str]) -> list[str]:
    return [TITLES.get(kind, kind.capitalize()) for kind in kinds]


def figures_table(results: dict[str, Result]) -> str:
    rows = []
    for part, result in results.items():
        budget = "{minutes:g} minutes" if result.get("minutes") else "budget x {time_factor:g}"
        setting = ("{device}, {threads} threads, " + budget).format_map(result)
        setting += ", validation patients" if result.get("validation") else ""
        for one in result["figures"]:
            rows.append(
                [part, one["name"], f"{one['value']:.3f}", one["target"] + " MISSED" * (not one["met"]), setting]
            )
    return table(["Part", "Figure", "Result", "Target", "Run with"], rows)


def _estimate(kind: str, estimate: Result | None) -> str:
    if not estimate:
        return "-"
    interval = (
        " ({} to {})".format(*(figure_text(kind, end) for end in estimate["interval"])) if estimate["interval"] else ""
    )
    return figure_text(kind, estimate["mean"]) + interval


def _tables(scores: Result) -> list[str]:
    kinds, tables = list(next(iter(scores["summary"]["estimates"].values()))), []
    for group, summary in ({"All cases": scores["summary"]} | scores["groups"]).items():
        rows = [[name, *map(_estimate, kinds, one.values())] for name, one in summary["estimates"].items()]
        tables.append(table([group, *_titles(kinds)], rows))
    rows = [
        [case["case"], name, *map(figure_text, kinds, measures.values())]
        for case in scores["cases"]
        for name, measures in case["measures"].items()
    ]
    return [*tables, table(["Case", "Class", *_titles(kinds)], rows)]


def _draw_curves(results: dict[str, Result], path: Path) -> None:
    picture, (by_labels, by_time) = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
    runs = results["more-labels"]["runs"]
    for region in TUMOR.regions:
        estimates = [run["scores"]["summary"]["estimates"][region]["dice"] for run in runs.values()]
        (line,) = by_labels.plot(list(runs), [one["mean"] for one in estimates], "o-", label=region)
        by_labels.fill_between(
            list(runs), *np.transpose([one["interval"] for one in estimates]), color=line.get_color(), alpha=0.12
        )
    by_labels.set(xlabel="Labelled gliomas", ylabel="Dice on the test patients", ylim=(0, 1))
    curves = {"Four gliomas, whole tumour": runs["4"]["curve"]}
    curves["One angiogram"] = next(iter(results["angiograms"]["runs"].values()))["curve"]
    curves["Six two-photon stacks"] = results["two-photon"]["folds"]["1"]["curve"]
    for name, curve in curves.items():
        seconds, dice = np.transpose(curve)
        by_time.plot(seconds / 60, dice, label=name)
    by_time.set(xlabel="Minutes", ylabel="Dice on augmented training patches", ylim=(0, 1))
    for axes in (by_labels, by_time):
        axes.legend(loc="lower right")
        axes.grid(alpha=0.3)
    picture.savefig(path, dpi=90)


def _with_interval(values: Sequence[float], sign: str = "") -> str:
    return f"{np.mean(values):{sign}.3f} ± {_half_interval(np.array(values)):.3f}"


def _half_interval(by_seed: np.ndarray) -> np.ndarray:
    """Student's 95% interval of the mean over the seeds, which are the first axis."""
    return stats.t.ppf(0.975, len(by_seed) - 1) * stats.sem(by_seed)


def _by_seed(seeds: list[list[Result]], key: str) -> np.ndarray:
    return np.array([[one[key] for one in rounds] for rounds in seeds])


def _replay_table(result: Result) -> str:
    rows, arms = [], result["arms"]
    for arm, seeds in arms.items():
        dice, needed = _by_seed(seeds, "dice"), result["needed"][arm]
        rival = _by_seed(arms["random, foreground slices" if "slices" in arm else "random"], "dice")
        spent = [_by_seed(seeds, cost)[:, -1].mean() for cost in COSTS]
        rows.append(
            [
                arm,
                "{:.1f}, {:.1%}, {:,.0f}".format(*spent),
                f"{dice[:, -1].mean():.3f}",
                _with_interval(_by_seed(seeds, "of_full")[:, -1]),
                _with_interval((dice - rival).mean(1), "+"),
                "{:.1f}, {:.1%}, {:,.0f}".format(*needed.values()) if np.isfinite(needed["voxels"]) else "Not reached",
            ]
        )
    return table(
        ["Arm", "Cases, slices, voxels", "Last Dice", "Of the full pool's", "Lead over all rounds", "Cost of 95%"], rows
    )


def _draw_replays(replays: dict[str, Result], path: Path) -> None:
    picture, panels = plt.subplots(
        len(replays), 3, figsize=(13, 3.8 * len(replays)), layout="constrained", squeeze=False
    )
    for row, (name, result) in zip(panels, replays.items(), strict=True):
        for axes, (cost, title) in zip(row, COSTS.items(), strict=True):
            for arm, seeds in result["arms"].items():
                if arm != FULL:
                    spent, share = _by_seed(seeds, cost).mean(0), _by_seed(seeds, "of_full")
                    (line,) = axes.plot(
                        spent, share.mean(0), "o-" if "slices" in arm else "s--", label=arm, markersize=4
                    )
                    axes.fill_between(spent, share.min(0), share.max(0), color=line.get_color(), alpha=0.1)
            axes.axhline(0.95, color="black", linewidth=0.8)
            axes.set(xlabel=title, ylim=(0.6, 1.1), xscale="linear" if cost == "cases" else "log")
            axes.grid(alpha=0.3)
            if cost != "cases":
                axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
                axes.xaxis.set_major_formatter("{x:.0%}" if cost == "share_of_slices" else "{x:,.0f}")
                axes.xaxis.set_minor_locator(ticker.NullLocator())
        row[0].set_ylabel(f"{name}: Dice, as a share of the full pool's")
    picture.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    picture.savefig(path, dpi=80)


def write(results: dict[str, Result], folder: Path) -> None:
    sections = [figures_table(results)]
    for part, result in results.items():
        for name, run in ({"": result} | result.get("runs", {})).items():
            if "scores" in run:
                sections += [f"## {part} {name}".strip(), *_tables(run["scores"])]
    replays = {part.removesuffix("-replay"): result for part, result in results.items() if "arms" in result}
    for name, result in replays.items():
        sections += [f"## {name}-replay", _replay_table(result)]
    if replays:
        _draw_replays(replays, folder / "replay.png")
    (folder / "report.md").write_text("\n\n".join(sections) + "\n", encoding="utf-8")
    if results.keys() >= {"more-labels", "angiograms", "two-photon"}:
        _draw_curves(results, folder / "learning-curves.png")
