from dataclasses import replace

import pytest

import harness
import orthanc
from vessel_tumor.admin.demo import write_demo
from vessel_tumor.cli import main
from vessel_tumor.learning.training import Trainer
from vessel_tumor.options import TrainOptions
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import TUMOR
from vessel_tumor.training import plan
from vessel_tumor.training.run import retrain


@pytest.fixture
def studies(tmp_path):
    folder = tmp_path / "studies"
    folder.mkdir()
    return folder


@pytest.fixture
def workspace(studies):
    return Workspace(studies, starters=None)


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """Read-only: copy it to change it."""
    folder = tmp_path_factory.mktemp("demo")
    write_demo(folder)
    return folder


@pytest.fixture(scope="session")
def real_scans(tmp_path_factory):
    """Unpacks the public scans under the given prefixes."""
    if not (harness.SCANS / "unpack.py").exists():
        pytest.skip("the public scans are absent; set VESSEL_TUMOR_SCANS to their folder")
    folder = tmp_path_factory.mktemp("scans")
    return lambda *prefixes: harness.unpack(folder, *prefixes)


@pytest.fixture
def run(capsys):
    def command(*arguments, status=0):
        assert main(list(map(str, arguments))) == status
        output = capsys.readouterr()
        return output.err if status else output.out

    return command


@pytest.fixture
def train(workspace, monkeypatch):
    """Trains for a number of steps, so that the outcome does not depend on the machine's speed."""

    def run(steps, task=TUMOR, *, on=workspace, report=lambda run: None, hold_out=True, **options):
        monkeypatch.setattr(Trainer, "run", lambda self, *_: (self.step(step / steps) for step in range(steps)))
        planned = plan.plan_training(on, task, asked := TrainOptions(**options))
        # The phantoms are small.
        planned = replace(planned, recipe=planned.recipe.changed(optimisation={"patch": 48, "batch": 8}))
        return retrain(on, task, asked, report, hold_out=hold_out, plan=planned)

    return run


@pytest.fixture
def train_until(train, monkeypatch):
    """Starts a run as `train` does, and interrupts it after a step, with a checkpoint of that."""

    def run(last_step, *given):
        def interrupt(run):
            if run.steps == last_step:
                raise KeyboardInterrupt

        monkeypatch.setattr("vessel_tumor.training.run.SECONDS_BETWEEN_CHECKPOINTS", 0)
        monkeypatch.setattr("vessel_tumor.training.run.SECONDS_BETWEEN_REPORTS", 0)
        with pytest.raises(KeyboardInterrupt):
            train(*given, report=interrupt)

    return run


@pytest.fixture(scope="session")
def archive_programs():
    if not (orthanc.PROGRAM and orthanc.PLUGIN.exists()):
        pytest.skip("Orthanc with its DICOMweb plugin is absent")


@pytest.fixture
def predictions(monkeypatch):
    """Grows by one for each prediction that a model makes."""
    from vessel_tumor.learning.model import Model

    calls, real = [], Model.segment
    monkeypatch.setattr(Model, "segment", lambda *given, **named: calls.append(1) or real(*given, **named))
    return calls
