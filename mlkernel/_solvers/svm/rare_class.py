"""Binary classification in which one class is rare and hard to predict.

The hinge loss is then minimized by a nearly constant function, which predicts the majority
class and ranks the rows poorly. With balanced class weights the function ranks them well, and
a logistic regression on its values restores the decision threshold.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from scipy.special import expit

from ..._inputs.duplicates import shuffle_rows
from ..._inputs.targets import Targets
from ..._kernels.gram import Gram
from ..._runtime.runtime import Runtime
from ..base import Solution

MAX_RARE_FRACTION = 1 / 3
# The function is nearly constant if the rare rows' coefficients exceed this fraction of their
# bounds on average.
MAX_SATURATION = 0.8
# A smooth function ranks noisy labels better, and does not overfit them.
BALANCED_C_FACTOR = 0.01
# A pilot sample with this many rows and rare rows suffices to detect saturation. A large
# problem then skips the constant solution, which is the slowest to converge.
PILOT_ROW_COUNT = 3000
PILOT_RARE_COUNT = 200
LOGISTIC_ROW_COUNT = 10_000
LOG_ODDS_PER_MARGIN = 2.0  # keeps the majority class near the margin, as without balancing
NEWTON_STEP_COUNT = 20
SLOPE_PENALTY = 0.1  # keeps the slope finite if the scores separate the classes
MIN_SLOPE = 1e-3  # preserves the signs of the coefficients, which identify their classes

PathSolver = Callable[
    [Gram, Targets, Sequence[float], Runtime, Solution | None], list[Solution]
]


def solve_with_rare_class(
    solve_path: PathSolver,
    gram: Gram,
    targets: Targets,
    Cs: Sequence[float],
    runtime: Runtime,
    initial: Solution | None,
) -> list[Solution]:
    """Return the solution for each C, with balanced classes if it is nearly constant."""
    class_totals = np.bincount(targets.values, targets.weights)
    if len(class_totals) != 2 or class_totals.min() > MAX_RARE_FRACTION * class_totals.sum():
        return solve_path(gram, targets, Cs, runtime, initial)
    row_order = shuffle_rows(gram.rows.X, targets, np.random.default_rng(0))
    is_rare = targets.values == class_totals.argmin()
    pilot_count = max(PILOT_ROW_COUNT, int(PILOT_RARE_COUNT / is_rare.mean()))
    pilot_rows = np.arange(len(row_order))
    if 2 * pilot_count < len(row_order):
        pilot_rows = np.sort(row_order[:pilot_count])
    is_sampled = len(pilot_rows) < len(row_order)
    pilot_gram = gram.select_rows(pilot_rows) if is_sampled else gram
    pilot_initial = None if is_sampled else initial
    path = solve_path(pilot_gram, targets[pilot_rows], Cs, runtime, pilot_initial)
    solutions = dict(zip(Cs, path, strict=True))
    rare_weight = targets.weights[pilot_rows] @ is_rare[pilot_rows]
    # Each class has half of the coefficients' absolute sum.
    saturated_Cs = [
        C
        for C in Cs
        if abs(solutions[C].coefficients).sum() / 2 > MAX_SATURATION * C * rare_weight
    ]
    if is_sampled and (other_Cs := [C for C in Cs if C not in saturated_Cs]):
        path = solve_path(gram, targets, other_Cs, runtime, initial)
        solutions.update(zip(other_Cs, path, strict=True))
    if saturated_Cs:
        class_factors = BALANCED_C_FACTOR * class_totals.mean() / class_totals
        balanced_targets = replace(
            targets, weights=targets.weights * class_factors[targets.values]
        )
        logistic_rows = row_order[: max(LOGISTIC_ROW_COUNT, pilot_count)]
        path = solve_path(gram, balanced_targets, saturated_Cs, runtime, initial)
        combinations = [(solution.support, solution.coefficients) for solution in path]
        products = gram.compute_cross_products(logistic_rows, combinations, runtime)
        for C, solution, product in zip(saturated_Cs, path, products, strict=True):
            slope, intercept = (
                _fit_logistic(product[:, 0], targets[logistic_rows]) / LOG_ODDS_PER_MARGIN
            )
            solutions[C] = solution._replace(
                coefficients=solution.coefficients * slope, intercept=np.array([intercept])
            )
    return [solutions[C] for C in Cs]


def _fit_logistic(scores: np.ndarray, targets: Targets) -> np.ndarray:
    """Return the slope and the intercept that map `scores` to the log odds of class 0."""
    weights = targets.weights
    labels = targets.values == 0
    score_mean = np.average(scores, weights=weights)
    score_std = np.sqrt(np.average((scores - score_mean) ** 2, weights=weights)) or 1.0
    design_matrix = np.column_stack([(scores - score_mean) / score_std, np.ones(len(scores))])
    penalty = np.diag([SLOPE_PENALTY, 1e-12])
    parameters = np.array([0, np.log(weights[labels].sum() / weights[~labels].sum())])
    for _ in range(NEWTON_STEP_COUNT):
        probabilities = expit(design_matrix @ parameters)
        gradient = design_matrix.T @ (weights * (probabilities - labels)) + penalty @ parameters
        hessian = (
            design_matrix.T * (weights * probabilities * (1 - probabilities))
        ) @ design_matrix
        newton_step = np.linalg.solve(hessian + penalty, gradient)
        parameters -= newton_step / max(1, abs(newton_step).max())
    slope = max(parameters[0], MIN_SLOPE) / score_std
    return np.array([slope, parameters[1] - slope * score_mean])
