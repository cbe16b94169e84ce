"""The disk cache of compiled functions is invalidated by any change of the source."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import mlkernel

# The test package omits mlkernel's __init__.py, since importing it takes seconds.
PROGRAM_SOURCE = """
from package.caller import call_inlined
print(call_inlined(), sum(call_inlined.stats.cache_hits.values()))
"""
CALLER_SOURCE = """
from ._utils.compile import compile_loop
from .solvers.inlined import get_value

@compile_loop
def call_inlined():
    return get_value()
"""
INLINED_SOURCE = """
from .._utils.compile import compile_loop

@compile_loop
def get_value():
    return {}
"""


def test_compilation_cache_is_invalidated_by_dependency_change(tmp_path):
    package = tmp_path / "package"
    for name in "_utils", "solvers":
        (package / name).mkdir(parents=True)
    shutil.copy(Path(mlkernel.__file__).parent / "_utils/compile.py", package / "_utils")
    (package / "caller.py").write_text(CALLER_SOURCE)
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}

    def run_program(value):
        (package / "solvers/inlined.py").write_text(INLINED_SOURCE.format(value))
        output = subprocess.check_output(
            [sys.executable, "-B", "-c", PROGRAM_SOURCE],
            cwd=tmp_path,
            env=environment,
            text=True,
        )
        return output.split(), len(list(tmp_path.glob("cache/*/*.nb[ic]")))

    assert run_program(1) == (["1", "0"], 4)
    assert run_program(1) == (["1", "1"], 4)
    assert run_program(2) == (["2", "0"], 4)
