"""Keeping OpenBLAS to one thread. Its others spin on every core when it loads, and after each affine it inverts."""

import os
import sys

VARIABLE = "OPENBLAS_NUM_THREADS"


def use_one_blas_thread() -> None:
    """Limit this process and those that it starts, unless the user has set a number. Best done before NumPy loads."""
    if VARIABLE in os.environ:
        return
    os.environ[VARIABLE] = "1"
    # A library reads the variable as it loads, and MONAI Label's launcher loads NumPy before the app.
    if "numpy" in sys.modules:
        from threadpoolctl import threadpool_limits

        threadpool_limits(1, "blas")
