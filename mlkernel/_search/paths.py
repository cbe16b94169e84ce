"""The fits of one candidate on one fold for each C, and their outputs on the test rows."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from .._inputs.duplicates import find_duplicate_rows
from .._inputs.targets import Targets
from .._kernels.gram import Gram
from .._machine.fitting import FitResult, fit_path
from .._machine.link import DEFAULT_INVERSE_TEMPERATURE, ProbabilityLink, fit_link
from .._runtime.runtime import Runtime
from .._solvers.base import Solver
from .._solvers.coding import OutputCoding
from .folds import Fold, generate_default_splits, rank_rows

INNER_FOLD_COUNT = 3


@dataclass(frozen=True, eq=False)
class FoldPath:
    """A regularization path over the ascending `Cs`. `gram` must include the fold's rows."""

    solver: Solver
    gram: Gram
    fold: Fold
    Cs: Sequence[float]
    runtime: Runtime

    @cached_property
    def coding(self) -> OutputCoding | None:
        """The output coding of the fold's classes, or None for regression."""
        n_classes = self.fold.train.n_classes
        return self.solver.coding(n_classes) if n_classes else None

    def fit_and_predict(self) -> Iterator[tuple[FitResult | None, np.ndarray]]:
        """Yield the fit and the test outputs for each C. For leave-one-out the fit is None."""
        train = self.fold.train
        find_gram_indices = self.gram.rows.indices.searchsorted
        if self.fold.duplicate_ids is not None:
            merged_targets, merged_indices = train.merge_duplicates(self.fold.duplicate_ids)
            gram = self.gram.select_rows(find_gram_indices(merged_targets.rows))
            for outputs in self.solver.predict_leave_one_out(
                gram, merged_targets, self.Cs, self.runtime
            ):
                yield None, outputs[merged_indices]
            return
        # Copy the solver, so that every candidate draws landmarks from the same random state.
        solver = deepcopy(self.solver)
        rows = find_gram_indices(train.rows)
        fits = fit_path(solver, self.gram.select_rows(rows), train, self.Cs, self.runtime)
        solutions = [fit.solution for fit in fits]
        products = self.gram.astype(max(s.dtype for s in solutions)).compute_cross_products(
            find_gram_indices(self.fold.test),
            [(rows[s.support], s.coefficients) for s in solutions],
            self.runtime,
        )
        for fit, product in zip(fits, products, strict=True):
            yield fit, np.add(product, fit.solution.intercept, order="C")

    @cached_property
    def links(self) -> list[ProbabilityLink]:
        """The link for each C, fitted by inner cross-validation on the training rows only."""
        train = self.fold.train
        split_log_odds = []
        reindexed_targets = replace(train, rows=np.arange(len(train)))
        X = self.gram.rows.X
        ranks = rank_rows(X, train)[train.rows]
        try:
            splits = list(
                generate_default_splits(
                    reindexed_targets, find_duplicate_rows(X, train), ranks, INNER_FOLD_COUNT
                )
            )
        except ValueError:  # every class has one row, so no row can be held out
            return [ProbabilityLink(1.0)] * len(self.Cs)
        for train_indices, test_indices in splits:
            inner_path = replace(
                self,
                fold=Fold(train[train_indices], train.rows[test_indices], self.fold.weights),
            )
            split_log_odds.append(
                [self.compute_log_odds(outputs) for _, outputs in inner_path.fit_and_predict()]
            )
        targets = train[np.concatenate([test_indices for _, test_indices in splits])]
        return [
            fit_link(np.vstack(scores), targets)[0]
            for scores in zip(*split_log_odds, strict=True)
        ]

    def compute_log_odds(self, outputs: np.ndarray) -> np.ndarray:
        """Return the uncalibrated class scores, which are the input of a `ProbabilityLink`."""
        assert self.coding is not None
        return self.coding.compute_log_odds(outputs, DEFAULT_INVERSE_TEMPERATURE)


def fill_missing_classes(values: np.ndarray, fold: Fold, targets: Targets) -> np.ndarray:
    """Add a column with the row minimum for each class that is absent from `fold.train`."""
    if fold.train.n_classes == targets.n_classes:
        return values
    filled_values = values.min(axis=1, keepdims=True).repeat(targets.n_classes, axis=1)
    is_present = np.isin(np.asarray(targets.classes), np.asarray(fold.train.classes))
    filled_values[:, is_present] = values
    return filled_values
