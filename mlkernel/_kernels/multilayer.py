"""The multilayer kernel, with scikit-learn's kernel interface."""

import sys
from numbers import Real
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.gaussian_process.kernels import Hyperparameter, Kernel

from .._inputs.checks import check_matrix
from .._inputs.column_labels import get_column_labels
from .._layers import LayersLike, parse_layers
from .._layers.images import reject_image_layers
from .._layers.learnable import read_parameters, replace_parameters
from .._runtime.runtime import open_runtime
from .._utils import memory
from .._utils.arrays import (
    Matrix,
    convert_to_float,
    get_row_width,
    get_working_dtype,
    split_rows,
)
from .._utils.parameters import check_flag
from .._utils.vectors import build_vectors
from . import tiles
from .gradient import compute_kernel_gradient
from .stack import PreparedInputs, Stack


class MultilayerKernel(Kernel):
    """The exact kernel of a stack of infinitely wide layers; nothing is rescaled.

    Pass it as `kernel` to SVC, NuSVC, KernelRidge, KernelPCA, Nystroem or the Gaussian
    process estimators, and tune it as ``kernel__layers``.

    Parameters
    ----------
    layers : sequence of float or Layer, default=(1, 2, 1)
        The first is nearest the input. A number means `ArcCosine` of that degree.
    ntk : bool, default=False
        If True, compute the stack's neural tangent kernel instead.
    n_jobs : int, default=None
        The number of threads. None uses all cores not taken by an outer parallel search.
    device : {"cpu", "cuda", "cuda:N", "torch"}, default="cpu"
        Where the tiles are computed. The result is a NumPy array in any case.
    depth : int, default=None
        Truncate `layers` to this many entries, or repeat the last. A nested list is one entry.
    bounds : pair of float or "fixed", default="fixed"
        Given a pair, such as (1e-5, 1e5), `theta` holds the logarithms of the layers' positive
        continuous parameters, which a Gaussian process then fits. Degrees stay fixed, and the
        copies that `depth` makes share their parameters.

    Examples
    --------
    >>> from mlkernel import MultilayerKernel
    >>> MultilayerKernel([1, 2, 1])([[1.0, 0.0], [0.0, 1.0]]).round(6)
    array([[3.      , 1.516701],
           [1.516701, 3.      ]])
    """

    def __init__(
        self,
        layers: LayersLike = (1, 2, 1),
        ntk: bool = False,
        n_jobs: int | None = None,
        device: str = "cpu",
        *,
        depth: int | None = None,
        bounds: tuple[float, float] | str = "fixed",
    ) -> None:
        self.layers = layers
        self.ntk = ntk
        self.n_jobs = n_jobs
        self.device = device
        self.depth = depth
        self._bounds = bounds

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the constructor's parameters, as they were given."""
        names = "layers", "ntk", "n_jobs", "device", "depth"
        return {name: getattr(self, name) for name in names} | {"bounds": self._bounds}

    @property
    def hyperparameters(self) -> list[Hyperparameter]:
        """The parameters in `theta`, with names such as "layers[0].bias_variance"."""
        names = self._get_learnable_parameters()
        return [Hyperparameter(name, "numeric", self._bounds) for name in names]

    @property
    def theta(self) -> np.ndarray:
        """The logarithms of the parameters that are not fixed. Setting it replaces `layers`."""
        return np.log(list(self._get_learnable_parameters().values()))

    @theta.setter
    def theta(self, theta: np.ndarray) -> None:
        if np.shape(theta) != self.theta.shape:
            raise ValueError(f"theta must have {self.n_dims} entries, got {np.size(theta)}.")
        if len(theta):
            self.layers = replace_parameters(self.layers, np.exp(theta).tolist())

    @property
    def bounds(self) -> np.ndarray:
        """The bounds on `theta`, as logarithms, following scikit-learn's convention."""
        rows = [parameter.bounds for parameter in self.hyperparameters]
        return np.log(np.vstack(rows)) if rows else np.array([])

    @bounds.setter
    def bounds(self, bounds: tuple[float, float] | str) -> None:
        self._bounds = bounds

    def _get_learnable_parameters(self) -> dict[str, float]:
        if isinstance(self._bounds, str) and self._bounds == "fixed":
            return {}
        is_pair = np.shape(self._bounds) == (2,) and all(
            isinstance(bound, Real) for bound in self._bounds
        )
        if not (is_pair and 0 < float(self._bounds[0]) <= float(self._bounds[1])):
            raise ValueError(
                'bounds must be "fixed" or two ascending positive numbers, '
                f"got {self._bounds!r}."
            )
        return read_parameters(self.layers)

    def __call__(self, X: Any, Y: Any = None, eval_gradient: bool = False) -> Any:
        """Return the kernel's values between the rows of X and of Y.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples_X, n_features)
            The first rows.
        Y : {array-like, sparse matrix} of shape (n_samples_Y, n_features), default=None
            The second rows. None means X, and the result is exactly symmetric.
        eval_gradient : bool, default=False
            Also return the gradient in `theta`, along a third axis.

        Returns
        -------
        ndarray of shape (n_samples_X, n_samples_Y)
            float32 if all the input is, and otherwise float64. scikit-learn's Gaussian
            processes always get float64.
        """
        inputs = [X] if Y is None or Y is X else [X, Y]
        _check_same_column_labels(*inputs)
        inputs = [check_matrix(rows, name) for rows, name in zip(inputs, "XY", strict=False)]
        X = inputs[0]
        Y = inputs[-1]
        if X.shape[1] != Y.shape[1]:
            raise ValueError(f"X has {X.shape[1]} features, but Y has {Y.shape[1]}.")
        if sparse.issparse(X) != sparse.issparse(Y):
            inputs = [sparse.csr_array(rows, dtype=get_working_dtype(rows)) for rows in inputs]
        stack = self._build_stack(_select_precision(*inputs))
        out = memory.allocate_result(
            (X.shape[0], Y.shape[0]),
            stack.dtype,
            "Pass fewer rows per call, or use KernelMachine, which needs no full matrix.",
        )
        if eval_gradient and self._get_learnable_parameters():
            reject_image_layers(stack.layers, "The gradient in theta")
        with open_runtime(self.n_jobs, device=self.device) as runtime:
            runtime = stack.reserve_memory(runtime)
            if stack.network:
                n_rows = sum(rows.shape[0] for rows in inputs)
                memory.check_usable_memory(
                    n_rows * stack.bytes_per_point,
                    f"Preparing {n_rows:,} images",
                    "Pass fewer images per call.",
                )
            prepared_inputs = [
                _prepare_inputs(stack, rows).copy_to_device(runtime.backend) for rows in inputs
            ]
            tiles.compute_matrix(prepared_inputs[0], prepared_inputs[-1], runtime, out)
        if not eval_gradient:
            return out
        if not self._get_learnable_parameters():
            return out, np.empty((*out.shape, 0))
        input_vectors = [build_vectors(convert_to_float(rows, "float64")) for rows in inputs]
        with open_runtime(self.n_jobs) as runtime:
            return out, compute_kernel_gradient(
                self.layers, self.depth, stack.ntk, input_vectors[0], input_vectors[-1], runtime
            )

    def diag(self, X: Any) -> np.ndarray:
        """Return k(x, x) for each row x of X, without forming the matrix.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            The rows.

        Returns
        -------
        ndarray of shape (n_samples,)
            The diagonal of ``self(X)``.
        """
        X = check_matrix(X, "X")
        stack = self._build_stack(_select_precision(X))
        if stack.network:
            stack.reserve_memory(open_runtime(1))
        blocks = split_rows(X.shape[0], get_row_width(X) + stack.bytes_per_point // 8)
        diagonals = [_prepare_inputs(stack, X[rows]).diagonal for rows in blocks]
        return np.concatenate(diagonals).astype(stack.dtype)

    def is_stationary(self) -> bool:
        """Return False: the kernel is not invariant under translation."""
        return False

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, MultilayerKernel)
            and self._build_stack("float64") == other._build_stack("float64")
            and np.array_equal(self.bounds, other.bounds)
        )

    def __repr__(self) -> str:
        is_nondefault = {
            "ntk": bool(self.ntk),
            "depth": self.depth is not None,
            "bounds": not isinstance(self._bounds, str),
        }
        options = [
            f", {name}={self.get_params()[name]!r}"
            for name in is_nondefault
            if is_nondefault[name]
        ]
        return f"MultilayerKernel({self.layers!r}{''.join(options)})"

    def _build_stack(self, dtype: str) -> Stack:
        return Stack(parse_layers(self.layers, self.depth), check_flag(self.ntk, "ntk"), dtype)


def _select_precision(*inputs: Matrix) -> str:
    """Return the dtype for `inputs`; float64 if the caller's caller is a Gaussian process.

    A Gaussian process adds 1e-10 to the diagonal and factors the matrix, which float32 rounding
    would make indefinite. It forwards float32 rows, and only its call frame identifies it.
    """
    caller = sys._getframe(2).f_globals.get("__name__", "")
    if caller.startswith("sklearn.gaussian_process"):
        return "float64"
    return get_working_dtype(*inputs)


def _check_same_column_labels(X: Any, Y: Any = None) -> None:
    labels = get_column_labels(X), get_column_labels(Y)
    if None not in labels and labels[0] != labels[1]:
        raise ValueError("X and Y must have the same columns, in the same order.")


def _prepare_inputs(stack: Stack, X: Matrix) -> PreparedInputs:
    return stack.prepare_inputs(build_vectors(convert_to_float(X, stack.dtype)))
