"""How much of a training run on raw studies goes to reading and registering them."""

from contextlib import suppress

import pools
from bench import Bench
from figures import Result, figure
from vessel_tumor.options import TrainOptions
from vessel_tumor.store.models.runs import Run
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import TUMOR
from vessel_tumor.training.run import retrain


def _until_first_step(workspace: Workspace, options: TrainOptions) -> list[Run]:
    """What a run reports until it trains. It is stopped there, as by Ctrl+C."""
    reports = []

    def note(run: Run) -> None:
        reports.append(run)
        if run.message == "Training":
            raise KeyboardInterrupt

    with suppress(KeyboardInterrupt):
        retrain(workspace, TUMOR, options, note)
    return reports


def raw_reading(bench: Bench) -> Result:
    """The low-grade pool from scratch, with the default budget. The second run finds the registrations made."""
    workspace = Workspace(bench.studies("raw-reading", pools.low_grade(bench.data, "pool")), starters=None)
    options, figures = TrainOptions(start_from="scratch"), []
    for name in ("first run", "second run"):
        reports = _until_first_step(workspace, options)
        read = {run.message for run in reports if run.message.startswith("Reading case")}
        figures += [
            figure(f"{name}: cases read", len(read), least=60),
            figure(f"{name}: seconds before its first step", reports[-1].seconds),
            figure(f"{name}: their share of the budget", reports[-1].seconds / 60 / options.minutes),
        ]
    return {"figures": figures}
