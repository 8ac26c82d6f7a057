"""Putting unlabelled cases in the order of a strategy, and saying why one stands where it does."""

import random
import zlib
from collections import Counter
from collections.abc import Mapping

import numpy as np

from vessel_tumor.active_learning.ranking import coverage_gain, percentile_ranks, worth_by
from vessel_tumor.store.cases.assessments import Assessment
from vessel_tumor.store.cases.case import Case
from vessel_tumor.store.workspace import Workspace

# Clients take the first one unless told otherwise.
STRATEGIES = {
    "auto": "A case that the model is unsure of, and that stands for many unlabelled ones",
    "uncertainty": "The case on which the served model expects its largest error",
    "diversity": "The case that best stands for those unlike the labelled ones",
    "random": "Any unlabelled case",
    "first": "Unlabelled cases in the order of their ids",
}
DEFAULT_STRATEGY = next(iter(STRATEGIES))
# A case without a score counts as the median of those with one, and as no less than this.
UNKNOWN_ERROR = 0.1
UNASSESSED = Assessment()


class CaseRanking:
    def __init__(
        self,
        workspace: Workspace,
        strategy: str,
        everything: Mapping[str, Case],
        candidates: list[Case],
        assessments: Mapping[str, Assessment],
    ) -> None:
        self._workspace, self._strategy, self.everything = workspace, strategy, everything
        # Those reserved by now, or handed out of this ranking since.
        self.reserved = {*workspace.reservations.current()}
        self._found, checked = assessments, workspace.labels.records.checked_counts()
        # By case id, its coverage gain's rank among its task's candidates.
        self._typical: dict[str, float] = {}
        self.cases, worth, refused = list(candidates), {}, set()
        if strategy == "random":
            random.shuffle(self.cases)
        elif strategy != "first":
            # Ties fall alike each time, so that the case which was drafted ahead is the one handed out.
            self.cases.sort(key=lambda case: (not self.assessment(case.id).features, zlib.crc32(case.id.encode())))
            worth = self._worth(everything, {case.id for case in candidates} - {*self.reserved, *checked})
            # These would come without a draft.
            refused = {case_id for case_id, one in self._found.items() if one.version and one.uncertainty is None}
        self.cases.sort(key=lambda case: (case.id in refused, checked.get(case.id, 0), -worth.get(case.id, 0)))
        self._by_version = Counter((case.task.name, self.assessment(case.id).version) for case in self.cases)

    def assessment(self, case_id: str) -> Assessment:
        return self._found.get(case_id, UNASSESSED)

    def _worth(self, everything: Mapping[str, Case], untouched: set[str]) -> dict[str, float]:
        worth: dict[str, float] = {}
        for task in dict.fromkeys(case.task for case in self.cases):
            if own := [case.id for case in self.cases if case.task is task]:
                covered = [case.id for case in everything.values() if case.id not in untouched and case.task is task]
                errors, gains = self._errors(own), self._gains(own, covered)
                worth |= zip(own, worth_by(self._strategy, errors, gains).tolist(), strict=True)
                self._typical |= zip(own, percentile_ranks(gains).tolist(), strict=True)
        return worth

    def _errors(self, case_ids: list[str]) -> np.ndarray:
        """Returns the expected errors. An earlier version's stands in until the served one's is known."""
        errors = np.array([self.assessment(case_id).uncertainty for case_id in case_ids], float)
        known = errors[~np.isnan(errors)]
        return np.nan_to_num(errors, nan=max(UNKNOWN_ERROR, float(np.median(known)) if known.size else 0))

    def _gains(self, case_ids: list[str], covered: list[str]) -> np.ndarray:
        """Returns the coverage gains, with NaN for a case whose features are not known."""
        own, others = ([self.assessment(one).features or b"" for one in ids] for ids in (case_ids, covered))
        described, gains = np.array([bool(features) for features in own]), np.full(len(own), np.nan)
        if described.any():
            row = np.dtype((np.float32, max(map(len, own)) // 4))
            gains[described] = coverage_gain(*(np.frombuffer(b"".join(rows), row) for rows in (own, others)))
        return gains

    def reason(self, case: Case) -> str:
        if self._strategy in ("random", "first"):
            return f"{STRATEGIES[self._strategy]}."
        own, served = self.assessment(case.id), self._workspace.versions.served_id(case.task)
        total = sum(count for (task, _), count in self._by_version.items() if task == case.task.name)
        error = "The model has not looked at it yet"
        if own.uncertainty is not None:
            error = f"The model expects about {own.uncertainty:.0%} of its draft to need correcting"
        doubt = f"{error}; it has drafted {self._by_version[case.task.name, served]} of {total} unlabelled cases."
        doubt = doubt if served else "No model is served."
        likeness = "It has not been compared with the other cases yet."
        if own.features:
            likeness = f"It stands for the unlabelled cases better than {self._typical[case.id]:.0%} of them."
        return {"uncertainty": doubt, "diversity": likeness, "auto": f"{doubt} {likeness}"}[self._strategy]
