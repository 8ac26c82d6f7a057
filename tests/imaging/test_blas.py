"""OpenBLAS keeps to one thread, whether it loads before the app or after."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
{before}
from vessel_tumor.imaging.blas import use_one_blas_thread
use_one_blas_thread()
import os, scipy.linalg, threadpoolctl
threads = {{one["num_threads"] for one in threadpoolctl.threadpool_info() if one["internal_api"] == "openblas"}}
assert threads <= {{1}} and os.environ["OPENBLAS_NUM_THREADS"] == "1", threads
"""


@pytest.mark.parametrize("before", ["", "import numpy, threadpoolctl; threadpoolctl.threadpool_limits(2)"])
def test_every_copy_of_openblas_gets_one_thread(before):
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    subprocess.run([sys.executable, "-c", PROGRAM.format(before=before)], env=environment, check=True)
