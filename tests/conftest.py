import pytest

import harness
from vessel_tumor.cli import main
from vessel_tumor.workflows.demo import write_demo
from vessel_tumor.workspace.workspace import Workspace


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
