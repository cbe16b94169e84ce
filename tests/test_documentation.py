"""The code in README.md, docs/ and examples/ runs, and optional dependencies are optional."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import mlkernel

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# A block fenced as ```py needs data, a cluster or a GPU, so it is compiled but not run.
CODE_BLOCK_PATTERN = re.compile(r"^```(python|py)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if CODE_BLOCK_PATTERN.search(p.read_text("utf-8"))],
    ids=lambda p: p.name,
)
def test_documentation_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": __name__}
    for language, source in CODE_BLOCK_PATTERN.findall(page.read_text("utf-8")):
        code = compile(source, page.name, "exec")
        if language == "python":
            exec(code, namespace)


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda p: p.name)
@pytest.mark.filterwarnings("ignore:.*non-interactive")
def test_example_script_plots_data_on_all_axes(script):
    figure = runpy.run_path(str(script))["figure"]
    assert all(ax.has_data() for ax in figure.axes)


def test_api_reference_lists_every_public_name():
    reference = (ROOT / "docs/api.md").read_text("utf-8").split()
    modules = [
        mlkernel,
        mlkernel.datasets,
        mlkernel.plotting,
        mlkernel.reproduce,
        mlkernel.testing,
    ]
    names = {f"{module.__name__}.{name}" for module in modules for name in module.__all__}
    assert names <= set(reference)


def test_package_runs_without_optional_dependencies_or_writable_cache():
    code = """
import sys
from importlib.machinery import PathFinder
find_spec, extras = PathFinder.find_spec, ["torch", "distributed", "matplotlib", "pandas"]
PathFinder.find_spec = lambda name, *args: None if name in extras else find_spec(name, *args)
import tempfile
def raise_permission_error(*arguments, **options):
    raise PermissionError
tempfile.TemporaryFile = raise_permission_error  # numba's test for a writable directory
import mlkernel
print(mlkernel.MultilayerKernel([1]).diag([[2.0]]))
mlkernel.plotting.DepthDisplay({}).plot()
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout == "[4.]\n"
    assert 'needs matplotlib. Install it with `pip install ".[plot]"`' in result.stderr
