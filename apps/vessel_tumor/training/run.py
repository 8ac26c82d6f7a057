"""One training run: gather the labels, train within the budget, judge, store, and serve if better."""

import errno
import random
import shutil
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from vessel_tumor.errors import Conflict, Refusal, SystemFault
from vessel_tumor.failures import failure_reason, log_failure
from vessel_tumor.imaging.geometry import Grid
from vessel_tumor.inference.segment import model_of
from vessel_tumor.learning.appearance import Traits, appearance_of, traits_of
from vessel_tumor.learning.devices import ANY_DEVICE, fallback_reason
from vessel_tumor.learning.distributed import ALONE, ProcessGroup
from vessel_tumor.learning.model import SLAB_CONTEXT, Learned, Model
from vessel_tumor.learning.patches import PatchBank
from vessel_tumor.learning.prepare import prepare
from vessel_tumor.learning.quantise import Quantised, cost_in_pixels, quantised
from vessel_tumor.learning.training import Step, Trainer
from vessel_tumor.options import TrainOptions
from vessel_tumor.store.accounts.audit import BEGUN, DONE, REFUSED
from vessel_tumor.store.cases.case import Case
from vessel_tumor.store.database import now
from vessel_tumor.store.files import unless_disk_is_full
from vessel_tumor.store.models.cards import Card, CaseUse, Slab
from vessel_tumor.store.models.holdouts import Holdout
from vessel_tumor.store.models.runs import Run
from vessel_tumor.store.models.versions import Version
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import Task
from vessel_tumor.training.assist import Assignment
from vessel_tumor.training.checkpoint import Checkpoint
from vessel_tumor.training.examples import Example, label_state, read_example
from vessel_tumor.training.plan import Plan, plan_training, voxel_range
from vessel_tumor.training.promotion import Validator, Verdict

# Reading cases, and then scoring the served version, end by these shares of the budget.
READING_SHARE = 0.4
RIVAL_SHARE = 0.5
NEXT_TO_NO_BYTES = 1 << 20
SECONDS_BETWEEN_REPORTS = 1.0
SECONDS_BETWEEN_CHECKPOINTS = 15.0


def retrain(
    workspace: Workspace,
    task: Task,
    options: TrainOptions,
    report: Callable[[Run], None],
    *,
    started: float | None = None,
    hold_out: bool = True,
    plan: Plan | None = None,
    group: ProcessGroup = ALONE,
    automatic: bool = False,
) -> Run:
    """The budget counts from the monotonic time `started`. Without `hold_out`, nothing is scored or served.

    Of a `team`, only the leader calls this; the others `assist`. An `automatic` run has a checkpoint of its own.
    """
    if group.size > 1:
        options = options.model_copy(update={"processes": group.size})
    with workspace.runs.exclusive():
        folder = workspace.scratch / "training"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        checkpoint = workspace.folder / "checkpoints" / f"{task.name}{'-automatic' * automatic}.pt"
        run = _Training(workspace, task, options, report, started or time.monotonic(), checkpoint)
        try:
            labels = label_state(workspace, task)
            done = run.carry_out(plan or plan_training(workspace, task, options), folder, hold_out, group)
            with unless_disk_is_full():
                workspace.runs.note_learned(task, labels)
            return done
        except KeyboardInterrupt:
            run.update(status="STOPPED", message="Stopped. The served model is unchanged.")
            raise
        except Exception as error:
            # numpy reports a short write without its cause.
            if isinstance(error, OSError) and not error.errno and shutil.disk_usage(folder).free < NEXT_TO_NO_BYTES:
                error.errno = errno.ENOSPC
            run.update(status="ERROR", message=f"Training failed: {failure_reason(error)}")
            raise
        finally:
            shutil.rmtree(folder, ignore_errors=True)


class _Training:
    def __init__(
        self,
        workspace: Workspace,
        task: Task,
        options: TrainOptions,
        report: Callable[[Run], None],
        started: float,
        checkpoint: Path,
    ) -> None:
        self._workspace, self._task, self._options, self._report = workspace, task, options, report
        self._started, self._budget = started, options.minutes * 60
        self._checkpoint_file = checkpoint
        self._run = Run()
        self._notes: list[str] = []
        self._trained_on: list[CaseUse] = []
        self._grids: list[Grid] = []
        self._traits: list[Traits] = []
        self._seen: dict[str, Slab | None] = {}
        self._sequences: set[str] = set()
        self._saw_parts = False
        self._resumed_at = 0.0
        self._cases_read: int | None = None

    def update(self, **changes: Any) -> Run:
        seconds = time.monotonic() - self._started
        progress = 1.0 if changes.get("status") == "DONE" else min(0.99, self._resumed_at + seconds / self._budget)
        self._run = self._run.model_copy(
            update=changes | {"seconds": round(seconds, 1), "progress": progress, "notes": list(self._notes)}
        )
        # There may be room again by the time that the version is stored.
        with unless_disk_is_full():
            self._workspace.runs.record(self._task, self._run)
        self._report(self._run)
        return self._run

    def carry_out(self, plan: Plan, folder: Path, hold_out: bool, group: ProcessGroup) -> Run:
        task, options, versions = self._task, self._options, self._workspace.versions
        self._plan = plan
        self._notes += plan.notes
        if group.size == 1 and options.device in ANY_DEVICE and (why := fallback_reason()):
            self._notes.append(why)
        self._bank, self._validator = PatchBank(folder, plan.recipe, options.seed), Validator(task, folder, plan.rival)
        checkpoint = self._checkpoint()
        self._gather(hold_out, checkpoint)

        self.update(message="Scoring the served version")
        rival_model = model_of(plan.rival, group.device(options.device), task) if plan.rival else None
        self._validator.score_rival(rival_model, self._started + RIVAL_SHARE * self._budget)
        try:
            trainer, step = self._train(folder, checkpoint, group)
        except FloatingPointError:
            checkpoint.discard()
            raise SystemFault("The loss is no longer finite. Try another seed, or other starting weights.") from None

        self.update(message="Scoring the new version", steps=step.count, training_dice=step.dice)
        model, int8 = trainer.model, self._quantised(trainer, folder)
        known = self._sequences.union(plan.parent.card.sequences if plan.parent else ())
        # Weights that go on learning outlines alone drift, unseen, in what they knew of the parts.
        model.learned = Learned(tuple(name for name in task.sequences if name in known), not self._saw_parts)
        verdict = self._validator.verdict(model, int8.graph if int8 else None)
        card = self._card(model, step, verdict)
        if verdict.serve and (loss := self._service_lost(card)):
            verdict = replace(verdict, serve=False, reason=f"{verdict.reason} But {loss}, which is served now.")
        last = {"notes": [*self._notes, verdict.reason], "int8_dice_lost": int8.dice_lost if int8 else None}
        version = versions.add(task, card.model_copy(update=last), model.serialised(), int8.graph if int8 else None)
        checkpoint.discard()
        served = verdict.serve and self._promote(version)
        reason = verdict.reason + (" The served version was changed meanwhile." if verdict.serve != served else "")
        message = f"{version.id} is {'now served' if served else 'kept, but not served'}. {reason}"
        return self.update(status="DONE", message=message, version=version.id, served=served, scores=verdict.scores)

    def _promote(self, version: Version) -> bool:
        """The audit trail comes first, so that a kill cannot leave a promotion out of it."""
        audit, task = self._workspace.audit, self._task
        entry = audit.record("server:training", "promoted", task.name, version.id, BEGUN)
        served = self._workspace.versions.promote(task, version, self._plan.rival)
        with unless_disk_is_full():
            audit.settle(entry, task.name, version.id, DONE if served else REFUSED)
        return served

    def _service_lost(self, card: Card) -> str | None:
        """Something that the served version does for a stored case, and this one would not."""
        task, cases = self._task, self._workspace.studies.catalog.cases.values()
        if not self._plan.rival:
            return None
        served = self._plan.rival.card
        for case in (case for case in cases if case.task is task and served.can_use(case.inputs)):
            if not all(map(served.accepts, case.grids.values())):
                continue
            if not all(map(card.accepts, case.grids.values())):
                return f"it would refuse the voxel size of {case.id}"
            if not card.can_use(case.inputs):
                return f"it would refuse the sequences of {case.id}"
            if card.outline_only and not served.outline_only and task.parts_need in case.inputs:
                return f"it learned only outlines, and would give no classes for {case.id}"
        return None

    def _gather(self, hold_out: bool, checkpoint: Checkpoint) -> None:
        cases = list(self._plan.cases)
        # If time runs out, runs with other seeds read other cases.
        random.Random(self._options.seed).shuffle(cases)
        read: dict[str, str] = {}
        for count, case in enumerate(cases):
            late = time.monotonic() > self._started + READING_SHARE * self._budget
            # To resume, it must read what the interrupted run did, however long that takes now.
            if self._bank.has_foreground and (count == checkpoint.cases_read if checkpoint.has_same_settings else late):
                self._cases_read = count
                self._notes.append(f"There was time to read only {count} of {len(cases)} cases. Allow more minutes.")
                break
            self.update(message=f"Reading case {count + 1} of {len(cases)}")
            try:
                example = read_example(self._workspace, self._task, case)
                if (first := read.setdefault(example.digests[0], case.id)) != case.id:
                    raise Refusal(f"It is the same scan as {first}.")
                self._use(case, example, hold_out)
            except Refusal as refusal:
                self._notes.append(f"Skipped {case.id}: {refusal}")
        if not self._bank.has_foreground:
            raise Conflict(" ".join([f"No usable {self._task.name} label marks anything to learn.", *self._notes]))

    def _use(self, case: Case, example: Example, hold_out: bool) -> None:
        task, plan, digests = self._task, self._plan, example.digests
        prepared = prepare(example.scan, plan.recipe.preparation)
        holdout = Holdout("train")
        if hold_out:
            starter = self._workspace.versions.nearest_starter(task)
            learned = bool(starter and starter.card.has_seen(digests))
            # A follow-up study must not be scored as a new patient.
            kin = (*digests, *filter(None, [case.patient_digest()]))
            holdout = self._workspace.holdouts.settle(task, kin, example.label, already_learned=learned)
        checked = None if example.checked is None else float(example.checked.mean())
        use = CaseUse(case=case.id, scan=digests[0], label=example.label.digest(), slab=holdout.slab, checked=checked)
        if holdout.role != "patient":
            self._bank.add(prepared, example.regions(task), holdout.hidden, example.checked)
            self._trained_on.append(use)
            self._grids.append(example.scan.grid)
            self._traits.append(traits_of(task, example.scan))
            self._seen |= dict.fromkeys(digests) | {use.scan: use.slab}
            self._sequences |= {*task.sequences} - {*example.scan.missing}
            self._saw_parts |= example.has_parts(task)
        if holdout.role != "train" and not (plan.parent and plan.parent.card.has_seen(digests, holdout.slab)):
            _, depth, height, width = prepared.image.shape
            if holdout.slab:
                slices = prepared.working_slices(*holdout.slab)
                depth = min(depth, slices.stop - slices.start + 2 * SLAB_CONTEXT)
            self._validator.hold(use, example, round(depth * height * width * plan.recipe.passes))

    def _checkpoint(self) -> Checkpoint:
        plan = self._plan
        request = {
            "options": self._options.model_dump(include={"minutes", "seed"}),
            "task": self._task.text,
            "recipe": plan.recipe.model_dump(),
            "parent": plan.parent and plan.parent.id,
            "cases": sorted(case.id for case in plan.cases),
        }
        return Checkpoint(self._checkpoint_file, request)

    def _train(self, folder: Path, checkpoint: Checkpoint, group: ProcessGroup) -> tuple[Trainer, Step]:
        labels = sorted(use.model_dump_json() for use in self._trained_on)
        parent = self._plan.parent
        assignment = Assignment(
            task=(self._task.name, self._task.text),
            trained_for=(parent.card.task, parent.card.own_task.text) if parent else None,
            recipe=self._plan.recipe,
            device=self._options.device,
            seed=self._options.seed,
            prepared_cases=folder,
            weights=self._plan.parent.weights if self._plan.parent else None,
            checkpoint=checkpoint.path if checkpoint.fits(labels) else None,
        )
        group.share(assignment.model_dump(mode="json"))
        trainer = assignment.trainer(group, self._bank)
        if assignment.checkpoint:
            self._notes.append(f"Resumed an interrupted run at {trainer.progress:.0%}.")
        elif checkpoint.path.exists():
            self._notes.append("An interrupted run had other labels or options, so it was not resumed.")
        self._resumed_at = trainer.progress
        reported, saved = 0.0, time.monotonic()
        for step in trainer.run(
            self._started + self._budget, self._validator.pixels + cost_in_pixels(self._plan.recipe)
        ):
            if time.monotonic() - saved > min(SECONDS_BETWEEN_CHECKPOINTS, self._budget / 10):
                checkpoint.save(trainer, labels, self._cases_read)
                saved = time.monotonic()
            if time.monotonic() - reported > SECONDS_BETWEEN_REPORTS:
                self.update(message="Training", steps=step.count, training_dice=step.dice)
                reported = time.monotonic()
        return trainer, step

    def _quantised(self, trainer: Trainer, folder: Path) -> Quantised | None:
        try:
            return quantised(trainer.model, trainer.next_batch, folder)
        # The copy only saves time, which is not worth a trained model.
        except Exception as error:
            log_failure("Making the 8-bit copy", error)
            self._notes.append(f"It has no 8-bit copy: {failure_reason(error)}")
            return None

    def _card(self, model: Model, step: Step, verdict: Verdict) -> Card:
        task, parent = self._task, self._plan.parent
        seen: dict[str, Slab | None] = dict(parent.card.seen) if parent else {}
        for scan, slab in self._seen.items():
            seen[scan] = slab if seen.get(scan, slab) == slab else None
        return Card(
            id="",
            task=task.name,
            created=now(),
            recipe_name=self._options.recipe,
            recipe=model.recipe,
            sequences=model.learned.sequences,
            outline_only=model.learned.outline_only,
            labels=dict(task.labels),
            task_file=task.text,
            voxel_range=voxel_range(model.recipe, self._grids),
            appearance=appearance_of(
                self._traits, parent.card.appearance if parent and parent.card.task == task.name else None
            ),
            started_from=parent.id if parent else "scratch",
            options=self._options.model_dump() | {"device": str(model.device)},
            steps=step.count,
            seconds=round(time.monotonic() - self._started, 1),
            trained_on=self._trained_on,
            seen=seen,
            scored_on=verdict.scored_on,
            scores=verdict.scores,
            training_dice=step.dice,
            comparison=verdict.comparison,
            notes=[],
        )
