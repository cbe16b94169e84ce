"""Test serialization: round trips, fixtures of each format version, and corrupted files."""

import datetime as dt
import io
import json
import pickle
import zipfile
from decimal import Decimal
from pathlib import Path
from string import ascii_lowercase

import joblib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import Erf, make_blob_data
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import RepeatedKFold, StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_info

import mlkernel as mk
from mlkernel._saving import schema
from mlkernel._saving.tree import ModelEncoder

FIXTURE_DIRECTORY = Path(__file__).parent / "saved"
HAS_MKL = any(info["internal_api"] == "mkl" for info in threadpool_info())
MIXED_LAYERS = [
    mk.Affine(),
    0.5,
    mk.Normalize(),
    mk.Polynomial(2),
    mk.BiasedThreshold(),
    mk.Gaussian(),
]
BRANCH_LAYER = mk.Sum([[mk.Erf()], [mk.Product([[1], [mk.LeakyRelu(0.1)]])]])
MODELS = {
    "svm": mk.KernelMachine(class_weight={"cat": 2.0}, random_state=np.random.RandomState(0)),
    "sparse_svm": mk.KernelMachine(MIXED_LAYERS, task="regression"),
    "ridge": mk.KernelMachine([Erf(0.5), 1], solver="ridge", task="regression", ntk=True),
    "landmarks": mk.KernelMachine(solver="ridge", n_landmarks=9, scale=False, random_state=0),
    "search": mk.KernelMachineCV([[1], (0, 1)], Cs=np.array([1.0, 9]), cv=StratifiedKFold(3)),
    "regression_search": mk.KernelMachineCV([[1]], solver="ridge", task="regression"),
    "sampler": mk.ArcCosineSampler([1, 0], n_components=5, random_state=0),
    "lmnn": mk.LMNN(),
    "mkm": mk.MKMClassifier([0]),
    "pipeline": make_pipeline(
        mk.ConvolutionalArcCosine((3, 4), [mk.Stage(2, n_landmarks=4)], random_state=0),
        mk.KernelMachine(),
    ),
    "table_search": mk.KernelMachineCV([[1]], Cs=[9], solver="ridge", task="regression"),
    "network": mk.KernelMachineCV(
        [mk.Activation(np.tanh), [mk.Residual([mk.Gelu()]), BRANCH_LAYER]], depth=[2, 3], Cs=[9]
    ),
    "table_learned": mk.LearnedKernelMachine(),
    "images": mk.KernelMachine(
        [mk.Image((3, 4)), mk.Convolution((2, 3)), 1, mk.AveragePool(2), mk.GlobalAveragePool()]
    ),
    "signals": mk.KernelMachine(
        [mk.Image((1, 6, 2)), mk.Convolution(2, 2, "valid"), 1, mk.Flatten()], solver="ridge"
    ),
    "sparse_wide": mk.KernelMachine([mk.Gaussian("scale")]),
    "text_learned": mk.LearnedKernelMachine([], task="regression"),
    "wide_learned": mk.LearnedKernelMachine([], task="regression"),
    "text_search": mk.KernelMachineCV([[1]], Cs=[9], task="regression"),
}
SAVED_FIXTURES = [
    (model_path.parent.name, model_path.stem)
    for model_path in sorted(FIXTURE_DIRECTORY.glob("*/*.mlk"))
]


def make_model_input(name, X):
    if name.startswith("sparse"):
        rows = sparse.csr_array((X * (np.linspace(-2, 1, 12) < X)).astype(np.float32))
        rows.resize(len(X), 10**5 if name == "sparse_wide" else 12)
        return rows
    frame = pd.DataFrame(X, columns=[f"größe {k}" for k in range(12)])
    if name.startswith("wide"):
        return X @ np.cos(np.outer(np.arange(1, 13), np.arange(201)))
    if name.startswith("text"):
        return make_text_frame(X)
    if not name.startswith("table"):
        return frame
    return frame.assign(
        town=np.where(X[:, 0] > 0, "Köln", None),
        day=pd.to_datetime((1e7 * X[:, 1]).astype(int), unit="s"),
        tail=np.where(X[:, 2] > -1, np.exp(5 * X[:, 3]), np.nan),
    )


def make_text_frame(X):
    """Return a DataFrame with one column per text parser and integer column labels."""
    counts = (abs(X[:, 1:5]) * 12).astype(int).T
    columns = [
        X[:, 0],
        [f"{count},5 kg" if count else "<1 kg" for count in counts[0]],
        pd.to_datetime(counts[1], unit="D").strftime("%d/%m/%Y"),
        [f"{count % 24}:30" for count in counts[2]],
        pd.Categorical.from_codes(counts[3] % 26, [*ascii_lowercase], ordered=True),
    ]
    return pd.DataFrame(dict(enumerate(columns, start=1)))


def fit_model(name):
    X, labels, values = make_blob_data(36, n_features=12)
    if name.startswith("text"):  # groups of 6 rows and a trend exercise every model component
        X = make_blob_data(30, n_features=12)[0].repeat(6, axis=0)
        X[:, 0] = np.linspace(-1, 1, 180)
        values = 20 * X[:, 0] + 2 * X[:, 5] + np.sin(np.arange(180.0) ** 2)
    model = clone(MODELS[name])
    y = values if getattr(model, "task", None) else pd.Series(["cat", "dog", "=1+1"])[labels]
    return model.fit(make_model_input(name, X), y), X[:5] + 0.1


def compute_outputs(name, model, X):
    X = make_model_input(name, X)
    methods = ["predict", "decision_function", "predict_proba", "predict_interval", "transform"]
    outputs = {
        method: np.asarray(getattr(model, method)(X))
        for method in methods
        if hasattr(model, method)
    }
    return outputs | ({"std": model.predict(X, return_std=True)[1]} if name == "ridge" else {})


@pytest.fixture
def model_path(tmp_path):
    mk.save(fit_model("svm")[0], tmp_path / "model.mlk")
    return tmp_path / "model.mlk"


def test_models_include_every_public_estimator():
    public_objects = {getattr(mk, name) for name in mk.__all__}
    assert {cls for cls in public_objects if hasattr(cls, "fit")} == {
        *map(type, [*MODELS.values(), *MODELS["pipeline"]])
    } - {type(MODELS["pipeline"])}


@pytest.mark.parametrize("name", MODELS)
def test_serialization_round_trip_preserves_outputs(name, tmp_path):
    model, X = fit_model(name)
    expected = compute_outputs(name, model, X)
    mk.save(model, tmp_path / "model.mlk")
    joblib.dump(model, tmp_path / "model.joblib")
    for loaded_model in [
        mk.load(tmp_path / "model.mlk", layer_classes=[Erf]),
        joblib.load(tmp_path / "model.joblib", mmap_mode="r"),
        pickle.loads(pickle.dumps(model)),
    ]:
        assert vars(loaded_model).keys() == vars(model).keys()
        assert_array_equal(
            getattr(loaded_model, "feature_names_in_", []),
            getattr(model, "feature_names_in_", []),
        )
        for method, result in compute_outputs(name, loaded_model, X).items():
            assert result.dtype == expected[method].dtype
            if HAS_MKL and result.dtype.kind == "f":  # MKL rounding depends on memory alignment
                assert_allclose(result, expected[method], rtol=1e3 * np.finfo(result.dtype).eps)
            else:
                assert_array_equal(result, expected[method])
        assert clone(loaded_model).get_params().keys() == model.get_params().keys()


@pytest.mark.parametrize(("version", "name"), SAVED_FIXTURES)
def test_saved_fixtures_reproduce_recorded_outputs(version, name):
    """The fixtures represent files that users have saved. Never regenerate them."""
    recorded = json.loads((FIXTURE_DIRECTORY / version / "answers.json").read_text())
    model = mk.load(FIXTURE_DIRECTORY / version / f"{name}.mlk", layer_classes=[Erf])
    results = compute_outputs(name, model, np.array(recorded["X"]))
    for method, expected in recorded[name].items():
        if results[method].dtype.kind == "f":
            assert_allclose(results[method], expected, rtol=1e-4, atol=1e-5)
        else:
            assert results[method].tolist() == expected


def test_saved_fixtures_include_every_model_in_current_version():
    assert {
        name for version, name in SAVED_FIXTURES if version == f"version{schema.VERSION}"
    } >= {*MODELS}


@pytest.mark.parametrize("name", MODELS)
def test_schema_lists_every_fitted_attribute(name):
    """An unlisted attribute would be saved under its Python name, like a custom attribute."""
    model = fit_model(name)[0]
    for estimator in getattr(model, "named_steps", {name: model}).values():
        _, parameters, _ = ModelEncoder().encode(estimator)["estimator"]
        assert parameters.keys() == estimator.get_params(deep=False).keys()


@pytest.mark.parametrize(
    "name", [name for version, name in SAVED_FIXTURES if version == "version1"]
)
def test_load_restores_all_version_1_attributes(name, tmp_path):
    with zipfile.ZipFile(FIXTURE_DIRECTORY / "version1" / f"{name}.mlk") as archive:
        tree = json.loads(archive.read("model.json"))["model"]
    model = mk.load(FIXTURE_DIRECTORY / "version1" / f"{name}.mlk", layer_classes=[Erf])
    if name == "pipeline":
        tree = tree["pipeline"][0]["tuple"][1]
        model = model[0]
    assert vars(model).keys() >= tree["estimator"][1].keys()
    mk.save(model, tmp_path / "again.mlk")
    assert vars(mk.load(tmp_path / "again.mlk", [Erf])).keys() == vars(model).keys()


@pytest.mark.parametrize("name", ["table_learned", "table_search"])
def test_load_preserves_version_2_parsing_and_calibration(name, tmp_path):
    model = mk.load(FIXTURE_DIRECTORY / "version2" / f"{name}.mlk")
    X = make_model_input(name, make_blob_data(5, n_features=12)[0])
    expected = compute_outputs(name, model, make_blob_data(5, n_features=12)[0])
    method = getattr(model, "predict_proba", None) or model.predict_interval
    assert_array_equal(method(X.assign(town="köln")), method(X.assign(town="unknown")))
    mk.save(model, tmp_path / "again.mlk")
    actual = compute_outputs(
        name, mk.load(tmp_path / "again.mlk"), make_blob_data(5, n_features=12)[0]
    )
    np.testing.assert_equal(actual, expected)


@pytest.mark.parametrize(
    "labels",
    [
        pd.qcut(np.arange(30.0), 3),
        pd.cut(pd.date_range("2020", periods=30), 3),
        [dt.date(2020, 1, 1 + k % 3) for k in range(30)],
        [dt.time(k % 3) for k in range(30)],
        [dt.timedelta(k % 3) for k in range(30)],
        [Decimal(k % 3) for k in range(30)],
    ],
    ids=lambda labels: type(labels[0]).__name__,
)
def test_save_preserves_object_labels(labels, tmp_path):
    X = make_blob_data(30)[0]
    model = mk.KernelMachine().fit(X, labels)
    mk.save(model, tmp_path / "model.mlk")
    assert mk.load(tmp_path / "model.mlk").predict(X).tolist() == model.predict(X).tolist()


@pytest.mark.parametrize("name", schema.BIT_GENERATORS)
def test_save_preserves_random_state_of_any_bit_generator(name, tmp_path):
    random_state = np.random.RandomState(getattr(np.random, name)(0))
    model = mk.ArcCosineSampler(n_components=2, random_state=random_state).fit([[1.0]])
    mk.save(model, tmp_path / "model.mlk")
    assert mk.load(tmp_path / "model.mlk").random_state.rand() == random_state.rand()


def test_load_rejects_bit_flip_in_array_header(tmp_path):
    path = tmp_path / "model.mlk"
    mk.save(mk.ArcCosineSampler([1], n_components=2000).fit([[1.0]]), path)
    file_bytes = path.read_bytes()
    start = file_bytes.index(b"{'descr'")
    for index in range(start, start + 64):
        path.write_bytes(
            file_bytes[:index] + bytes([file_bytes[index] ^ 1]) + file_bytes[index + 1 :]
        )
        with pytest.raises(ValueError, match="corrupted"):
            mk.load(path)


def test_save_preserves_custom_attributes_and_output_settings(model_path):
    model, X = fit_model("sampler")
    model.set_output(transform="pandas").model = "a note, not the file's model"
    mk.save(model, model_path)
    assert mk.load(model_path).model == model.model
    assert isinstance(
        mk.load(model_path).transform(make_model_input("sampler", X)), pd.DataFrame
    )


def test_encoding_is_unchanged_by_attribute_rename(monkeypatch):
    model = fit_model("lmnn")[0]
    expected = ModelEncoder().encode(model)
    model.map_ = vars(model).pop("components_")
    monkeypatch.setitem(schema.ESTIMATORS["LMNN"].attributes, "components", "map_")
    assert ModelEncoder().encode(model) == expected


def test_save_omits_or_rejects_custom_code(tmp_path):
    X, y, _ = make_blob_data(30)
    path = tmp_path / "model.mlk"
    search = mk.KernelMachineCV(
        [[Erf()]], cv=RepeatedKFold(n_repeats=1), scoring=lambda *_: 1.0
    ).fit(X, y)
    with pytest.warns(UserWarning, match="not saved"):
        mk.save(search, path)
    assert mk.load(path, [Erf]).cv_results_["params"] == search.cv_results_["params"]
    with pytest.raises(ValueError, match=r"layer_classes=\[Erf\]"):
        mk.load(path)
    with pytest.raises(TypeError, match="StandardScaler"):
        mk.save(make_pipeline(StandardScaler(), mk.KernelMachine()).fit(X, y), path)
    with pytest.raises(NotFittedError):
        mk.save(mk.KernelMachine(), path)


def test_save_preserves_existing_file_on_write_error(model_path, monkeypatch):
    def raise_disk_full_error(descriptor):
        raise OSError("No space left on device")

    original_bytes = model_path.read_bytes()
    monkeypatch.setattr("os.fsync", raise_disk_full_error)
    with pytest.raises(OSError, match="No space"):
        mk.save(fit_model("lmnn")[0], model_path)
    assert model_path.read_bytes() == original_bytes
    assert list(model_path.parent.iterdir()) == [model_path]


def test_load_detects_truncation_and_bit_flips(model_path, random):
    file_bytes = model_path.read_bytes()
    model, X = fit_model("svm")
    for length in range(0, len(file_bytes), 211):
        model_path.write_bytes(file_bytes[:length])
        with pytest.raises(ValueError, match="truncated"):
            mk.load(model_path)
    for byte_index in random.integers(len(file_bytes), size=300):
        model_path.write_bytes(
            file_bytes[:byte_index]
            + bytes([file_bytes[byte_index] ^ 0x21])
            + file_bytes[byte_index + 1 :]
        )
        try:
            loaded_model = mk.load(model_path)
        except ValueError:
            continue
        # The modified byte is unused, e.g. part of a timestamp.
        X_frame = make_model_input("svm", X)
        assert_array_equal(
            loaded_model.decision_function(X_frame), model.decision_function(X_frame)
        )


def serialize_array(array, shape=None):
    file = io.BytesIO()
    np.save(file, array)
    return (
        file.getvalue().replace(b"(3,), }" + b" " * 12, b"(9000000000000,), }")
        if shape
        else file.getvalue()
    )


@pytest.mark.parametrize(
    ("member", "modify_content", "message"),
    [
        (
            "model.json",
            lambda text: text.replace(b'"version": 3', b'"version": 4'),
            "newer.*Upgrade",
        ),
        ("model.json", lambda text: b'{"format": "other"}', "not a model saved by mlkernel"),
        (
            "model.json",
            lambda text: text.replace(b'"Scaling"', b'"Popen"'),
            "'Popen', which is unknown",
        ),
        (
            "model.json",
            lambda text: text.replace(b'"n_classes": 3', b'"n_classes": 9'),
            "do not agree",
        ),
        ("model.json", lambda text: b"[" * 100_000, "corrupted"),
        ("model.json", lambda text: text + b" " * 10**7, "oversized"),
        ("0.npy", lambda _: serialize_array(np.array([print], object)), "unsupported dtype"),
        ("0.npy", lambda _: serialize_array(np.zeros(3), shape="huge"), "oversized"),
    ],
)
def test_load_rejects_invalid_archive_members(model_path, member, modify_content, message):
    with zipfile.ZipFile(model_path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members[member] = modify_content(members[member])
    compression = zipfile.ZIP_DEFLATED if len(members[member]) > 10**6 else zipfile.ZIP_STORED
    with zipfile.ZipFile(model_path, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    with pytest.raises(ValueError, match=message):
        mk.load(model_path)


def test_load_rejects_other_file_formats(tmp_path):
    np.savez(tmp_path / "arrays.npz", np.eye(2))
    joblib.dump(fit_model("svm")[0], tmp_path / "model.joblib")
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match=rf"{path.name}.*not a saved model"):
            mk.load(path)
