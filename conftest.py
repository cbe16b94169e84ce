"""Settings for the tests and for the docstring examples alike."""

import gc
import os
from importlib.util import find_spec

os.environ["MPLBACKEND"] = "Agg"
# Idle BLAS and OpenMP threads spin by default, and take the cores from xdist's other workers.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# Compiling allocates millions of objects, and the default threshold would scan them too often.
gc.set_threshold(100_000)

# Looking for docstring examples imports every module, and torch is optional.
collect_ignore_glob = [] if find_spec("torch") else ["mlkernel/_backends/torch/*"]
