"""One training run: gather the labels, train within the budget, judge, store, and serve if better."""

import errno
import math
import shutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from vessel_tumor.errors import Conflict, SystemFault
from vessel_tumor.failures import failure_reason, log_failure
from vessel_tumor.inference.segment import model_of
from vessel_tumor.learning.appearance import appearance_of
from vessel_tumor.learning.devices import ANY_DEVICE, fallback_reason
from vessel_tumor.learning.distributed import ALONE, ProcessGroup
from vessel_tumor.learning.model import Learned, Model
from vessel_tumor.learning.patches import PatchBank
from vessel_tumor.learning.quantise import Quantised, cost_in_pixels, cost_in_seconds, quantised
from vessel_tumor.learning.training import Step, Trainer
from vessel_tumor.options import TrainOptions
from vessel_tumor.store.accounts.audit import BEGUN, DONE, REFUSED
from vessel_tumor.store.database import now
from vessel_tumor.store.files import unless_disk_is_full
from vessel_tumor.store.models.cards import Card, Slab
from vessel_tumor.store.models.holdouts import PATIENT_EVERY
from vessel_tumor.store.models.runs import AWAITS_ADMIN, NOT_SERVED, NOW_SERVED, Run
from vessel_tumor.store.models.versions import Version
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import Task
from vessel_tumor.training.assist import Assignment
from vessel_tumor.training.candidate import Validation, choose_share, final_verdict, first_verdict, validate
from vessel_tumor.training.checkpoint import Checkpoint
from vessel_tumor.training.data import TrainingCase, TrainingData
from vessel_tumor.training.examples import label_state
from vessel_tumor.training.folds import Fold, Weights, blend, cases_learned, folds_of, rests_on_held_out
from vessel_tumor.training.plan import Plan, plan_training, voxel_range
from vessel_tumor.training.promotion import Verdict
from vessel_tumor.training.serving import promote
from vessel_tumor.training.validation import cost_of

# Reading the cases, with the served version's masks of them, ends by this share of the budget. A run that goes on from
# a version needs fewer of them, and more time for scoring.
READING_SHARE, READING_SHARE_GOING_ON = 0.4, 0.25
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
    """Train a version, store it, and serve it if it is better.

    The budget counts from the monotonic time `started`. Without `hold_out`, nothing is scored or served. Of a `group`,
    only the leader calls this; the others `assist`. An `automatic` run has a checkpoint of its own.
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
        self._run = workspace.runs.begin(task)
        self._notes: list[str] = []
        self._resumed_at = 0.0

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
        task, options = self._task, self._options
        self._plan = plan
        self._notes += plan.notes
        if group.size == 1 and options.device in ANY_DEVICE and (why := fallback_reason()):
            self._notes.append(why)
        checkpoint = self._checkpoint()
        data = self._read(folder, hold_out, group, checkpoint)
        folds = folds_of(data, plan)
        cases = cases_learned(data, folds)
        assignment = self._assignment(folder)
        try:
            trainer, step, trained = self._train(data, folds, assignment, checkpoint, group)
        except FloatingPointError:
            checkpoint.discard()
            raise SystemFault("The loss is no longer finite. Try another seed, or other starting weights.") from None

        self.update(message="Scoring the new version", steps=step.count, training_dice=step.dice)
        model, served_id = trainer.model, plan.rival.id if plan.rival else None
        model.learned = self._learned(cases)
        evidence = self._blend(model, assignment, folds, trained) if plan.distils else None
        int8 = self._quantised(trainer, folder)
        model.finish(int8.graph if int8 else None)
        evidence = evidence or validate(task, served_id, folds[0].scored, model)
        patients = len({case.patient for case in data.scored if not case.is_empty})
        if served_id:
            verdict = final_verdict(evidence, model, data.unlabelled, patients, is_scored=not plan.distils)
        else:
            verdict = first_verdict(evidence, step.dice if hold_out else {})
        card = self._card(model, step, cases, evidence)
        verdict = self._unless_blocked(verdict, card)
        if verdict.serve and served_id and not data.unlabelled:
            self._notes.append("There was no unlabelled case on which to compare the two versions as well.")
        if not verdict.serve and served_id and not task.validation and rests_on_held_out(data):
            self._notes.append(f"Only patients who never train are evidence: one in {PATIENT_EVERY} of those labelled.")
        if missed := ", ".join(card.unlearned):
            self._notes.append(f"It has not learned {missed}. Label more of that, or train for longer.")

        last = {"notes": [*self._notes, verdict.reason], "int8_dice_lost": int8.dice_lost if int8 else None}
        card = card.model_copy(update=last)
        version = self._workspace.versions.add(task, card, model.serialised(), int8.graph if int8 else None)
        checkpoint.discard()
        served = verdict.serve and self._promote(version)
        reason = verdict.reason + (" The served version was changed meanwhile." if verdict.serve != served else "")
        message = f"{version.id} is {NOW_SERVED if served else NOT_SERVED}. {reason}"
        return self.update(status="DONE", message=message, version=version.id, served=served, scores=card.scores)

    def _read(self, folder: Path, hold_out: bool, group: ProcessGroup, checkpoint: Checkpoint) -> TrainingData:
        task, plan = self._task, self._plan
        served = model_of(plan.rival, group.device(self._options.device), task) if plan.rival else None
        held_back = self._run.held_back
        data = TrainingData(self._workspace, task, plan, self._options, folder, served, held_back, hold_out=hold_out)
        share = READING_SHARE_GOING_ON if plan.distils else READING_SHARE
        # To resume, it must read what the interrupted run did, however long that takes now.
        deadline = math.inf if checkpoint.has_same_settings else self._started + share * self._budget
        try:
            data.read(deadline, checkpoint.cases_read, lambda message: self.update(message=message))
        finally:
            self._notes += data.notes
            self.update(held_back=data.held_back)
        return data

    def _learned(self, cases: Sequence[TrainingCase]) -> Learned:
        parent = self._plan.parent
        known = {name for case in cases for name in case.sequences}.union(parent.card.sequences if parent else ())
        # Without a teacher, weights that go on learning outlines alone drift in what they knew of the parts.
        keeps_parts = self._plan.distils and parent is not None and not parent.card.outline_only
        has_parts = keeps_parts or any(case.has_parts for case in cases)
        return Learned(tuple(name for name in self._task.sequences if name in known), outline_only=not has_parts)

    def _blend(self, model: Model, assignment: Assignment, folds: Sequence[Fold], trained: list[Weights]) -> Validation:
        """Give the model weights between the parent's and the folds', and return the evidence for them."""
        assert self._plan.rival
        trial = assignment.model(model.device)
        trial.learned, parent = model.learned, _copy_of_weights(trial)

        def model_with(weights: Weights) -> Model:
            trial.load_state_dict(dict(weights))
            return trial.finish()

        share, evidence = choose_share(
            self._task, self._plan.rival.id, folds, parent, trained, model_with, adds_class=model.has_untrained_outputs
        )
        model.load_state_dict(blend(parent, trained, share))
        return evidence

    def _unless_blocked(self, verdict: Verdict, card: Card) -> Verdict:
        """Withhold a promotion that would take a service away, or that is an admin's to make."""
        if verdict.serve and (loss := self._service_lost(card)):
            return Verdict(False, f"{verdict.reason} But {loss}, which is served now.")
        if verdict.serve and self._task.approval:
            return Verdict(False, f"{verdict.reason} It has earned promotion, which {AWAITS_ADMIN}")
        return verdict

    def _promote(self, version: Version) -> bool:
        """Serve the version, and return False if an admin has meanwhile chosen another."""
        audit, task, served = self._workspace.audit, self._task, self._plan.served
        # The audit trail comes first, so that a kill cannot leave a promotion out of it.
        entry, outcome = audit.record("server:training", "promoted", task.name, version.id, BEGUN), DONE
        try:
            promote(self._workspace.versions, task, version.id, served.id if served else None)
        except Conflict:
            outcome = REFUSED
        with unless_disk_is_full():
            audit.settle(entry, task.name, version.id, outcome)
        return outcome == DONE

    def _service_lost(self, card: Card) -> str | None:
        """Name something that the served version does for a stored case, and this one would not."""
        task, cases = self._task, self._workspace.studies.catalog.cases.values()
        if not self._plan.served:
            return None
        served = self._plan.served.card
        for case in (case for case in cases if case.task is task and served.can_use(case.inputs)):
            if not all(map(served.accepts, case.grids.values())):
                continue
            if not all(map(card.accepts, case.grids.values())):
                return f"it would refuse the voxel size of {case.id}"
            if not card.can_use(case.inputs):
                return f"it would refuse the sequences of {case.id}"
            if card.outline_only and not served.outline_only and task.parts_need in case.inputs:
                return f"it learned only outlines, and would give no classes for {case.id}"
            if not (self._plan.rival or served.classes_lost_by(task)):
                return f"it could not be compared with the served version, and would take over {case.id}"
        return None

    def _checkpoint(self) -> Checkpoint:
        plan = self._plan
        request = {
            "options": self._options.model_dump(include={"minutes", "seed"}),
            "task": self._task.text,
            "recipe": plan.recipe.model_dump(),
            "parent": plan.parent and plan.parent.id,
            "rival": plan.rival and plan.rival.id,
            "cases": sorted(case.id for case in plan.cases),
        }
        return Checkpoint(self._checkpoint_file, request)

    def _assignment(self, folder: Path) -> Assignment:
        parent = self._plan.parent
        return Assignment(
            task=(self._task.name, self._task.text),
            trained_for=(parent.card.task, parent.card.own_task.text) if parent else None,
            recipe=self._plan.recipe,
            device=self._options.device,
            seed=self._options.seed,
            prepared_cases=folder,
            weights=shutil.copyfile(parent.weights, folder / "parent.safetensors") if parent else None,
            distils=self._plan.distils,
            outline_only=bool(parent and parent.card.outline_only),
        )

    def _train(
        self,
        data: TrainingData,
        folds: Sequence[Fold],
        assignment: Assignment,
        checkpoint: Checkpoint,
        group: ProcessGroup,
    ) -> tuple[Trainer, Step, list[Weights]]:
        """Train each fold for its share of the time. Return the last trainer and step, and each fold's weights."""
        # Fold by fold, since saved weights must not be scored on patients that they learned.
        labels = [sorted(case.use.model_dump_json() for case in cases_learned(data, [fold])) for fold in folds]
        resume_from = checkpoint.path if checkpoint.fits(labels) else None
        if not resume_from and checkpoint.path.exists():
            self._notes.append("An interrupted run had other labels or options, so it was not resumed.")
        finished = list(checkpoint.finished) if resume_from else []
        seconds, pixels = self._time_of_each(folds, data, group.device(self._options.device).type)
        reported, saved = 0.0, time.monotonic()
        for fold in folds[len(finished) :]:
            deadline, earlier_steps = time.monotonic() + seconds, sum(steps for _, steps in finished)
            trainer = _trainer_for(fold, assignment, resume_from, data.bank, group)
            if resume_from:
                self._resumed_at, resume_from = (len(finished) + trainer.progress) / len(folds), None
                self._notes.append(f"Resumed an interrupted run at {self._resumed_at:.0%}.")
            for step in trainer.run(deadline, pixels):
                if time.monotonic() - saved > min(SECONDS_BETWEEN_CHECKPOINTS, self._budget / 10):
                    checkpoint.save(trainer, labels, data.cases_read, finished)
                    saved = time.monotonic()
                if time.monotonic() - reported > SECONDS_BETWEEN_REPORTS:
                    self.update(message="Training", steps=earlier_steps + step.count, training_dice=step.dice)
                    reported = time.monotonic()
            finished.append((_copy_of_weights(trainer.model), step.count))
        group.share(None)
        return trainer, Step(earlier_steps + step.count, step.loss, step.dice), [weights for weights, _ in finished]

    def _time_of_each(self, folds: Sequence[Fold], data: TrainingData, device_type: str) -> tuple[float, int]:
        """Return each fold's seconds, and the pixels for whose scoring it must leave time within them."""
        seconds, recipe = self._started + self._budget - time.monotonic(), self._plan.recipe
        # A blend is scored at two shares of the way, and then with its final weights.
        scored = [case for fold in folds for case in fold.scored] * (3 if self._plan.distils else 1)
        reserved, pixels = cost_of([*scored, *data.unlabelled])
        if device_type == "cpu":
            pixels += cost_in_pixels(recipe)
        else:
            reserved += cost_in_seconds(recipe)
        return max(seconds / 2, seconds - reserved) / len(folds), pixels // len(folds)

    def _quantised(self, trainer: Trainer, folder: Path) -> Quantised | None:
        try:
            return quantised(trainer.model, trainer.next_batch, folder)
        # The copy only saves time, which is not worth a trained model.
        except Exception as error:
            log_failure("Making the 8-bit copy", error)
            self._notes.append(f"It has no 8-bit copy: {failure_reason(error)}")
            return None

    def _card(self, model: Model, step: Step, cases: Sequence[TrainingCase], evidence: Validation) -> Card:
        task, parent = self._task, self._plan.parent
        seen: dict[str, Slab | None] = dict(parent.card.seen) if parent else {}
        for case in cases:
            for digest in case.digests:
                slab = case.use.slab if digest == case.use.scan else None
                seen[digest] = slab if seen.get(digest, slab) == slab else None
        inherited = parent.card.appearance if parent and parent.card.task == task.name else None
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
            voxel_range=voxel_range(model.recipe, [case.grid for case in cases]),
            appearance=appearance_of([case.traits for case in cases], inherited),
            started_from=parent.id if parent else "scratch",
            options=self._options.model_dump() | {"device": str(model.device)},
            steps=step.count,
            seconds=round(time.monotonic() - self._started, 1),
            trained_on=[case.use for case in cases],
            seen=seen,
            scored_on=evidence.uses,
            scores=evidence.scores,
            training_dice=step.dice,
            comparison=evidence.comparison(),
            notes=[],
            terms=parent.card.terms if parent else None,
        )


def _trainer_for(
    fold: Fold, assignment: Assignment, checkpoint: Path | None, bank: PatchBank, group: ProcessGroup
) -> Trainer:
    """Start every process of the group on the fold."""
    assignment = assignment.model_copy(update={"left_out": fold.left_out, "checkpoint": checkpoint})
    group.share(assignment.model_dump(mode="json"))
    return assignment.trainer(group, bank)


def _copy_of_weights(model: Model) -> Weights:
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in model.state_dict().items()}
