"""Compatibility with SVC, SVR and KernelRidge, which serve as the test oracles."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import make_blob_data, make_sales_table
from scipy import sparse
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, SVR, OneClassSVM

import mlkernel
from mlkernel import (
    Affine,
    Gaussian,
    KernelMachine,
    KernelMachineCV,
    MultilayerKernel,
    Normalize,
)
from mlkernel.__main__ import main


@pytest.mark.parametrize("n_classes", [0, 2, 4])
def test_svm_fitted_attributes_match_svc_and_svr(n_classes):
    X, labels, values = make_blob_data(120, n_classes or 2)
    X = X + np.arange(6)
    y = labels if n_classes else values
    settings = dict(C=3, tol=1e-8, max_iter=-1) | (
        {"class_weight": {1: 2}} if n_classes else {}
    )
    expected = (SVC if n_classes else SVR)(gamma="scale", **settings).fit(X, y)
    task = None if n_classes else "regression"
    actual = KernelMachine([Gaussian("scale")], scale=False, task=task, **settings).fit(X, y)
    names = ["support_", "support_vectors_", "n_support_", "dual_coef_", "intercept_"]
    for name in names + ["class_weight_"] * bool(n_classes):
        assert_allclose(getattr(actual, name), getattr(expected, name), atol=2e-3, strict=False)
        assert getattr(actual, name).shape == getattr(expected, name).shape


@pytest.mark.parametrize("shape", [(), (1,), (2,)])
def test_ridge_coefficients_match_kernel_ridge(shape, random):
    X = make_blob_data(50)[0]
    y = random.normal(size=(50, *shape))
    actual = KernelMachine(solver="ridge", task="regression", scale=False).fit(X, y)
    expected = KernelRidge(alpha=0.1, kernel="precomputed").fit(
        MultilayerKernel()(X), y - y.mean(axis=0)
    )
    assert_allclose(actual.dual_coef_, expected.dual_coef_, atol=1e-8, strict=True)
    assert_allclose(actual.intercept_, y.mean(axis=0), strict=True)


def make_badly_scaled_data():
    X, y, _ = make_blob_data(90, 2)
    X[:, 1] = np.exp(4 * X[:, 1])
    X[:, 2] = 7
    X[:, 3] *= X[:, 3] > 1
    X[:, 4] += 100
    return X, y


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array, pd.DataFrame])
@pytest.mark.parametrize("solver", ["svm", "ridge"])
@pytest.mark.parametrize("scale", [True, False])
@pytest.mark.filterwarnings("error")
def test_fitted_attributes_reproduce_decision_function(scale, solver, convert):
    rows, y = make_badly_scaled_data() if scale else make_blob_data(90, 2)[:2]
    X = convert(rows).add_prefix("x") if convert is pd.DataFrame else convert(rows)
    machine = KernelMachine(solver=solver, scale=scale).fit(X, y)
    vectors = machine.support_vectors_
    assert sparse.issparse(vectors) == sparse.issparse(X)
    assert_allclose(sparse.csr_array(vectors).toarray(), rows[machine.support_], atol=1e-9)
    decision = machine.kernel_(X, vectors) @ machine.dual_coef_.T + machine.intercept_
    assert_allclose(decision.ravel(), machine.decision_function(X), atol=1e-7)
    if not scale:
        assert_allclose(machine.kernel_(X), MultilayerKernel()(X))


def test_support_indices_reproduce_predictions_on_mixed_frame():
    X, y = make_sales_table(200)
    machine = KernelMachine(task="regression").fit(X, y)
    with pytest.raises(AttributeError, match="Take the rows support_ of X"):
        _ = machine.support_vectors_
    K = machine.kernel_(X, X.iloc[machine.support_])
    assert_allclose(K @ machine.dual_coef_[0] + machine.intercept_, machine.predict(X))


def test_unfitted_machine_has_no_fitted_attributes():
    for name in ("kernel_", "support_vectors_", "dual_coef_", "intercept_", "n_support_"):
        assert not hasattr(KernelMachine(), name)


def test_search_computes_gamma_scale_per_fold():
    X, _, y = make_blob_data(60)
    settings = dict(task="regression", scale=False, solver="ridge")
    X[:20] *= 3
    actual = KernelMachineCV([[Gaussian("scale")]], Cs=3, cv=3, **settings).fit(X, y)
    machine = KernelMachine([Gaussian("scale")], **settings)
    expected = GridSearchCV(machine, {"C": [1e-4, 1, 1e4]}, cv=3).fit(X, y)
    for column in ("param_C", "mean_test_score"):
        assert_allclose(
            *(np.array(search.cv_results_[column], float) for search in (actual, expected))
        )


def test_gamma_scale_requires_first_layer_of_estimator():
    X, y, _ = make_blob_data(40)
    decisions = [
        KernelMachine([Gaussian(g)]).fit(X, y).decision_function(X) for g in ("scale", 1)
    ]
    assert_array_equal(*decisions)
    for call in (
        MultilayerKernel([Gaussian("scale")]),
        KernelMachine([1, Gaussian("scale")]).fit,
    ):
        with pytest.raises(ValueError, match="must be the first layer"):
            call(X, y if hasattr(call, "__self__") else None)


def test_multilabel_targets_require_one_vs_rest_classifier():
    X = make_blob_data(80)[0]
    y = (X[:, :3] > 0).astype(int)
    for convert in (np.asarray, sparse.csr_array):
        with pytest.raises(ValueError, match="OneVsRestClassifier"):
            KernelMachine().fit(X, convert(y))
    assert OneVsRestClassifier(KernelMachine()).fit(X, y).score(X, y) > 0.9


def test_predict_proba_error_suggests_kernel_machine_cv():
    X, y, _ = make_blob_data(40)
    with pytest.raises(AttributeError, match=r"KernelMachineCV\(\[layers\], Cs=\[C\]\)"):
        KernelMachine().fit(X, y).predict_proba(X)


def test_cli_version_flag_prints_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"mlkernel {mlkernel.__version__}\n"


@pytest.mark.parametrize("n_features", [2, 30])
def test_one_class_svm_with_documented_stack_ranks_anomalies(n_features, random):
    X = random.normal(size=(400, n_features))
    X[-40:] *= 5
    kernel = MultilayerKernel([Affine(1 / n_features, 1), 1, 2, 1, Normalize()])
    detector = make_pipeline(StandardScaler(), OneClassSVM(kernel=kernel, nu=0.2)).fit(X[:300])
    assert roc_auc_score(np.arange(100) < 60, detector.decision_function(X[300:])) > 0.9
