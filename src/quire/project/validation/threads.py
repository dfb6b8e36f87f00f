"""Loading NumPy without a thread for each core, which a login node's limits may forbid."""

import os
from importlib import import_module

_THREADS_VARIABLE = "OPENBLAS_NUM_THREADS"


def load_numpy() -> None:
    """Import NumPy without a thread for each core, which a login node's limits may forbid.

    The variable is read only on loading. It is then removed, so that no command inherits it.
    """
    if _THREADS_VARIABLE not in os.environ:
        os.environ[_THREADS_VARIABLE] = "1"
        try:
            import_module("numpy")
        finally:
            del os.environ[_THREADS_VARIABLE]
