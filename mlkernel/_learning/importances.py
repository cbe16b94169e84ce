"""Feature importances: the change in the outputs when one input column is resampled."""

import numpy as np
from scipy import sparse

from .._inputs.table import (
    ColumnKind,
    Features,
    find_columns_of_kind,
    get_dense_rows,
    get_sources,
    take_columns,
)
from .._machine.weighted_sum import FittedFunction
from .._runtime.runtime import Runtime
from .._utils.arrays import Matrix, get_row_width, split_rows
from .columns import EncodedRows
from .metric import Metric

PRIOR_DRAW_COUNT = 2  # the weight of the prior importance, as a number of draws


def estimate_distance_fractions(
    metric: Metric, encoded_rows: EncodedRows, n_columns: int
) -> np.ndarray:
    """Return each column's fraction of the mean distance between two rows."""
    embedded_rows = metric.embed_rows(encoded_rows)
    linear, squared, caps = metric.distance_coefficients
    differences = np.minimum(abs(embedded_rows - np.roll(embedded_rows, 1, axis=0)), caps)
    sources = metric.encoder.source_columns
    means = (differences * (linear + squared * differences)).mean(axis=0)[: len(sources)]
    means[: len(metric.projection)] += 2 * np.square(metric.projection).sum(axis=1)
    return np.bincount(sources, means, n_columns) / (means.sum() or 1)


def measure_importances(
    function: FittedFunction,
    X: Features,
    rows: np.ndarray,
    prior: np.ndarray,
    draw_count: int,
    rng: np.random.Generator,
    runtime: Runtime,
) -> np.ndarray:
    """Return each input feature's fraction of the mean squared change of the outputs.

    A draw predicts one of `rows` twice, with a feature copied from each of two donor rows. The
    `draw_count` draws are allocated in proportion to the square roots of `prior`.
    """
    sources = get_sources(X)
    prior = np.bincount(sources, prior)
    if not prior.any():
        return prior
    boundaries = np.r_[0, np.sqrt(prior).cumsum()] * draw_count / np.sqrt(prior).sum()
    draw_counts = np.diff(np.floor(boundaries + rng.random())).astype(np.intp)
    features = np.repeat(np.arange(len(prior)), draw_counts)
    base_rows, first_donor_rows = rng.choice(rows, (2, len(features)))
    second_donor_rows = np.empty_like(base_rows)
    draw_weights = np.empty(len(features))
    drawn_features = np.flatnonzero(draw_counts)
    is_category = np.isin(drawn_features, find_columns_of_kind(X, ColumnKind.CATEGORIES))
    drawn_columns = take_columns(X, drawn_features)
    for index, feature in enumerate(drawn_features):
        values = get_dense_rows(take_columns(drawn_columns, np.array([index])), rows)[:, 0]
        rarities = _measure_rarities(values, is_category[index])
        # Importance sampling: the second donor has a rare value more often than by chance.
        is_feature_draw = features == feature
        first_indices = rng.integers(len(rows), size=draw_counts[feature])
        probabilities = rarities / rarities.sum()
        second_indices = rng.choice(len(rows), draw_counts[feature], p=probabilities)
        first_donor_rows[is_feature_draw] = rows[first_indices]
        second_donor_rows[is_feature_draw] = rows[second_indices]
        pair_rarities = rarities[first_indices] + rarities[second_indices]
        draw_weights[is_feature_draw] = 2 * rarities.mean() / pair_rarities

    def predict_block(block: slice, donor_rows: np.ndarray) -> np.ndarray:
        variants = _replace_features(
            X[base_rows[block]], X[donor_rows[block]], sources, features[block]
        )
        return function.evaluate_rows(variants, np.asarray, runtime)

    block_changes = [
        predict_block(block, first_donor_rows) - predict_block(block, second_donor_rows)
        for block in split_rows(len(features), get_row_width(X))
    ]
    changes = np.vstack(block_changes)
    changes /= abs(changes).max() or 1
    totals = np.bincount(features, draw_weights * np.square(changes).sum(axis=1), len(prior))
    median_ratio = np.median(totals[drawn_features] / (draw_counts * prior)[drawn_features])
    prior_totals = PRIOR_DRAW_COUNT * median_ratio * prior
    effects = (totals + prior_totals) / (draw_counts + PRIOR_DRAW_COUNT)
    return effects / (effects.sum() or 1)


def _measure_rarities(values: np.ndarray, is_category: bool) -> np.ndarray:
    """Return positive numbers that are larger for the values that differ from most others."""
    inverse, counts = np.unique(values, return_inverse=True, return_counts=True)[1:]
    rarities = 1 - counts[inverse] / len(values)
    if not is_category:
        ranks = (counts.cumsum() - counts / 2) / len(values)
        rarities /= np.sqrt(ranks * (1 - ranks))[inverse]
    return rarities + 1 / len(values)


def _replace_features(
    base_rows: Matrix, donor_rows: Matrix, sources: np.ndarray, features: np.ndarray
) -> Matrix:
    """Return ``base_rows[i]`` with feature ``features[i]`` copied from ``donor_rows[i]``."""
    if isinstance(base_rows, np.ndarray):
        return np.where(sources == features[:, None], donor_rows, base_rows)
    indptr = np.arange(len(features) + 1)
    mask = sparse.csr_array((np.ones(len(features)), features, indptr), base_rows.shape)
    return sparse.csr_array(base_rows - mask.multiply(base_rows) + mask.multiply(donor_rows))
