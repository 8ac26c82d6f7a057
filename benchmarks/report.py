"""The results as Markdown tables and learning curves."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from bench import Result
from vessel_tumor.reports import figure_text
from vessel_tumor.tasks import TUMOR

TITLES = {"dice": "Dice", "iou": "IoU", "hd95_mm": "HD95, mm", "cldice": "clDice"}


def _table(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in (heading, *rows)]
    return "\n".join([lines[0], "|---" * len(heading) + "|", *lines[1:]])


def _titles(kinds: Iterable[str]) -> list[str]:
    return [TITLES.get(kind, kind.capitalize()) for kind in kinds]


def figures_table(results: dict[str, Result]) -> str:
    rows = []
    for part, result in results.items():
        setting = "{device}, {threads} threads, budget x {time_factor:g}".format_map(result)
        for one in result["figures"]:
            rows.append(
                [part, one["name"], f"{one['value']:.3f}", one["target"] + " MISSED" * (not one["met"]), setting]
            )
    return _table(["Part", "Figure", "Result", "Target", "Run with"], rows)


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
        tables.append(_table([group, *_titles(kinds)], rows))
    rows = [
        [case["case"], name, *map(figure_text, kinds, measures.values())]
        for case in scores["cases"]
        for name, measures in case["measures"].items()
    ]
    return [*tables, _table(["Case", "Class", *_titles(kinds)], rows)]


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
    curves["Six two-photon stacks"] = results["two-photon"]["curves"]["1"]
    for name, curve in curves.items():
        seconds, dice = np.transpose(curve)
        by_time.plot(seconds / 60, dice, label=name)
    by_time.set(xlabel="Minutes", ylabel="Dice on augmented training patches", ylim=(0, 1))
    for axes in (by_labels, by_time):
        axes.legend(loc="lower right")
        axes.grid(alpha=0.3)
    picture.savefig(path, dpi=90)


def write(results: dict[str, Result], folder: Path) -> None:
    sections = [figures_table(results)]
    for part, result in results.items():
        for name, run in ({"": result} | result.get("runs", {})).items():
            if "scores" in run:
                sections += [f"## {part} {name}".strip(), *_tables(run["scores"])]
    (folder / "report.md").write_text("\n\n".join(sections) + "\n", encoding="utf-8")
    if results.keys() >= {"more-labels", "angiograms", "two-photon"}:
        _draw_curves(results, folder / "learning-curves.png")
