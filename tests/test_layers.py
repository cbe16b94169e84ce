"""`check_layer` on every layer, value semantics of layers, and ArcCosineSampler."""

from copy import deepcopy
from dataclasses import FrozenInstanceError, dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import Erf
from sklearn.utils.estimator_checks import parametrize_with_checks

import mlkernel
from mlkernel import (
    Activation,
    Affine,
    ArcCosine,
    ArcCosineSampler,
    BiasedThreshold,
    Gaussian,
    Gelu,
    Layer,
    LeakyRelu,
    MultilayerKernel,
    Normalize,
    Polynomial,
    Product,
    Residual,
    Sum,
)
from mlkernel._layers.images import ImageLayer
from mlkernel.testing import check_layer

LAYERS = [
    *map(ArcCosine, [0, 1, 2, -0.25, 0.5, 0.75, 9]),
    Affine(),
    Affine(2, 0),
    Normalize(),
    Polynomial(3),
    Gaussian(),
    *map(BiasedThreshold, [-1, 0, 0.5]),
    Erf(),
    mlkernel.Erf(),
    Gelu(),
    LeakyRelu(-0.5),
    Activation(np.tanh),
    Residual([1, Affine()]),
    Sum([[0], [], [Gaussian()]]),
    Product([[Gelu()], [2]]),
]


@pytest.mark.parametrize("layer", LAYERS, ids=repr)
def test_layer_passes_check_layer_and_is_immutable(layer):
    check_layer(layer)
    assert len({layer, deepcopy(layer)}) == 1
    with pytest.raises(FrozenInstanceError):
        layer.degree = 3


def test_layer_list_includes_every_public_non_image_layer():
    public_objects = [getattr(mlkernel, name) for name in mlkernel.__all__]
    classes = {c for c in public_objects if isinstance(c, type) and issubclass(c, Layer)}
    # Image layers define no standalone kernel; test_properties.py tests networks of them.
    classes = {cls for cls in classes if not issubclass(cls, ImageLayer)}
    assert classes - {Layer} == set(map(type, LAYERS)) - {Erf}


@dataclass(frozen=True)
class FormulaLayer(Layer):
    function: object

    def covariance(self, xy, xx, yy):
        return self.function(xy, xx, yy)


class WrongDerivativeLayer(Erf):
    def derivative(self, xy, xx, yy):
        return 2 * super().derivative(xy, xx, yy)


@pytest.mark.parametrize(
    ("layer", "violated_property"),
    [
        (FormulaLayer(lambda xy, xx, yy: xy / (1 + xx)), "symmetry"),
        (FormulaLayer(lambda xy, xx, yy: abs(xy)), "positive semidefiniteness"),
        (WrongDerivativeLayer(), "the derivative"),
    ],
)
def test_check_layer_detects_invalid_layer(layer, violated_property):
    with pytest.raises(AssertionError, match=violated_property):
        check_layer(layer)


def test_kernel_error_names_layer_that_returns_nan():
    layer = FormulaLayer(lambda xy, xx, yy: np.where(xy < 0, np.nan, xy))
    with pytest.raises(ValueError, match=r"Formula.*NaN"):
        MultilayerKernel([layer])([[1.0], [-1.0]])


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([-1], "above -1/2"),
        ([np.nan], "above -1/2"),
        ("121", "list of degrees"),
        (1, "list of degrees"),
        ([True], "True"),
        ([[None]], "Each entry"),
        ([Gaussian], "Layer object"),
    ],
)
def test_kernel_rejects_invalid_layers(layers, message):
    with pytest.raises((TypeError, ValueError), match=message):
        MultilayerKernel(layers)(np.eye(2))


@pytest.mark.parametrize(
    ("cls", "name", "value"),
    [
        (Affine, "weight_variance", 0),
        (Affine, "bias_variance", -1),
        (Gaussian, "gamma", "wide"),
        (Polynomial, "degree", 1.5),
        (Polynomial, "coef0", -1),
        (BiasedThreshold, "bias", np.inf),
    ],
)
def test_layers_reject_invalid_parameters(cls, name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        cls(**{name: value})


def test_layers_convert_numpy_scalars_to_python_numbers():
    assert repr(ArcCosine(np.int64(2))) == "ArcCosine(degree=2)"
    assert MultilayerKernel(np.array([1, 2])) == MultilayerKernel([1.0, 2])


@parametrize_with_checks([ArcCosineSampler([1, 0], random_state=0)])
def test_sampler_passes_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("degree", [-0.25, 0.5, 2])
def test_sampler_transform_matches_explicit_network(random, degree):
    X = random.normal(size=(300, 4))
    sampler = ArcCosineSampler([degree], n_components=8)
    preactivations = X @ sampler.fit(X).weights_[0]
    assert_allclose(
        sampler.transform(X), (preactivations > 0) * abs(preactivations) ** degree / 2
    )


def test_sampler_rejects_unsupported_layers_and_overflow():
    with pytest.raises(ValueError, match="arc-cosine layers only"):
        ArcCosineSampler([Gaussian()]).fit([[1.0]])
    with pytest.raises(ValueError, match="overflow"):
        ArcCosineSampler([2] * 8).fit_transform([[1000.0]])
