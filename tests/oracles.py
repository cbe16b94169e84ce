"""Slow reference implementations that share no code with the library, and test data."""

from dataclasses import dataclass
from functools import cache

import mpmath
import numpy as np
import pandas as pd

from mlkernel import Affine, ArcCosine, Gaussian, Layer, Normalize, Polynomial

mpmath.mp.dps = 60


@cache
def compute_angular_factor(n, t):
    """Return J_n(t): in closed form for degrees 0 to 3, otherwise by its defining integral."""
    sin = mpmath.sin(t)
    cos = mpmath.cos(t)
    supplement = mpmath.pi - t
    if n in (0, 1, 2):
        return [
            supplement,
            sin + supplement * cos,
            3 * sin * cos + supplement * (1 + 2 * cos**2),
        ][int(n)]
    if n == 3:
        return sin * (4 + 11 * cos**2) + supplement * cos * (9 + 6 * cos**2)
    n = mpmath.mpf(n)
    if t == 0:
        return mpmath.sqrt(mpmath.pi) * 2**n * mpmath.gamma(n + 0.5)
    with mpmath.workdps(30):
        # Integrate in polar coordinates over the arc on which both units are active. Halving
        # the arc and substituting p = s^2 weakens the endpoint singularities for n < 0.
        def evaluate_integrand(s):
            return 2 * s * abs(mpmath.sin(s * s) * mpmath.sin(s * s + t)) ** n

        upper_limit = mpmath.sqrt(supplement / 2)
        breakpoints = [
            0,
            *(k for k in (mpmath.sqrt(t), 30 * mpmath.sqrt(t)) if k < upper_limit),
            upper_limit,
        ]
        return 2**n * mpmath.gamma(n + 1) * 2 * mpmath.quad(evaluate_integrand, breakpoints)


def evaluate_exact_layer(layer, xy, xx, yy):
    if isinstance(layer, Affine):
        return layer.weight_variance * xy + layer.bias_variance
    if isinstance(layer, Normalize):
        return xy / mpmath.sqrt(xx * yy)
    if isinstance(layer, Polynomial):
        return (layer.gamma * xy + layer.coef0) ** layer.degree
    if isinstance(layer, Gaussian):
        return mpmath.exp(-layer.gamma * (xx + yy - 2 * xy))
    n = layer.degree if isinstance(layer, ArcCosine) else layer
    norm_product = mpmath.sqrt(xx * yy)
    t = 0 if xy == xx == yy else mpmath.acos(max(-1, min(1, xy / norm_product)))
    return norm_product**n * compute_angular_factor(n, t) / mpmath.pi


def compute_exact_kernel(layers, x, y):
    """Return k(x, y), k(x, x) and k(y, y) to 30 digits or more."""
    x, y = ([mpmath.mpf(float(value)) for value in row] for row in (x, y))
    xy = mpmath.fdot(x, y)
    xx = mpmath.fdot(x, x)
    yy = mpmath.fdot(y, y)
    for layer in layers:
        xy, xx, yy = (
            evaluate_exact_layer(layer, *k) for k in [(xy, xx, yy), [xx] * 3, [yy] * 3]
        )
    return xy, xx, yy


def make_pairs_at_angles(angles, n_features=5, seed=0):
    """Return unit-norm rows X and Y in a random plane, with X[i] and Y[i] at angles[i]."""
    basis = np.linalg.qr(np.random.default_rng(seed).normal(size=(n_features, 2)))[0].T
    X = np.tile(basis[0], (len(angles), 1))
    return X, np.cos(angles)[:, None] * basis[0] + np.sin(angles)[:, None] * basis[1]


@dataclass(frozen=True)
class Erf(Layer):
    """A user-defined layer, as implemented in the tutorial."""

    gain: float = 1.0

    def covariance(self, xy, xx, yy):
        a = 2 * self.gain**2
        return 2 / np.pi * np.arcsin(a * xy / np.sqrt((1 + a * xx) * (1 + a * yy)))

    def derivative(self, xy, xx, yy):
        a = 2 * self.gain**2
        return 2 / np.pi * a / np.sqrt((1 + a * xx) * (1 + a * yy) - (a * xy) ** 2)


def compute_exact_tangent(layers, x, y):
    """Return the tangent kernel, by central differences of `evaluate_exact_layer`."""
    x, y = ([mpmath.mpf(float(value)) for value in row] for row in (x, y))
    xy = mpmath.fdot(x, y)
    xx = mpmath.fdot(x, x)
    yy = mpmath.fdot(y, y)
    tangent = xy
    h = mpmath.mpf(10) ** -10
    for layer in layers:
        next_xy, forward_value, backward_value = (
            evaluate_exact_layer(layer, xy + offset, xx, yy) for offset in (0, h, -h)
        )
        if isinstance(layer, Affine | Normalize):
            tangent = evaluate_exact_layer(layer, tangent, xx, yy)
        else:
            shift = layer.coef0 / layer.gamma if isinstance(layer, Polynomial) else 0
            tangent = next_xy + (forward_value - backward_value) / (2 * h) * (tangent + shift)
        xy = next_xy
        xx = evaluate_exact_layer(layer, xx, xx, xx)
        yy = evaluate_exact_layer(layer, yy, yy, yy)
    return float(tangent)


def make_blob_data(n_rows, n_classes=3, n_features=6, seed=0, spread=1.5):
    """Return X, labels of overlapping classes, and a smooth regression target with noise."""
    random = np.random.default_rng(seed)
    y = random.permutation(n_rows) % n_classes
    X = spread * random.normal(size=(n_classes, n_features))[y] / 2
    X += random.normal(size=X.shape)
    return X, y, np.sin(X[:, 0]) + X[:, -1] / 2 + 0.1 * random.normal(size=n_rows)


def make_sales_table(n_rows, seed=0):
    """Return a mixed-type DataFrame, and a sales target that depends on every column."""
    random = np.random.default_rng(seed)
    town_codes = random.integers(5, size=n_rows)
    day_offsets = random.integers(1000, size=n_rows)
    X = pd.DataFrame(
        {
            "town": np.array([*"abcd", None], object)[town_codes],
            "staff": random.integers(9, size=n_rows),
            "area": np.where(
                random.random(n_rows) < 0.2, np.nan, random.random(n_rows).round(3)
            ),
            "open": random.random(n_rows) < 0.5,
            "day": pd.Timestamp("2020-01-01") + pd.to_timedelta(day_offsets, unit="D"),
        }
    )
    y = town_codes % 2 + X.staff / 8 + X.area.fillna(1.5) + X.open + (X.day.dt.day_of_week > 4)
    return X, y.to_numpy() + 0.1 * random.normal(size=n_rows)
