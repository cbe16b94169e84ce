"""Optimizing a metric and a ridge with Adam, on the leave-one-out loss of minibatches."""

from functools import partial

import numpy as np
from sklearn.utils.extmath import randomized_svd

from .._backends.cpu.column_distances import compute_column_distances
from .._runtime.runtime import Runtime
from .._utils.threads import raise_if_cancelled
from .columns import ColumnEncoder, EncodedRows
from .gradients import MetricGradient, TrainingBatch, compute_metric_gradient
from .metric import Metric

BATCH_SIZE = 400
PROJECTION_RANK = 8
BAND_COUNT = 12
# With more columns an unconstrained projection overfits, so principal axes are scaled instead.
MAX_PROJECTED_COLUMN_COUNT = 200
PRINCIPAL_AXIS_COUNT = 32
NEIGHBORHOODS_PER_SEARCH = 8  # found together, under the metric of the current iteration

# The initial weights, multiplied by the number of columns.
INITIAL_WEIGHTS = {"absolute_weights": 0.15, "squared_weights": 0.5, "category_weights": 0.5}
INITIAL_PROJECTION_SCALE = 0.1
INITIAL_RIDGE = 0.1
# The priors are centered on the initial values; that of the projection is centered on zero.
PRIOR_PRECISIONS = {
    "absolute_weights": 1.0,
    "squared_weights": 1.0,
    "category_weights": 1.0,
    "warp_increments": 5.0,
    "projection": 40.0,
    "bands": 5.0,
    "axes": 1.0,
}
# The log weights have heavy-tailed priors, so a few columns can dominate.
CAUCHY_PRIOR_SCALE = 1.5
# The priors are multiplied by 1 + COLUMN_RATIO_PRIOR_FACTOR * n_columns / n_rows.
COLUMN_RATIO_PRIOR_FACTOR = 10.0
LEARNING_RATES = dict.fromkeys(INITIAL_WEIGHTS, 0.45) | {
    "projection": 0.06,
    "warp_increments": 0.25,
    "ridge": 0.25,
    "common": 0.25,
    "bands": 0.25,
    "axes": 0.15,
}
FINAL_RATE_FRACTION = 0.1
ADAM_BETA1 = 0.8
ADAM_BETA2 = 0.95

ArraysByName = dict[str, np.ndarray]


class MetricOptimizer:
    """The parameters of one metric and Adam's state.

    Except for the projection, `parameters` are the logs of ratios to the initial values.
    """

    def __init__(
        self, encoder: ColumnEncoder, sample: TrainingBatch, rank: int, rng: np.random.Generator
    ) -> None:
        self.encoder = encoder
        self.sample = sample
        self.rng = rng
        self.initial_increments = _compute_initial_increments(encoder, sample.encoded_rows)
        n_numeric = len(self.initial_increments)
        n_categories = sample.encoded_rows.codes.shape[1]
        self.n_columns = max(1, n_numeric + n_categories)
        self.principal_axes = np.zeros((n_numeric, 0))
        if rank and n_numeric > MAX_PROJECTED_COLUMN_COUNT:
            self.principal_axes = _compute_principal_axes(sample.encoded_rows.values, rng)
            rank = 0
        rank = min(rank, n_numeric)
        projection_std = INITIAL_PROJECTION_SCALE / np.sqrt(self.n_columns * max(rank, 1))
        self.parameters: ArraysByName = {
            "warp_increments": np.zeros(self.initial_increments.shape),
            "bands": np.zeros(BAND_COUNT),  # scale all increments, by position in the range
            "absolute_weights": np.zeros(n_numeric),
            "squared_weights": np.zeros(n_numeric),
            "category_weights": np.zeros(n_categories),
            "projection": projection_std * rng.normal(size=(n_numeric, rank)),
            "axes": np.zeros(self.principal_axes.shape[1]),
            "ridge": np.zeros(1),
            "common": np.zeros(3),  # scale all weights, the absolute ones and the squared ones
        }
        knots = encoder.knots - encoder.knots[:, :1]
        midpoints = (knots[:, 1:] + knots[:, :-1]) / (2.001 * knots[:, -1:])  # below 1
        self.band_indices = (midpoints * BAND_COUNT).astype(int)
        self.first_moments = {name: 0 * values for name, values in self.parameters.items()}
        self.second_moments = {name: 0 * values for name, values in self.parameters.items()}
        self.dispersion = 0.0
        self.update_count = 0

    @property
    def ridge(self) -> float:
        """The current ridge, for a row of weight 1."""
        return INITIAL_RIDGE * float(np.exp(self.parameters["ridge"][0]))

    def build_metric(self) -> Metric:
        """Return the current metric."""
        parameters = self.parameters
        shifts = parameters["common"][0] + np.r_[parameters["common"][1:], 0]
        absolute, squared, category = (
            weight / self.n_columns * np.exp(parameters[name] + shift)
            for (name, weight), shift in zip(INITIAL_WEIGHTS.items(), shifts, strict=True)
        )
        log_ratios = parameters["warp_increments"] + parameters["bands"][self.band_indices]
        warp_increments = self.initial_increments * np.exp(log_ratios)
        scaled_axes = self.principal_axes * np.exp(parameters["axes"])
        projection = np.hstack([parameters["projection"], scaled_axes])
        return Metric(self.encoder, warp_increments, absolute, squared, category, projection)

    def run_iterations(
        self, n_iterations: int, kernel_table: np.ndarray, runtime: Runtime
    ) -> None:
        """Run `n_iterations` updates, each on a random batch and one row's nearest neighbors.

        The random batch captures global structure, and the neighborhood captures detail at the
        density of the full sample. A sample of at most `BATCH_SIZE` rows is a single batch.
        """
        n_rows = len(self.sample.weights)
        neighborhoods: list[np.ndarray] = []
        with runtime.track_progress("Learning", n_iterations) as advance_progress:
            for iteration in range(n_iterations):
                raise_if_cancelled()
                metric = self.build_metric()
                batches = [self.sample]
                if n_rows > BATCH_SIZE:
                    neighborhoods = neighborhoods or self._find_neighborhoods(metric)
                    random_rows = self.rng.choice(n_rows, BATCH_SIZE, replace=False)
                    batches = [
                        self.sample.select_rows(random_rows),
                        self.sample.select_rows(neighborhoods.pop()),
                    ]
                compute_gradient = partial(
                    compute_metric_gradient, metric, self.ridge, kernel_table
                )
                operation_count = np.inf if len(batches) > 1 else 0
                results = runtime.map(compute_gradient, batches, operation_count)
                if gradients := [gradient for gradient in results if gradient]:
                    rate_fraction = FINAL_RATE_FRACTION ** (iteration / n_iterations)
                    self._update_parameters(gradients, rate_fraction)
                else:
                    self.parameters["ridge"] += 1
                advance_progress(1)

    def _find_neighborhoods(self, metric: Metric) -> list[np.ndarray]:
        rows = metric.embed_rows(self.sample.encoded_rows)
        centers = rows[self.rng.integers(len(rows), size=NEIGHBORHOODS_PER_SEARCH)]
        distances = np.empty((NEIGHBORHOODS_PER_SEARCH, len(rows)), np.float32)
        compute_column_distances(centers, rows, metric.distance_coefficients, distances)
        return list(distances.argpartition(BATCH_SIZE, axis=1)[:, :BATCH_SIZE])

    def _update_parameters(self, gradients: list[MetricGradient], rate_fraction: float) -> None:
        self.update_count += 1
        smoothing_rate = max(0.3, 1 / self.update_count)
        self.dispersion += smoothing_rate * (gradients[0].dispersion - self.dispersion)
        mean_gradients: ArraysByName = {
            name: np.mean([getattr(gradient, name) for gradient in gradients], axis=0)
            for name in [*INITIAL_WEIGHTS, "warp_increments", "projection", "ridge"]
        }
        mean_gradients["projection"], axis_gradients = np.hsplit(
            mean_gradients["projection"], [self.parameters["projection"].shape[1]]
        )
        scale_gradients = (axis_gradients * self.principal_axes).sum(axis=0)
        mean_gradients["axes"] = scale_gradients * np.exp(self.parameters["axes"])
        mean_gradients["bands"] = np.bincount(
            self.band_indices.ravel(), mean_gradients["warp_increments"].ravel(), BAND_COUNT
        )
        totals = [mean_gradients[name].sum() for name in INITIAL_WEIGHTS]
        mean_gradients["common"] = np.array([sum(totals), *totals[:2]])
        # If a few rows dominate the loss, the effective sample size is below n_rows.
        n_rows = len(self.sample.weights)
        prior_factor = 1 + COLUMN_RATIO_PRIOR_FACTOR * self.n_columns / n_rows
        prior_scale = self.dispersion * prior_factor / n_rows
        for name, values in self.parameters.items():
            parameter_scale = self.n_columns**-0.5 if name == "projection" else 1.0
            if name in INITIAL_WEIGHTS:
                prior_gradient = values / (1 + (values / CAUCHY_PRIOR_SCALE) ** 2)
            else:
                prior_gradient = values / parameter_scale**2
            precision = prior_scale * PRIOR_PRECISIONS.get(name, 0)
            total_gradient = mean_gradients[name] + precision * prior_gradient
            first_moment = self.first_moments[name]
            second_moment = self.second_moments[name]
            first_moment += (1 - ADAM_BETA1) * (total_gradient - first_moment)
            second_moment += (1 - ADAM_BETA2) * (total_gradient**2 - second_moment)
            gradient_rms = np.sqrt(second_moment / (1 - ADAM_BETA2**self.update_count)) + 1e-12
            direction = first_moment / (1 - ADAM_BETA1**self.update_count) / gradient_rms
            values -= rate_fraction * LEARNING_RATES[name] * parameter_scale * direction


def _compute_initial_increments(
    encoder: ColumnEncoder, encoded_rows: EncodedRows
) -> np.ndarray:
    """Initialize each warp as the mean of the column's ranks and the arcsinh of its values."""
    n_numeric, n_knots = encoder.knots.shape
    sorted_values = np.sort(encoded_rows.values, axis=0).T
    knot_positions = encoded_rows.knot_positions.T
    increments = np.zeros((n_numeric, n_knots - 1))
    for column, knots in enumerate(encoder.knots.astype(np.float32)):
        values = sorted_values[column]
        ranks = values.searchsorted(knots) + values.searchsorted(knots, side="right")
        for knot_values in ranks, np.arcsinh((knots - values[len(values) // 2]) / 2):
            std = np.interp(knot_positions[column], np.arange(n_knots), knot_values).std()
            increments[column] += np.diff(knot_values) / (2 * std if std > 1e-9 else np.inf)
    return increments


def _compute_principal_axes(values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the leading axes, scaled to the initial total weight of the squared terms."""
    seed = rng.integers(2**31 - 1)
    centered = values - values.mean(axis=0)
    _, singular_values, axes = randomized_svd(centered, PRINCIPAL_AXIS_COUNT, random_state=seed)
    total_weight = INITIAL_WEIGHTS["squared_weights"] * len(values)
    return axes.T * np.sqrt(total_weight / (singular_values @ singular_values))
