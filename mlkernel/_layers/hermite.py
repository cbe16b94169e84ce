"""The kernel of an arbitrary activation, from its expansion in Hermite polynomials.

If f(|x| z) has the coefficients a(x) in the orthonormal Hermite polynomials of z, then
E[f(u) f(v)] is the power series with the terms a_n(x) a_n(y) cos^n t (Mehler's formula).
The coefficients are computed by quadrature at a few norms in each *octave* (an interval
between consecutive powers of two), and interpolated.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from numpy.polynomial import chebyshev

from .._utils.compile import compile_loop
from .base import FloatType
from .builtin import BuiltInLayer
from .dual import DualNumber, get_primal_value
from .primitives import (
    NormCoefficients,
    Operand,
    Step,
    convert_cosine_to_distance,
    unwrap_distance,
)
from .program import ArrayStep, Operation

ActivationFunction = Callable[[np.ndarray], np.ndarray]

QUADRATURE_GRID = (np.arange(8192) - 4095.5) * (28 / 8192)  # midpoints, so 0 is not a node
MAX_TERM_COUNT = 2048
NODE_COUNTS = 12, 24, 48  # interpolation nodes per octave, tried in this order
TOLERANCE = 3e-8
MIN_TAIL = 1e-14  # its square root is the error against a row with a longer series
DIVERGENCE_THRESHOLD = 0.1  # the derivative diverges if tail * term count exceeds it
COLUMN_BLOCK_SIZE = 64  # columns of a tile that truncate the series at the same power
LOG_NEGLIGIBLE = -21.0  # powers of the cosine with a smaller logarithm are omitted
ZERO_NORM_EXPONENT = -2000  # sentinel for the octave exponent of a norm of zero


@dataclass(frozen=True)
class Activation(BuiltInLayer, Operation):
    """Units f(u) for any function f: k' = 2 E[f(u) f(v)], for normal u and v of covariance k.

    For a smooth function, the kernel and the tangent kernel are accurate to 1e-6. Accuracy is
    lower between nearly parallel rows if f or its derivative is discontinuous, or if the norms
    of the rows are so large that f approximates such a function.

    Parameters
    ----------
    function : callable
        Applied elementwise to a NumPy array. `save` supports the ufuncs of NumPy and of
        `scipy.special`.

    Examples
    --------
    >>> import numpy as np
    >>> from mlkernel import Activation, MultilayerKernel
    >>> MultilayerKernel([Activation(np.tanh)])([[1.0, 0.0], [0.6, 0.8]]).round(4)
    array([[0.7886, 0.4504],
           [0.4504, 0.7886]])
    """

    function: ActivationFunction
    _has_float64_coefficients = True

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(
                f"Activation takes a function, such as np.tanh, got {self.function!r}."
            )

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_series"}

    @cached_property
    def _series(self) -> "HermiteSeriesStep":
        return HermiteSeriesStep(self.function)

    def _propagate_norms(self, log_norm: np.ndarray) -> tuple[np.ndarray, NormCoefficients]:
        norm = np.exp(log_norm)
        positions = self._series.locate_norms(get_primal_value(norm))
        new_log_norm = positions.interpolate_table(lambda octave: octave.log_norm)[0]
        if isinstance(log_norm, DualNumber):
            derivative = positions.interpolate_table(lambda octave: octave.log_norm, order=1)[0]
            new_log_norm = DualNumber.apply_chain_rule(new_log_norm, [(derivative, log_norm)])
        return np.where(new_log_norm < -600, -np.inf, new_log_norm), (norm,)

    def _build_step(self, float_type: FloatType, ntk: bool) -> Step:
        return self._series


class OctaveTable(NamedTuple):
    """Chebyshev series in the log norm, along axis 0, for the norms in one octave.

    Attributes
    ----------
    log_norm : ndarray of shape (n_nodes, 1)
        The log norm after the layer.
    coefficients : ndarray of shape (n_nodes, n_terms)
        Hermite coefficients, scaled so that their squares sum to 1.
    tails : ndarray of shape (MAX_TERM_COUNT,)
        For each term, the maximum over the nodes of the sum of squares of all later terms.
    """

    log_norm: np.ndarray
    coefficients: np.ndarray
    tails: np.ndarray


class OctavePositions(NamedTuple):
    """For each of several norms, its octave's exponent and its position in it, in [-1, 1]."""

    octaves: dict[int, OctaveTable]
    exponents: np.ndarray
    positions: np.ndarray

    def compute_max_tails(self) -> np.ndarray:
        """Return the elementwise maximum of the `tails` of all octaves."""
        return np.max([octave.tails for octave in self.octaves.values()], axis=0)

    def interpolate_table(
        self, get_table: Callable[[OctaveTable], np.ndarray], order: int = 0
    ) -> np.ndarray:
        """Interpolate a table's derivative of `order` in the log norm; one column per norm."""
        tables = {exponent: get_table(octave) for exponent, octave in self.octaves.items()}
        out = np.zeros((max(table.shape[1] for table in tables.values()), len(self.exponents)))
        for exponent, table in tables.items():
            in_octave = self.exponents == exponent
            series = chebyshev.chebder(table, order, 2 / math.log(2))
            basis = chebyshev.chebvander(self.positions[in_octave], len(series) - 1)
            out[: series.shape[1], in_octave] = series.T @ basis.T
        return out


class HermiteSeriesStep(ArrayStep):
    """The step of `Activation`. The only norm coefficient is the norm itself."""

    def __init__(self, function: ActivationFunction) -> None:
        self.function = function
        self.octaves = dict[int, OctaveTable]()

    def map_cosine_distance(
        self, cosine_distance: Operand, x: NormCoefficients, y: NormCoefficients
    ) -> Operand:
        cosine = 1.0 - unwrap_distance(cosine_distance) * np.ones(1)
        cosine = self._sum_series(cosine, x[0], y[0], order=0)
        cosine = cosine.reshape(np.shape(get_primal_value(cosine_distance)))
        return convert_cosine_to_distance(cosine, (cosine_distance == 0) & (x[0] == y[0]))

    def map_tangent(
        self,
        cosine_distance: Operand,
        new_cosine_distance: Operand,
        tangent: Operand,
        x: NormCoefficients,
        y: NormCoefficients,
    ) -> Operand:
        cosine = 1.0 - unwrap_distance(cosine_distance) * np.ones(1)
        derivative = self._sum_series(cosine, x[0], y[0], order=1)
        derivative = derivative.reshape(np.shape(get_primal_value(cosine_distance)))
        return 1 - new_cosine_distance + derivative * tangent

    def locate_norms(self, norms: np.ndarray) -> OctavePositions:
        """Return the octave and position of each norm, computing uncached octave tables."""
        mantissas, exponents = np.frexp(np.where(np.isfinite(norms), norms, 1).ravel())
        exponents[mantissas == 0] = ZERO_NORM_EXPONENT
        octaves = {
            exponent: self._get_octave_table(exponent)
            for exponent in np.unique(exponents).tolist()
        }
        return OctavePositions(octaves, exponents, 2 * np.log2(np.maximum(mantissas, 0.5)) + 1)

    def _sum_series(self, cosine: Operand, x: Operand, y: Operand, order: int) -> Operand:
        """Return the power series' derivative of this `order` in the cosine."""
        norms = [np.asarray(get_primal_value(side)) for side in (x, y)]
        positions = [self.locate_norms(side) for side in norms]
        errors = np.sqrt(positions[0].compute_max_tails() * positions[1].compute_max_tails())
        errors *= np.arange(1, MAX_TERM_COUNT + 1) ** order
        if order and errors[-1] > DIVERGENCE_THRESHOLD:
            raise ValueError(
                f"The tangent kernel is undefined for {self.function!r}: it is discontinuous, "
                f"or too steep for rows of norm {norms[0].max():.3g}. Scale the rows, or use "
                "ntk=False."
            )
        term_count = 1 + np.count_nonzero(errors > TOLERANCE)

        def interpolate_coefficients(side: int, order: int) -> np.ndarray:
            table = positions[side].interpolate_table(
                lambda octave: octave.coefficients[:, : term_count + 2], order
            )
            return table.reshape(-1, *norms[side].shape)

        evaluate_series = partial(_evaluate_power_series, get_primal_value(cosine))
        x_coefficients = interpolate_coefficients(0, 0)
        y_coefficients = interpolate_coefficients(1, 0)
        value = evaluate_series(x_coefficients, y_coefficients, order)
        if not any(isinstance(operand, DualNumber) for operand in (cosine, x, y)):
            return value
        x_derivatives, y_derivatives = (
            interpolate_coefficients(side, 1) / np.maximum(norms[side], 1e-300)
            for side in (0, 1)
        )
        partials = (
            evaluate_series(x_coefficients, y_coefficients, order + 1),
            evaluate_series(x_derivatives, y_coefficients, order),
            evaluate_series(x_coefficients, y_derivatives, order),
        )
        return DualNumber.apply_chain_rule(value, zip(partials, (cosine, x, y), strict=True))

    def _get_octave_table(self, exponent: int) -> OctaveTable:
        """Return the cached table for norms from ``2**(exponent - 1)`` to ``2**exponent``."""
        if exponent not in self.octaves:
            for node_count in NODE_COUNTS:
                nodes = chebyshev.chebpts1(node_count)
                norms = np.ldexp(2 ** ((nodes - 1) / 2), exponent)
                *tables, tails = self._compute_expansion(norms)
                log_norms, coefficients = (
                    chebyshev.chebfit(nodes, table, node_count - 1) for table in tables
                )
                error = max(abs(log_norms[-2:]).max(), np.linalg.norm(coefficients[-2:]))
                if error < TOLERANCE:
                    break
            self.octaves[exponent] = OctaveTable(log_norms, coefficients, tails)
        return self.octaves[exponent]

    def _compute_expansion(
        self, norms: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the values of the three `OctaveTable` fields at `norms`."""
        # Functions are multiplied by sqrt(normal weights), so inner products are expectations.
        current_function = np.exp(-(QUADRATURE_GRID**2) / 4)
        current_function /= np.linalg.norm(current_function)
        unit_vectors, log_norms = self._sample_function(norms, current_function)
        previous_function = 0 * current_function
        columns = []
        tails = np.ones(len(norms))
        max_tails = np.zeros(MAX_TERM_COUNT)
        for n in range(MAX_TERM_COUNT):
            columns.append(unit_vectors @ current_function)
            tails -= columns[-1] ** 2
            max_tails[n] = max(tails.max(), 0)
            if max_tails[n] < MIN_TAIL:
                break
            next_function = (
                QUADRATURE_GRID * current_function - math.sqrt(n) * previous_function
            ) / math.sqrt(n + 1)
            previous_function = current_function
            current_function = next_function
        else:  # add the tail to the larger of the last two terms, which preserves parity
            last_index = -1 if abs(columns[-1]).sum() > abs(columns[-2]).sum() else -2
            columns[last_index] = np.sqrt(columns[last_index] ** 2 + np.maximum(tails, 0))
        return log_norms[:, None], np.array(columns).T, max_tails

    def _sample_function(
        self, input_norms: np.ndarray, weights: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the weighted activation at each input norm: unit vectors, and log norms."""
        with np.errstate(all="ignore"):
            inputs = np.outer(input_norms, QUADRATURE_GRID)
            values = np.asarray(self.function(inputs), np.float64)
        if values.shape != (len(input_norms), len(QUADRATURE_GRID)):
            raise ValueError(
                f"{self.function!r} must return an array in the shape of its input."
            )
        values = values * weights
        scales = abs(values).max(axis=1, keepdims=True)
        has_decayed = abs(values[:, [0, -1]]) <= 1e-4 * scales + 1e-12
        if not (np.isfinite(scales) & has_decayed).all():
            raise ValueError(
                f"{self.function!r} is NaN or grows too fast on rows of norm up to "
                f"{input_norms.max():.3g}. Scale the rows of X to a norm of about 1."
            )
        values = np.where(scales > 0, values / np.maximum(scales, 1e-300), weights)
        norms = np.linalg.norm(values, axis=1, keepdims=True)
        return values / norms, np.log(np.maximum(scales * norms * math.sqrt(2), 1e-300))[:, 0]


def _evaluate_power_series(
    cosine: np.ndarray, left: np.ndarray, right: np.ndarray, order: int
) -> np.ndarray:
    """Return the derivative of `order` of ``sum(left[n] * right[n] * cosine**n)``.

    `cosine`, ``left[n]`` and ``right[n]`` broadcast against each other.
    """
    term_count = min(len(left), len(right))
    factors = np.array([math.perm(n, order) for n in range(order, term_count)], float)
    left = np.moveaxis(left[order:term_count], 0, -1) * factors
    right = right[order:term_count]
    is_tile = (
        cosine.ndim == 2
        and left.shape[:-1] == (len(cosine), 1)
        and right.shape[1:] in (cosine.shape[1:], (1, cosine.shape[1]))
    )
    if is_tile:
        padding = 0, -len(factors) % 4
        left = np.pad(left[:, 0], [(0, 0), padding])
        right = np.pad(right.reshape(len(factors), cosine.shape[1]), [padding, (0, 0)])
        return _evaluate_horner(*map(np.ascontiguousarray, (cosine, left, right)))
    total = np.zeros(cosine.shape)
    for n in reversed(range(len(factors))):
        total = total * cosine + left[..., n] * right[n]
    return total


@compile_loop
def _evaluate_horner(cosines: np.ndarray, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Sum the series on a tile, omitting powers that are negligible in a block of columns.

    The number of terms must be a multiple of four; each pass adds four terms.
    """
    out = np.zeros(cosines.shape)
    for start in range(0, cosines.shape[1], COLUMN_BLOCK_SIZE):
        block = right[:, start : start + COLUMN_BLOCK_SIZE].copy()  # for cache locality
        for i in range(cosines.shape[0]):
            row = cosines[i, start : start + COLUMN_BLOCK_SIZE]
            total = out[i, start : start + COLUMN_BLOCK_SIZE]
            max_bits = 0  # the bits of a float, because an integer maximum vectorizes
            for cosine in row:
                max_bits = max(max_bits, int(np.float64(abs(cosine)).view(np.int64)))
            max_cosine = min(np.int64(max_bits).view(np.float64) + 1e-9, 1 - 1e-9)
            max_power = min(len(block) - 1, int(2 + LOG_NEGLIGIBLE / np.log(max_cosine)))
            for n in range(max_power // 4 * 4, -1, -4):
                a = left[i, n]
                b = left[i, n + 1]
                c = left[i, n + 2]
                d = left[i, n + 3]
                for j in range(row.size):
                    t = row[j]
                    low = a * block[n, j] + t * (b * block[n + 1, j])
                    high = c * block[n + 2, j] + t * (d * block[n + 3, j])
                    total[j] = low + t * t * (high + t * t * total[j])
    return out
