"""Feature selection by mutual information with the class."""

import numpy as np
from scipy.special import rel_entr

from .._runtime.runtime import Runtime
from .._utils.arrays import split_rows
from .._utils.compile import compile_loop
from .neighbors import find_nearest_neighbors

MAX_FEATURE_COUNT = 300
_CANDIDATE_FEATURE_COUNTS = np.geomspace(10, MAX_FEATURE_COUNT, 10).round().astype(int)
_MAX_BINS = 16
_MAX_NEIGHBORS = 15
_MAX_QUERIES = 2000


def prune_features(
    X: np.ndarray, labels: np.ndarray, random_state: np.random.RandomState, runtime: Runtime
) -> np.ndarray:
    """Return the indices of the columns to keep, the most informative first.

    Their number is the largest whose leave-one-out nearest-neighbor accuracy is within one
    standard error of the best: later stages can ignore a column, but cannot restore one.
    """
    ranking = np.argsort(-compute_mutual_information(X, labels), kind="stable")
    feature_counts = np.unique(np.minimum(_CANDIDATE_FEATURE_COUNTS, X.shape[1]))
    if len(feature_counts) == 1:
        return ranking
    queries = random_state.permutation(len(X))[:_MAX_QUERIES]
    ranked_X = X[:, ranking[:MAX_FEATURE_COUNT]] - X[0, ranking[:MAX_FEATURE_COUNT]]
    ranked_X = (ranked_X / (abs(ranked_X).max() or 1)).astype(np.float32, copy=False)
    neighbors_by_count = find_nearest_neighbors(
        ranked_X, queries, feature_counts.tolist(), _MAX_NEIGHBORS, runtime
    )
    scores = [
        compute_vote_accuracy(labels[neighbor_indices], labels[queries], labels.max() + 1)
        for neighbor_indices in neighbors_by_count
    ]
    best_score = max(scores)
    standard_error = np.sqrt(best_score * (1 - best_score) / len(queries))
    is_within_standard_error = np.greater_equal(scores, best_score - standard_error)
    return ranking[: feature_counts[is_within_standard_error].max()]


def compute_mutual_information(X: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the mutual information, in nats, between each binned column and the class.

    The bins contain equal fractions of the rows, except that equal values share a bin.
    """
    n_rows = len(X)
    n_classes = labels.max() + 1
    n_bins = int(np.clip(np.sqrt(n_rows / n_classes), 2, _MAX_BINS))
    block_results = []
    for block in split_rows(X.shape[1], max(n_rows, n_bins * n_classes)):
        columns = np.ascontiguousarray(X[:, block].T)
        joint = np.zeros((len(columns), n_bins, n_classes))
        _count_classes_by_bin(columns, columns.argsort(), labels, joint)
        joint /= n_rows
        marginal_product = joint.sum(axis=2, keepdims=True) * joint.sum(axis=1, keepdims=True)
        block_results.append(rel_entr(joint, marginal_product).sum(axis=(1, 2)))
    return np.concatenate(block_results)


@compile_loop
def _count_classes_by_bin(
    columns: np.ndarray, orders: np.ndarray, labels: np.ndarray, out: np.ndarray
) -> None:
    """Count each class in each bin. A run of equal values is binned by its middle rank."""
    for k, order in enumerate(orders):
        start = 0
        for stop in range(1, order.size + 1):
            if stop == order.size or columns[k, order[stop]] != columns[k, order[start]]:
                counts = out[k, (start + stop) * out.shape[1] // (2 * order.size)]
                for rank in range(start, stop):
                    counts[labels[order[rank]]] += 1
                start = stop


@compile_loop
def compute_vote_accuracy(
    labels_by_query: np.ndarray, true_labels: np.ndarray, n_classes: int
) -> float:
    """Return the majority-vote accuracy. `labels_by_query` has the neighbor labels per row.

    It is the mean over all neighbor counts, which has lower variance than the maximum.
    """
    votes = np.zeros(n_classes, np.intp)
    correct_count = 0
    for query, neighbor_labels in enumerate(labels_by_query):
        majority_label = neighbor_labels[0]
        for label in neighbor_labels:
            votes[label] += 1
            vote_difference = votes[label] - votes[majority_label]
            # A tie goes to the class with the lower index.
            if vote_difference > 0 or (vote_difference == 0 and label < majority_label):
                majority_label = label
            correct_count += majority_label == true_labels[query]
        for label in neighbor_labels:
            votes[label] = 0
    return correct_count / labels_by_query.size
