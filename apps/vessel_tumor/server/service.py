"""The parts of one running server, wired together."""

from collections import Counter
from contextlib import suppress

from vessel_tumor.errors import ArchiveFault
from vessel_tumor.server.archive_watch import PATIENCE_SECONDS
from vessel_tumor.server.datastore import StudiesDatastore
from vessel_tumor.server.inference import Segmenter
from vessel_tumor.server.jobs import JobQueue
from vessel_tumor.server.selection import NextSample, UncertaintyScoring
from vessel_tumor.server.training import Trainer
from vessel_tumor.server.uploads import Sessions
from vessel_tumor.tasks import TASKS
from vessel_tumor.workflows.pick import STRATEGIES, Picker
from vessel_tumor.workspace.files import remove_idle
from vessel_tumor.workspace.workspace import Workspace

ABANDONED_SECONDS = 8 * 24 * 3600


class Service:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.datastore = StudiesDatastore(workspace)
        self.sessions = Sessions(workspace.folder / "sessions")
        self.training, self.batches = JobQueue("Training"), JobQueue("Batch segmentation")
        picker = Picker(workspace)
        self.scoring = UncertaintyScoring(picker)
        self.segmenters = {name: Segmenter(workspace, picker, task) for name, task in TASKS.items()}
        self.trainers = {name: Trainer(workspace, self.training, task) for name, task in TASKS.items()}
        self.strategies = {name: NextSample(name, picker, self.scoring) for name in STRATEGIES}
        workspace.runs.close_unfinished("ERROR", "Training was cut off when the server stopped.")
        remove_idle(workspace.scratch, ABANDONED_SECONDS)
        self.sessions.expire()

    def catch_up(self) -> None:
        """Take in an archive's latest corrections. What is here can be trained on while the archive is down."""
        with suppress(ArchiveFault):
            self.workspace.catch_up(PATIENCE_SECONDS)

    def label_names(self) -> list[str]:
        """On each new sample Slicer runs the model that owns the first label, so the commoner task leads."""
        counts = Counter(case.task.name for case in self.workspace.studies.catalog.cases.values())
        return [label for task in sorted(TASKS.values(), key=lambda task: -counts[task.name]) for label in task.names]
