"""Selection of a configuration from its held-out outputs, if `scoring` is None."""

from collections.abc import Sequence

import numpy as np

from .._machine.distance_curve import HeldOutRows
from .._machine.link import fit_link
from .grid import SearchGrid
from .results import FoldResult, ResultKey, gather_values


class HeldOutPredictions:
    """Predictions for the retained test rows of all folds, for selection and calibration."""

    def __init__(self, grid: SearchGrid, results: dict[ResultKey, FoldResult]) -> None:
        self.results = results
        self.fold_indices = range(len(grid.folds))
        rows = np.concatenate(
            [fold.test[grid.select_retained_rows(fold)] for fold in grid.folds]
        )
        self.target_indices = grid.targets.rows.searchsorted(rows)
        self.targets = grid.targets[self.target_indices]

    def get_outputs(self, config_index: int) -> np.ndarray:
        """Return the log odds or predicted values of the configuration `config_index`."""
        return np.vstack(
            [self.results[config_index, fold_index].outputs for fold_index in self.fold_indices]
        )

    def select_distinct(self, config_index: int, duplicate_ids: np.ndarray) -> HeldOutRows:
        """Return one row for each group in `duplicate_ids`, with the group's total weight."""
        _, first_indices, inverse = np.unique(
            duplicate_ids[self.target_indices], return_index=True, return_inverse=True
        )
        targets = self.targets.merge_duplicates(first_indices[inverse])[0]
        return HeldOutRows(targets, self.get_outputs(config_index)[np.sort(first_indices)])

    def compute_losses(self, config_indices: Sequence[int]) -> np.ndarray:
        """Return the weighted losses, of shape (len(config_indices), n_rows).

        Classification uses the log loss after calibration, which unlike accuracy has no ties
        and is sensitive to a rare class. Regression uses the squared error on the clipped y.
        """
        weights = self.targets.weights / self.targets.weights.mean()
        if self.targets.n_classes:
            return weights * [
                fit_link(self.get_outputs(index), self.targets)[1] for index in config_indices
            ]
        target_std = self.targets.standardize_values()[2]
        y_true = self.targets.build_target_matrix()
        errors = [
            (self.get_outputs(config_index) - y_true) / target_std
            for config_index in config_indices
        ]
        return weights * np.square(errors).mean(axis=2)


def select_by_score(grid: SearchGrid, held_out: HeldOutPredictions) -> int:
    """Return the index of the best class-weighted score. The loss breaks ties."""
    shape = len(grid.configurations), len(grid.folds)
    fold_scores = gather_values(held_out.results, shape, lambda result: result.weighted_score)
    scores = fold_scores.mean(axis=1)
    tied_indices = np.flatnonzero(~(scores < np.fmax.reduce(scores) - 1e-12)).tolist()
    if len(tied_indices) == 1:
        return tied_indices[0]
    return tied_indices[held_out.compute_losses(tied_indices).mean(axis=1).argmin()]


def select_by_loss(grid: SearchGrid, held_out: HeldOutPredictions) -> tuple[int, np.ndarray]:
    """Return the best index, and the mean losses with -1 for it and inf for dropped indices."""
    scored_indices = sorted({config_index for config_index, _ in held_out.results})
    row_losses = held_out.compute_losses(scored_indices)
    losses = np.full(len(grid.configurations), np.inf)
    best_index = scored_indices[find_preferred_index(grid, scored_indices, row_losses)]
    losses[scored_indices] = row_losses.mean(axis=1)
    losses[best_index] = -1
    return best_index, losses


def find_preferred_index(
    grid: SearchGrid, config_indices: Sequence[int], losses: np.ndarray
) -> int:
    """Return the row of `losses` with the minimum mean, preferring a nearly linear model.

    That model is selected if it is within one standard error of the minimum: with a weak
    signal, the best of many flexible models is mostly determined by noise.
    """
    mean_losses = losses.mean(axis=1)
    is_near_best = mean_losses <= mean_losses.min() + compute_standard_errors(losses)
    for loss_index, config_index in enumerate(config_indices):
        if is_near_best[loss_index] and grid.configurations[config_index].is_nearly_linear:
            return loss_index  # the first has the smallest C
    return int(mean_losses.argmin())


def compute_standard_errors(losses: np.ndarray) -> np.ndarray:
    """Return the standard error of each configuration's mean loss minus the best one's."""
    differences = losses - losses[losses.mean(axis=1).argmin()]
    return differences.std(axis=1) / np.sqrt(losses.shape[1])
