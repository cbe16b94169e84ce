"""Test the selection of ridge plans, and solves that start from an earlier solution."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import make_blob_data

from mlkernel._backends.cpu.backend import CPU
from mlkernel._inputs.targets import encode_targets
from mlkernel._layers import parse_layers
from mlkernel._machine.tuning import build_fixed_gram
from mlkernel._runtime.runtime import open_runtime
from mlkernel._solvers.ridge.cholesky import factorize_gram
from mlkernel._solvers.ridge.dispatch import run_plan
from mlkernel._solvers.ridge.plan import RidgeMethod, SolvePlan, select_ridge_plan
from mlkernel._solvers.ridge.problem import Landmarks, RidgeProblem
from mlkernel._solvers.ridge.solver import RidgeSolver
from mlkernel._solvers.svm import solver as svm_solver

METHODS = [
    ("CHOLESKY", "float64"),
    ("SCHUR_COMPLEMENT", "float64"),
    ("LANCZOS", "float64"),
    ("MIXED_PRECISION", "float32"),
    ("MIXED_PRECISION", "int16"),
    ("NYSTROM", "float64"),
]


def build_gram(X, dtype="float64"):
    return build_fixed_gram(X, np.arange(len(X)), parse_layers([1, 2]), dtype, CPU)


def compute_matrix(gram):
    return gram.compute_block(slice(None), slice(None), open_runtime())


def compute_outputs(solution, K):
    return K[:, solution.support] @ solution.coefficients + solution.intercept


def make_problem(n_rows, dtype="float64", **fields):
    X, _, y = make_blob_data(n_rows)
    fields = {"tolerance": 1e-3} | fields
    return RidgeProblem(build_gram(X, dtype), y[:, None], np.ones(n_rows), **fields)


@pytest.mark.parametrize(
    ("n_rows", "dtype", "Cs", "max_memory", "fields", "expected"),
    [
        (500, "float32", [1], None, {}, "CHOLESKY float32 float32"),
        (500, "float32", [1e5], None, {}, "CHOLESKY float64 float64"),
        (500, "float32", [1e5], None, {"tolerance": None}, "CHOLESKY float32 float32"),
        (2000, "float64", [0.1, 1, 10], None, {}, "LANCZOS float64 float32"),
        (3000, "float64", [1], None, {"held_out_count": 3000}, "CHOLESKY float64 float32"),
        (20_000, "float64", [1], "2GB", {}, "MIXED_PRECISION float64 float32"),
        (20_000, "float64", [1], "800MB", {}, "MIXED_PRECISION float64 int16"),
        (20_000, "float64", [1], "200MB", {}, "SCHUR_COMPLEMENT float64 float64"),
    ],
)
def test_select_ridge_plan_follows_size_conditioning_and_budget(
    n_rows, dtype, Cs, max_memory, fields, expected
):
    problem = make_problem(n_rows, dtype, **fields)
    plan = select_ridge_plan(problem, Cs, open_runtime(1, max_memory))
    assert f"{plan.method.name} {plan.dtype} {plan.storage_dtype}" == expected


def assert_method_matches_dense_solve(method, storage_dtype, runtime):
    """Run one ridge method on the back end of `runtime`. test_torch.py calls this too."""
    weights = np.random.default_rng(0).uniform(0.5, 2, 700)
    problem = replace(make_problem(700), weights=weights, tolerance=1e-6)
    K = compute_matrix(problem.gram)
    problem = replace(problem, gram=replace(problem.gram, backend=runtime.backend))
    if method == "NYSTROM":
        problem = replace(problem, landmarks=Landmarks(700, np.arange(700)))
    plan = SolvePlan(RidgeMethod[method], "float64", storage_dtype, runtime, head_row_count=200)
    Cs = [0.1, 1, 10]
    for C, solution in zip(Cs, run_plan(problem, Cs, plan), strict=True):
        expected = K @ np.linalg.solve(K + np.diag(1 / (C * weights)), problem.targets)
        assert_allclose(compute_outputs(solution, K), expected, atol=1e-4)


@pytest.mark.parametrize(("method", "storage_dtype"), METHODS)
def test_every_ridge_method_matches_dense_solve(method, storage_dtype):
    assert_method_matches_dense_solve(method, storage_dtype, open_runtime())


@pytest.mark.parametrize(
    ("n_rows", "settings", "max_memory"),
    [
        (1500, {}, "8MB"),
        (4200, {}, None),
        (14_000, {"n_landmarks": 1100, "random_state": 0}, None),
    ],
    ids=["schur complement", "mixed precision", "landmarks"],
)
def test_iterative_ridge_resumes_from_its_solution(n_rows, settings, max_memory):
    X, _, y = make_blob_data(n_rows)
    gram = build_gram(X)
    targets = encode_targets(100 * y + 7, np.ones(n_rows), "regression", None)
    solver = RidgeSolver(tol=1e-5, **settings)
    runtime = open_runtime(max_memory=max_memory)
    (expected,) = solver.solve(gram, targets, [10], runtime)
    (actual,) = replace(solver, random_state=1).solve(gram, targets, [10], runtime, expected)
    assert actual.iterations == 1 < expected.iterations
    assert_array_equal(actual.support, expected.support)
    assert_allclose(actual.coefficients, expected.coefficients, rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize(("n_old_rows", "C"), [(1, 10), (170, 10), (200, 10), (170, 3)])
@pytest.mark.usefixtures("small_tiles")
def test_ridge_extends_factor_to_appended_rows(n_old_rows, C):
    X, _, y = make_blob_data(200)
    gram = build_gram(X)
    targets = encode_targets(y, np.ones(200), "regression", None)
    runtime = open_runtime()
    old_rows = np.arange(n_old_rows)
    old_gram = gram.select_rows(old_rows)
    (initial,) = RidgeSolver().solve(old_gram, targets[old_rows], [10], runtime)
    factor = factorize_gram(old_gram, np.full(n_old_rows, 0.1), "float64", runtime)
    original_panels = [panel.copy() for panel in factor.panels]
    (actual,) = RidgeSolver().solve(
        gram, targets, [C], runtime, initial._replace(factor=factor)
    )
    expected = np.linalg.solve(compute_matrix(gram) + np.eye(200) / C, y - y.mean())
    assert_allclose(actual.coefficients[:, 0], expected, atol=1e-9)
    assert (actual.factor.panels[0] is factor.panels[0]) == (C == 10)  # a new C changes L
    for panel, original_panel in zip(factor.panels, original_panels, strict=True):
        assert_array_equal(panel, original_panel)


@pytest.mark.parametrize("n_classes", [0, 2, 4])
@pytest.mark.parametrize("C", [0.3, 1, 3])
@pytest.mark.parametrize("n_rows", [600, 1300], ids=["full matrix", "row cache"])
def test_svm_from_earlier_solution_matches_cold_start(n_classes, C, n_rows):
    X, labels, y = make_blob_data(n_rows, max(n_classes, 2))
    task = "classification" if n_classes else "regression"
    targets = encode_targets(labels if n_classes else 50 * y, np.ones(n_rows), task, None)
    gram = build_gram(X)
    solver = svm_solver.SvmSolver(scale=True, tol=1e-4)
    runtime = open_runtime()
    old_rows = np.arange(n_rows - 5)
    (initial,) = solver.solve(gram.select_rows(old_rows), targets[old_rows], [1], runtime)
    (actual,) = solver.solve(gram, targets, [C], runtime, initial)
    (expected,) = solver.solve(gram, targets, [C], runtime)
    K = compute_matrix(gram)
    expected_outputs = compute_outputs(expected, K)
    tolerance = 2e-3 * expected_outputs.std()
    assert_allclose(compute_outputs(actual, K), expected_outputs, atol=tolerance)
    if C == 1:
        assert np.sum(actual.iterations) < np.sum(expected.iterations)
