"""One row of a results table."""

from collections.abc import Sequence
from typing import NamedTuple


class Result(NamedTuple):
    """One model's test error on one data set: a row of results.csv. Errors are in percent.

    Attributes
    ----------
    table : str
        The table that the row belongs to.
    set : str
        The name of the data set.
    data : {"original", "regenerated"}
        Whether the rows are the published ones, or generated substitutes.
    model : str
        Such as "SVM-arccos", "MKM" or "SVM-RBF".
    degree : int or None
        The degree of the arc-cosine kernel; for an SVM, of its first layer.
    depth : int or None
        The number of layers.
    error : float
        The test error; the mean, if several training subsets were sampled.
    low, high : float
        Wilson's 95% interval, for the sampling of the test rows.
    published : float or None
        The published error, which was measured on the whole original data set.
    validation_error : float or None
        The error on the validation rows, if they were used for model selection.
    train_rows, test_rows : int
        The numbers of rows used. The training rows include the validation rows.
    settings : str
        The settings selected on the validation rows.
    seconds : float
        The time for model selection, fitting and testing. A table's arc-cosine SVMs are
        computed together, and their total time is divided equally among them.

    Examples
    --------
    >>> from mlkernel.reproduce import Result
    >>> Result._fields[:7]
    ('table', 'set', 'data', 'model', 'degree', 'depth', 'error')
    """

    table: str
    set: str
    data: str
    model: str
    degree: int | None
    depth: int | None
    error: float
    low: float
    high: float
    published: float | None
    validation_error: float | None
    train_rows: int
    test_rows: int
    settings: str
    seconds: float


def is_depth_comparison(results: Sequence[Result]) -> bool:
    """Return True if `results` compare depths on one data set and one training row count."""
    training_sets = {(result.set, result.train_rows) for result in results}
    depths = {result.depth for result in results} - {None}
    return len(training_sets) == 1 and len(depths) > 1
