"""Tiles of kernel values on torch tensors, from the same formulas as on the CPU."""

from collections.abc import Callable
from functools import cache, lru_cache
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._layers.primitives import Step, unwrap_distance
from ..._layers.program import AngleState, ArrayStep, Steps, advance_angles, traverse_program
from ..._utils.vectors import Vectors
from ..base import CHORD_THRESHOLDS, PARALLEL_THRESHOLD, CoefficientsByStep, NormData

MAX_CHORD_ENTRIES = 2**24  # limits the rows copied at once to compute chords
AS_COLUMN = (slice(None), None)


def compute_cosine_distances(x: Vectors, y: Vectors) -> Tensor:
    """Return the cosine distances between the rows of `x` and `y`."""
    products = x.values @ y.values.T
    cosines = (products * (x.inverse_norm[:, None] * y.inverse_norm)).clamp_(-1, 1)
    pairs = (cosines.abs() > 1 - CHORD_THRESHOLDS[products.itemsize]).nonzero()
    distances = (1 - cosines).to(products.dtype)
    for chunk in pairs.split(max(1, MAX_CHORD_ENTRIES // x.values.shape[1])):
        i, j = chunk.T
        sign = products[i, j].sign()
        chords = x.values[i] * x.inverse_norm[i, None]
        chords -= y.values[j] * (sign * y.inverse_norm[j])[:, None]
        chord_distances = chords.square().sum(dim=1) / 2
        distances[i, j] = torch.where(
            chord_distances > PARALLEL_THRESHOLD, sign * chord_distances, 1 - sign
        ).to(distances.dtype)
    return distances


def compute_metric_distances(x: Tensor, y: Tensor, coefficients: np.ndarray) -> Tensor:
    """Return the cosine distances that `Backend.compute_metric_state` defines."""
    distances = x.new_zeros((len(x), len(y)))
    for column, (a, b, cap) in enumerate(coefficients.T.tolist()):
        t = (x[:, column, None] - y[:, column]).abs_().clamp_(max=cap)
        distances.add_(t, alpha=a).addcmul_(t, t, value=b)
    return distances / (1 + distances)


def build_state(cosine_distances: Tensor, ntk: bool) -> Tensor:
    """Return the state of a tile before any layer."""
    if not ntk:
        return cosine_distances[None]
    return torch.stack(AngleState.from_input(cosine_distances, ntk))


def apply_steps(
    steps: Steps, state: Tensor, x: CoefficientsByStep, y: CoefficientsByStep
) -> None:
    """Apply `steps` to `state`, in place."""
    angles = _advance_state(steps, state, _copy_coefficients(x, AS_COLUMN), y)
    for component, values in zip(state, angles, strict=False):
        component[:] = values


def compute_kernel_values(
    steps: Steps, state: Tensor, x: NormData, y: NormData, offset: float
) -> Tensor:
    """Return the kernel values after `steps`, in one fused pass where that is possible."""
    evaluate = _evaluate_steps
    if should_fuse(state) and not any(isinstance(step, ArrayStep) for step in steps):
        evaluate = _compile_fused_kernel(repr(steps), len(state), state.dtype)
    # The arguments are copies, since torch.compile specializes on views.
    x = NormData(_copy_coefficients(x.coefficients, AS_COLUMN), torch.clone(x.norm[:, None]))
    y = NormData(_copy_coefficients(y.coefficients, slice(None)), torch.clone(y.norm))
    return evaluate(steps, state, x, y, offset)


def should_fuse(state: Tensor) -> bool:
    """Return True to fuse the layers by compiling. CUDA only: a CPU needs a C++ compiler."""
    return state.is_cuda and can_compile(state.device)


@cache
def can_compile(device: torch.device) -> bool:
    """Return True if torch.compile works on `device`, by compiling a trial function.

    It needs Triton, a C compiler and a recent GPU.
    """
    try:
        torch.compile(lambda values: (values + 1).sqrt())(torch.ones(8, device=device))
    except RuntimeError:  # the base class of all torch.compile errors
        return False
    return True


@lru_cache(maxsize=64)
def _compile_fused_kernel(*cache_key: object) -> Callable[..., Tensor]:
    """Compile `_evaluate_steps` for one stack.

    torch stops recompiling a function after 8 variants, which a search soon exceeds, so each
    stack gets a separate copy of the code object.
    """
    function = FunctionType(_evaluate_steps.__code__.replace(), globals())
    return torch.compile(function, dynamic=True)


def _evaluate_steps(
    steps: Steps, state: Tensor, x: NormData, y: NormData, offset: float
) -> Tensor:
    cosine_distances: Tensor
    cosine_distances, tangents = _advance_state(steps, state, x.coefficients, y.coefficients)
    values = 1 - unwrap_distance(cosine_distances.double()) if tangents is None else tangents
    return torch.Tensor.to(x.norm * y.norm * values - offset, state.dtype)


def _advance_state(
    steps: Steps, state: Tensor, x: CoefficientsByStep, y: CoefficientsByStep
) -> AngleState:
    """Return the angles after `steps`. The coefficients `x` and `y` broadcast over the tile."""
    ntk = len(state) > 1

    def apply_indexed_step(index: int, angles: Any) -> AngleState:
        step: Any = steps[index]
        advance = _apply_step_on_host if isinstance(step, ArrayStep) else advance_angles
        result: Any = advance(step, angles, x[index], y[index])
        return AngleState(result[0].to(state), result[1].to(state) if ntk else None)

    angles = AngleState(state[0], state[1] if ntk else None)
    return traverse_program(steps, angles, apply_indexed_step)


def _copy_coefficients(coefficients: CoefficientsByStep, index: Any) -> CoefficientsByStep:
    return [
        tuple(torch.clone(coefficient[index]) for coefficient in step_coefficients)
        for step_coefficients in coefficients
    ]


def _apply_step_on_host(
    step: Step, angles: AngleState, x: tuple[Tensor, ...], y: tuple[Tensor, ...]
) -> AngleState:
    """Run the NumPy code of `step` on host copies of the tensors."""
    state, x, y = (
        tuple(array if array is None else torch.Tensor.cpu(array).numpy() for array in arrays)
        for arrays in (angles, x, y)
    )
    new_state = advance_angles(step, AngleState(*state), x, y)
    return AngleState(
        *(array if array is None else torch.from_numpy(array) for array in new_state)
    )
