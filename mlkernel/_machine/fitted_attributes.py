"""Fitted attributes compatible with those of `SVC`, `SVR` and `KernelRidge`."""

from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from .._inputs.column_subset import ColumnSubsetScaling
from .._inputs.scaling import Scaling
from .._inputs.sources import open_row_source
from .._kernels import tiles
from .._kernels.expansion import KernelExpansion
from .._kernels.stack import PreparedInputs
from .._solvers.coding import OneVsOne
from .._utils import memory
from .._utils.arrays import ALL, Matrix
from .base import BaseMachine, MachineMixin


class FittedKernel:
    """A machine's kernel as a function of unscaled input rows."""

    def __init__(self, machine: BaseMachine, expansion: KernelExpansion) -> None:
        self._expansion = expansion
        self._machine = copy(machine)
        # `support_vectors_` is an array even if X had names, so arrays must not warn.
        self._machine_without_names = copy(machine)
        self._machine_without_names.__dict__.pop("feature_names_in_", None)
        stack = expansion.stack
        self._stack = stack if stack.is_normalized else replace(stack, gain=1.0, offset=0.0)

    def __call__(self, X: Any, Y: Any = None) -> np.ndarray:
        """Return the kernel's values between the rows of X and of Y; None means X."""
        with self._machine._open_runtime("cpu") as runtime:
            runtime = self._stack.reserve_memory(runtime)
            x = self._prepare_inputs(X)
            y = x if Y is None else self._prepare_inputs(Y)
            out = memory.allocate_result(
                (len(x), len(y)), self._stack.dtype, "Pass fewer rows."
            )
            return tiles.compute_matrix(x, y, runtime, out)

    def __repr__(self) -> str:
        return f"FittedKernel({list(self._stack.layers)!r})"

    def _prepare_inputs(self, X: Any) -> PreparedInputs:
        source = open_row_source(X).load_rows()
        machine = self._machine if source.has_labels else self._machine_without_names
        rows = machine._check_fitted_rows(source)
        vectors = self._expansion.scaling.compute_vectors(rows, ALL, self._stack.dtype)
        return self._stack.prepare_inputs(vectors)


class SVCAttributesMixin(MachineMixin):
    """Adds the fitted attributes of SVC, which are computed from `_model` on access."""

    @property
    def kernel_(self) -> FittedKernel:
        """The fitted kernel, as a function ``kernel_(X, Y)`` of raw rows."""
        return FittedKernel(self, self._expansion)

    @property
    def support_vectors_(self) -> Matrix:
        """``X[support_]``. With `scale`, recovered from the scaled rows, up to rounding."""
        expansion = self._expansion
        assert isinstance(expansion.scaling, Scaling | ColumnSubsetScaling)
        schema = getattr(self, "_schema", None)
        if (schema and not schema.is_numeric) or getattr(expansion.scaling, "derived", None):
            raise AttributeError(
                "support_vectors_ is not stored for X with text, dates or missing values. Take "
                "the rows support_ of X instead."
            )
        return expansion.scaling.inverse_transform(expansion.vectors)

    @property
    def dual_coef_(self) -> np.ndarray:
        """The support rows' coefficients: as in SVC or SVR, or for ridge as in KernelRidge."""
        expansion = self._expansion
        coding = self._coding
        stack = expansion.stack
        coefficients = expansion.coefficients * (1.0 if stack.is_normalized else stack.gain)
        if isinstance(coefficients, np.ndarray):
            return coefficients.reshape(-1, *self._output_shape)
        if not isinstance(coding, OneVsOne):
            return coefficients.toarray().T
        rows, row_classes, other_classes, values = _unpack_pair_coefficients(
            coefficients, coding.n_classes
        )
        dual_coefficients = np.zeros((coding.n_classes - 1, coefficients.shape[0]))
        dual_coefficients[other_classes - (other_classes > row_classes), rows] = values
        return dual_coefficients * self._sign

    @property
    def intercept_(self) -> np.ndarray | float:
        """The constant in each output; for SVM classification, in each pair's decision."""
        intercept = self._expansion.intercept * self._sign
        if sparse.issparse(self._expansion.coefficients):
            return intercept
        return intercept.reshape(self._output_shape)[()]

    @property
    def n_support_(self) -> np.ndarray:
        """The number of support rows: for SVM classification, in each class."""
        coefficients = self._expansion.coefficients
        coding = self._coding
        labels = np.zeros(coefficients.shape[0], np.intp)
        n_groups = 1
        if isinstance(coding, OneVsOne):
            n_groups = coding.n_classes
            rows, row_classes, _, _ = _unpack_pair_coefficients(coefficients, n_groups)
            labels[rows] = row_classes
        return np.bincount(labels, minlength=n_groups).astype(np.int32)

    @property
    def _expansion(self) -> KernelExpansion:
        self._check_fitted()
        assert isinstance(self._model.expansion, KernelExpansion)
        return self._model.expansion

    @property
    def _sign(self) -> int:
        """-1 for an SVM on two classes, whose one decision is positive for the second."""
        return -1 if isinstance(self._coding, OneVsOne) and self._coding.n_classes == 2 else 1

    @property
    def _output_shape(self) -> tuple[int, ...]:
        if self._coding is None:
            return self._model.target_shape
        return (self._coding.n_classes,) if self._coding.n_classes > 2 else ()


def _unpack_pair_coefficients(
    coefficients: sparse.csr_array, n_classes: int
) -> tuple[np.ndarray, ...]:
    """Return each coefficient's row, that row's class, the other class, and its value."""
    entries = coefficients.tocoo()
    first, second = (classes[entries.col] for classes in np.triu_indices(n_classes, 1))
    row_classes = np.where(entries.data > 0, first, second)
    return entries.row, row_classes, first + second - row_classes, entries.data
