"""An evaluation as tables for people, or as JSON for programs."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from vessel_tumor.cli.terminal import print_table, printable
from vessel_tumor.evaluation.case_metrics import Estimate
from vessel_tumor.evaluation.evaluate import CaseScore, Summary, mean_on_new_cases, summarise, summarise_groups
from vessel_tumor.tasks import Task

# Nearly all of a scan is background, so specificity differs only in later digits.
DIGITS = {"specificity": ".5f", "hd95_mm": ".3g"}


def evaluation_record(task: Task, results: list[CaseScore], groups: Mapping[str, str]) -> dict[str, Any]:
    """Return an evaluation as plain data, for JSON."""
    whole = summarise(task, results)
    return {
        "mean": mean_on_new_cases(results),
        "cases": [result.record() for result in results],
        "summary": whole and asdict(whole),
        "groups": {name: part and asdict(part) for name, part in summarise_groups(task, results, groups).items()},
    }


def print_evaluation(task: Task, title: str, results: list[CaseScore], groups: Mapping[str, str]) -> None:
    names = list(dict.fromkeys((*task.regions, *task.labels)))
    mean = mean_on_new_cases(results)
    rows = [[one.case, *map(one.dice.get, names), _remark(task, one)] for one in results]
    print(f"Dice of {task.name} {title}")
    print_table([["case", *names, ""], *rows, ["mean", *map(mean.get, names), "of cases not trained on"]])
    if scored := [one for one in results if one.measures]:
        print("\nEach case")
        rows = [
            [one.case, name, *(figure_text(kind, value) for kind, value in measures.items())]
            for one in scored
            for name, measures in one.measures.items()
        ]
        print_table([["case", "class", *scored[0].measures[names[0]]], *rows])
    by_group = {f"Group {name}": part for name, part in summarise_groups(task, results, groups).items()}
    for heading, summary in ({"Cases not trained on": summarise(task, results)} | by_group).items():
        if summary:
            print(f"\n{printable(heading)}: mean [95% bootstrap interval] (cases)")
            print_table(_summary_rows(summary))


def _remark(task: Task, score: CaseScore) -> str:
    remarks = ["trained on"] if score.trained_on else []
    if score.measures.keys() == task.outline.keys():
        remarks.append("outline only")
    return score.skipped or ", ".join(remarks)


def figure_text(kind: str, value: float | None) -> str:
    """Format a metric with the digits that its kind needs, or a dash if it is undefined."""
    return "-" if value is None else format(value, DIGITS.get(kind, ".3f"))


def _estimate(kind: str, estimate: Estimate | None) -> str:
    if not estimate:
        return "-"
    interval = " [{}, {}]".format(*(figure_text(kind, end) for end in estimate.interval)) if estimate.interval else ""
    return f"{figure_text(kind, estimate.mean)}{interval} ({estimate.cases})"


def _summary_rows(summary: Summary) -> list[list[object]]:
    classes = summary.estimates
    rows: list[list[object]] = [["", *classes]]
    for kind in next(iter(classes.values())):
        rows.append([kind, *(_estimate(kind, estimates[kind]) for estimates in classes.values())])
    return [*rows, ["pooled dice", *map(summary.pooled_dice.get, classes)]]
