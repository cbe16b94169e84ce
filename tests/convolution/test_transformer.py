import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_digits
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from mlkernel import ConvolutionalArcCosine, Stage
from mlkernel._utils import memory
from mlkernel.datasets import make_rectangles

SMALL_STAGES = [Stage(3, n_landmarks=8), Stage(2, n_landmarks=12)]


def make_transformer(shape=None, stages=SMALL_STAGES, **settings):
    return ConvolutionalArcCosine(shape, stages, **{"random_state": 0} | settings)


def make_uniform_noise(*shape):
    return np.random.default_rng(0).random(shape)


def trace_peak_memory(function, X):
    tracemalloc.start()
    try:
        return function(X), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@parametrize_with_checks([ConvolutionalArcCosine(None, SMALL_STAGES)])
def test_transformer_passes_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    ("shape", "expected_grid_shape"),
    [
        ((28, 28), (5, 5)),
        ((32, 32, 3), (6, 6)),
        ((8, 8), (4, 4)),
        ((120, 9), (6, 5)),
        ((2, 2), (1, 1)),
        ((1,), (1, 1)),
        ((1000,), (1, 33)),
        ((1, 40, 4), (1, 16)),
        ((40, 1), (16, 1)),
    ],
)
def test_default_stages_accept_shaped_and_flattened_input(shape, expected_grid_shape):
    X = make_uniform_noise(3, *shape).astype(np.float32)
    transformer = make_transformer(shape, None).fit(X)
    features = transformer.transform(X)
    assert transformer.output_shape_[:2] == expected_grid_shape
    assert features.shape == (3, np.prod(transformer.output_shape_))
    assert np.isfinite(features).all()
    assert_array_equal(transformer.transform(X.reshape(3, -1)), features)


@pytest.mark.parametrize("seed", range(10))
def test_transform_cell_norms_are_at_most_one(seed):
    rng = np.random.default_rng(seed)
    stages = [
        Stage(
            tuple(rng.integers(1, 6, 2)),
            [0, 1, 2][rng.integers(3)],
            rng.integers(1, 20),
            tuple(rng.integers(1, 5, 2)),
        )
        for _ in range(rng.integers(1, 4))
    ]
    X = rng.normal(size=(12, *rng.integers(1, 12, 2), rng.integers(1, 4)))
    transformer = make_transformer(None, stages).fit(X[:6])
    cells = transformer.transform(X).reshape(12, *transformer.output_shape_)
    norms = np.linalg.norm(cells, axis=3)
    assert 0 < norms.max() <= 1


def test_transform_is_translation_equivariant():
    X = make_uniform_noise(5, 12, 12)
    transformer = make_transformer(None, [Stage(3, 1, 8, 1), Stage(2, 2, 8, 1)]).fit(X)
    feature_maps, shifted_maps = (
        transformer.transform(images).reshape(5, *transformer.output_shape_)
        for images in (X, np.roll(X, (1, 2), axis=(1, 2)))
    )
    assert_allclose(shifted_maps[:, 1:, 2:], feature_maps[:, :-1, :-2], atol=1e-10)


@pytest.mark.parametrize(("scale", "shift"), [(255, 0), (1e-200, 0), (1e200, 0), (1, 1e4)])
def test_features_are_invariant_to_pixel_scale_and_offset(scale, shift):
    X = make_uniform_noise(10, 9, 9)
    expected = make_transformer().fit_transform(X)
    assert_allclose(make_transformer().fit_transform(X * scale + shift), expected, atol=1e-8)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, bool, np.float16])
def test_transform_promotes_narrow_dtypes_to_float64(dtype):
    X = make_uniform_noise(10, 9, 9).round().astype(dtype)
    features = make_transformer().fit_transform(X)
    assert features.dtype == np.float64
    assert_array_equal(features, make_transformer().fit_transform(X.astype(float)))


@pytest.mark.parametrize(("degree", "tolerance"), [(0, 2e-3), (0.5, 1e-4), (2, 1e-4)])
def test_transform_float32_matches_float64(degree, tolerance):
    X = make_rectangles(30, random_state=0)[0]  # many patches equal a landmark
    transformer = make_transformer((28, 28), [Stage(5, degree, 32), Stage(3, degree)]).fit(X)
    expected = transformer.transform(X.astype(float))
    assert_allclose(transformer.transform(X), expected, atol=tolerance)


def test_transform_accepts_read_only_fortran_order_input():
    X = make_uniform_noise(10, 9, 8, 2)
    X_fortran = np.asfortranarray(X)
    X_fortran.flags.writeable = False
    assert_array_equal(
        make_transformer().fit_transform(X_fortran), make_transformer().fit_transform(X)
    )
    assert_array_equal(X, X_fortran)


@pytest.mark.parametrize("value", [0, 0.3])
def test_fit_on_constant_images_gives_finite_features(value):
    transformer = make_transformer().fit(np.full((4, 9, 9), value))
    assert transformer.embeddings_[0].stage.n_landmarks == 1
    assert np.isfinite(transformer.transform(make_uniform_noise(3, 9, 9))).all()


def test_features_depend_on_seed_but_not_n_jobs_or_max_memory():
    X = make_uniform_noise(101, 30, 30)
    expected = make_transformer(n_jobs=1).fit_transform(X)
    for settings in {"n_jobs": 3}, {"max_memory": "40MB"}:
        assert_allclose(make_transformer(**settings).fit_transform(X), expected, atol=1e-9)
    assert not np.allclose(make_transformer(random_state=1).fit_transform(X), expected)


@pytest.mark.parametrize(
    ("shape", "max_memory"), [((3000, 16, 16), 3e7), ((12, 400, 400), 8e7)]
)
def test_transform_peak_memory_is_below_max_memory(shape, max_memory):
    X = (make_uniform_noise(*shape) * 255).astype(np.uint8)
    transformer = make_transformer().fit(X[:2]).set_params(max_memory=max_memory, n_jobs=4)
    transformer.transform(X[:1])  # compile before tracing memory
    features, peak_bytes = trace_peak_memory(transformer.transform, X)
    assert peak_bytes - features.nbytes < max_memory


def test_fit_peak_memory_is_below_max_memory():
    X = make_uniform_noise(3000, 28, 28).astype(np.float32)
    make_transformer(stages=None).fit(X[:2])  # compile before tracing memory
    peak_bytes = trace_peak_memory(make_transformer(stages=None, max_memory="100MB").fit, X)[1]
    assert peak_bytes < 100e6


def test_transformer_raises_memory_error_on_insufficient_memory(monkeypatch):
    X = make_uniform_noise(2, 300, 300)
    with pytest.raises(MemoryError, match=r"Fitting Stage.*Raise max_memory"):
        make_transformer(max_memory="1MB").fit(X)
    transformer = make_transformer().fit(X)
    with pytest.raises(MemoryError, match=r"One image.*Raise max_memory"):
        transformer.set_params(max_memory="1MB").transform(X)
    monkeypatch.setattr(memory, "get_usable_memory", lambda: 1e7)
    with pytest.raises(MemoryError, match="Transform fewer images"):
        transformer.transform(np.broadcast_to(X[0], (100, 300, 300)))


def test_fitted_transformer_does_not_store_training_images():
    X = make_uniform_noise(500, 12, 12)
    assert len(pickle.dumps(make_transformer().fit(X))) < X.nbytes / 20


@pytest.mark.parametrize("verbose", [False, True])
def test_transformer_prints_progress_only_if_verbose(verbose, capsys):
    make_transformer(verbose=verbose).fit_transform(make_uniform_noise(5, 9, 9))
    stderr_text = capsys.readouterr().err
    assert ("Fitting" in stderr_text, "Transforming" in stderr_text) == (verbose, verbose)


def test_transform_matches_data_frame_columns_by_name():
    frame = pd.DataFrame(make_uniform_noise(6, 36)).add_prefix("pixel")
    transformer = make_transformer((6, 6)).set_output(transform="pandas").fit(frame)
    assert transformer.transform(frame).columns[0] == "convolutionalarccosine0"
    assert transformer.transform(frame.iloc[:, ::-1]).equals(transformer.transform(frame))
    with pytest.raises(ValueError, match="feature names"):
        transformer.transform(frame.add_prefix("other"))


def test_default_stages_classify_digits_accurately():
    X, y = load_digits(return_X_y=True)
    pipeline = make_pipeline(make_transformer((8, 8), None), RidgeClassifier())
    pipeline.fit(X[:600].astype(np.float32), y[:600])
    assert pipeline.score(X[600:].astype(np.float32), y[600:]) > 0.96


def test_grid_search_selects_patch_size_of_signal_motif():
    rng = np.random.default_rng(0)
    X = rng.normal(0, 0.2, (120, 100))
    y = np.arange(120) % 2
    for signal, label, start in zip(X, y, rng.integers(0, 96, 120), strict=True):
        signal[start : start + 4] += [2, 2, -2, -2] if label else [2, -2, 2, -2]
    candidates = [[Stage(1, 2, 32, 100)], [Stage(4, 2, 32, 100)]]
    search = GridSearchCV(
        make_pipeline(make_transformer((100,)), RidgeClassifier(1e-4)),
        {"convolutionalarccosine__stages": candidates},
        cv=2,
    ).fit(X, y)
    assert search.best_index_ == 1
    assert search.best_score_ > 0.95


@pytest.mark.parametrize("shape", [(47,), (8, 6), (6, 8, 2), (2, 3, 8), (1, 1, 1, 49)])
def test_transformer_rejects_input_not_matching_image_shape(shape):
    with pytest.raises(ValueError, match=r"X has shape .* image_shape gives \(6, 8, 1\)"):
        make_transformer((6, 8)).fit(make_uniform_noise(3, *shape))
    with pytest.raises(ValueError, match="X has"):
        make_transformer((6, 8)).fit(make_uniform_noise(3, 48)).transform(
            make_uniform_noise(3, *shape)
        )


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"shape": 36}, ValueError, "image_shape must be"),
        ({"shape": ()}, ValueError, "image_shape must be"),
        ({"shape": (1, 6, 6, 1)}, ValueError, "image_shape must be"),
        ({"shape": (-1, 6)}, ValueError, "image_shape must be a positive"),
        ({"shape": (6.0, 6)}, ValueError, "image_shape must be a positive"),
        ({"stages": []}, ValueError, "stages is empty"),
        ({"stages": Stage()}, TypeError, "list of Stage"),
        ({"stages": [(3, 1, 8, 2)]}, TypeError, "list of Stage"),
        ({"stages": [Stage(1, 1, 1000), Stage(3)]}, ValueError, "more than 8192"),
        ({"n_jobs": 0}, ValueError, "n_jobs"),
        ({"max_memory": "lots"}, ValueError, "max_memory"),
    ],
)
def test_fit_rejects_invalid_parameters(settings, error, message):
    with pytest.raises(error, match=message):
        make_transformer(**settings).fit(make_uniform_noise(3, 6, 6))


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("patch_size", 0, ValueError),
        ("patch_size", (3, 3, 3), ValueError),
        ("pooling", 1.5, ValueError),
        ("n_landmarks", True, ValueError),
        ("n_landmarks", 10_000, ValueError),
        ("degree", -0.25, ValueError),
        ("degree", "2", TypeError),
    ],
)
def test_stage_rejects_invalid_parameters(name, value, error):
    with pytest.raises(error, match=name):
        Stage(**{name: value})


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (np.full((2, 3, 3), np.nan), "NaN"),
        (np.full((2, 3, 3), np.inf), "infinity"),
        (np.zeros((2, 9), "datetime64[s]"), "not real numbers"),
        (np.zeros((0, 3, 3)), "0 sample"),
        (np.zeros((2, 0, 3)), "image_shape"),
        (pd.DataFrame({"name": ["a", "b"]}), "'name'"),
    ],
)
def test_fit_rejects_invalid_images(X, message):
    with pytest.raises(ValueError, match=message):
        make_transformer().fit(X)


def test_stage_converts_fields_to_hashable_builtin_types():
    stage = Stage([np.int64(3), 5], np.float32(1), np.int8(7))
    assert repr(stage) == "Stage(patch_size=(3, 5), degree=1.0, n_landmarks=7, pooling=2)"
    assert stage in {Stage((3, 5), 1, 7)}
