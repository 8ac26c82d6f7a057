"""The benchmark names its parts as text and imports them on use, so a wrong name would show only in a long run."""

import subprocess
import sys

import pytest

from harness import REPOSITORY, SCANS

pytestmark = pytest.mark.skipif(not SCANS.exists(), reason="The benchmark reads the public scans' splits on import")
NOT_ON_A_BARE_HOST = ("monailabel", "monai", "fastapi", "SimpleITK", "pydicom", "nrrd", "deepbet", "argon2")


def test_every_part_exists():
    import run

    assert all(callable(run.part_named(name)) for name in run.PARTS)
    assert run.PARTS.keys() >= run.ASKED_FOR


def test_the_parts_for_a_gpu_import_on_a_bare_host():
    code = f"import sys; sys.modules |= dict.fromkeys({NOT_ON_A_BARE_HOST}); import run; run.part_named('paper-tumor')"
    subprocess.run([sys.executable, "-c", code], cwd=REPOSITORY / "benchmarks", check=True)
