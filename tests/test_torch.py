"""Test the GPU code path on torch CPU tensors, and on CUDA if it is available."""

import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import Erf, make_blob_data, make_pairs_at_angles
from scipy import sparse
from test_solver_interface import METHODS, assert_method_matches_dense_solve

import mlkernel
from mlkernel import (
    Activation,
    Affine,
    BiasedThreshold,
    Gaussian,
    Gelu,
    KernelMachine,
    KernelMachineCV,
    LeakyRelu,
    LearnedKernelMachine,
    MultilayerKernel,
    Polynomial,
    Product,
    Residual,
)
from mlkernel._backends.cpu.backend import CpuBackend
from mlkernel._runtime.runtime import open_runtime

torch = pytest.importorskip("torch")
DEVICES = ["torch", *(["cuda"] if torch.cuda.is_available() else [])]
STACKS = [
    ([0, 0, 2, 0.5, 9], False),
    ([Affine(), Residual([LeakyRelu()]), Gaussian(), Polynomial(3), 0.75], True),
    ([Erf(), 1], True),
    ([BiasedThreshold(0.5)], False),
    (
        [Residual([Gelu(), mlkernel.Erf()]), Product([[LeakyRelu()], [Activation(np.tanh)]])],
        True,
    ),
]


def make_edge_case_rows(dtype):
    X, Y = make_pairs_at_angles(np.r_[np.geomspace(1e-6, 3, 20), np.pi - 1e-7, np.pi])
    return np.vstack([X[:2], 0.8 * Y, np.zeros(5)]).astype(dtype)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("layers", "ntk"), STACKS, ids=str)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-9), ("float32", 1e-4)])
def test_device_kernel_matches_cpu(device, layers, ntk, dtype, tolerance):
    X = make_edge_case_rows(dtype)
    layers = layers[:-1] if dtype == "float32" and len(layers) > 2 else layers
    expected, K = (
        MultilayerKernel(layers, ntk, device=device_name)(X) for device_name in ("cpu", device)
    )
    assert K.dtype == dtype
    assert_array_equal(K, K.T)
    assert_allclose(K, expected, atol=tolerance * expected.max())


def test_layer_stack_compiles_to_single_graph(monkeypatch):
    """A single graph per stack allows the GPU to fuse all layers into one pass."""
    from mlkernel._backends.torch import tiles as torch_tiles

    graphs = []
    original_compile = torch.compile
    monkeypatch.setattr(
        torch,
        "compile",
        lambda f, **options: original_compile(
            f, backend=lambda g, _: graphs.append(g) or g, **options
        ),
    )
    monkeypatch.setattr(torch_tiles, "should_fuse", lambda products: True)
    X = make_edge_case_rows("float64")
    for layers, ntk in STACKS[:2]:
        expected = MultilayerKernel(layers, ntk)(X)
        assert_allclose(
            MultilayerKernel(layers, ntk, device="torch")(X),
            expected,
            atol=1e-9 * expected.max(),
        )
    assert len(graphs) == 2
    torch_tiles._compile_fused_kernel.cache_clear()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "settings",
    [
        dict(solver="svm", tol=1e-5),
        dict(solver="ridge"),
        dict(solver="ridge", max_memory="8MB", tol=1e-5),
        dict(solver="ridge", n_landmarks=300, random_state=0, tol=1e-5),
    ],
    ids=str,
)
def test_device_solvers_match_cpu(device, dtype, settings):
    X, y, _ = make_blob_data(1500, 2)
    X = X.astype(dtype)
    expected, actual = (
        KernelMachine(C=1, device=device_name, **settings).fit(X, y).decision_function(X)
        for device_name in ("cpu", device)
    )
    assert_allclose(actual, expected, atol=2e-3)


@pytest.mark.parametrize("device", DEVICES)
def test_device_uncertainty_and_search_score_match_cpu(device):
    X, labels, y = make_blob_data(300)
    machines = [
        KernelMachine(solver="ridge", task="regression", device=device_name).fit(X, y)
        for device_name in ("cpu", device)
    ]
    for option in ("return_std", "return_cov"):
        assert_allclose(
            *(machine.predict(X[:9], **{option: True})[1] for machine in machines), atol=1e-9
        )
    assert_allclose(
        *(
            KernelMachineCV([[1]], device=device_name).fit(X, labels).best_score_
            for device_name in ("cpu", device)
        )
    )


@pytest.mark.parametrize("device", DEVICES)
def test_device_learned_machine_matches_cpu(device):
    X, _, y = make_blob_data(450)
    machine = LearnedKernelMachine(task="regression")
    expected = machine.fit(X, y).predict(X)
    assert_allclose(machine.set_params(device=device).fit(X, y).predict(X), expected, atol=5e-3)


def test_fitted_model_predicts_without_torch(monkeypatch):
    X, _, y = make_blob_data(99)
    machine = KernelMachine(solver="ridge", task="regression", device="torch").fit(X, y)
    expected = machine.predict(X, return_std=True)
    pickled_model = pickle.dumps(machine)
    assert b"torch._" not in pickled_model
    monkeypatch.setattr("mlkernel._utils.extras.find_spec", lambda name: None)
    assert_allclose(
        pickle.loads(pickled_model).predict(X, return_std=True), expected, atol=1e-9
    )
    with pytest.raises(ImportError, match=r'pip install "\.\[torch\]"'):
        machine.fit(X, y)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("method", "storage_dtype"), METHODS)
def test_every_ridge_method_matches_dense_solve_on_device(device, method, storage_dtype):
    with open_runtime(device=device) as runtime:
        assert_method_matches_dense_solve(method, storage_dtype, runtime)


def test_device_rejects_unavailable_gpu_sparse_input_and_images():
    with pytest.raises(ValueError, match="'cuda:99' is unavailable"):
        KernelMachine(device="cuda:99").fit([[0], [1]], [0, 1])
    with pytest.raises(ValueError, match="dense X only"):
        MultilayerKernel(device="torch")(sparse.eye_array(2))
    with pytest.raises(ValueError, match=r"Image.* cannot run on device='torch'"):
        KernelMachine([mlkernel.Image((2,)), mlkernel.Flatten()], device="torch").fit(
            np.eye(2), [0, 1]
        )


def test_layers_run_eagerly_when_compilation_fails(monkeypatch):
    from mlkernel._backends.torch import tiles as torch_tiles

    def raise_triton_error(graph, inputs):
        raise OSError("no working Triton")

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=raise_triton_error))
    monkeypatch.setattr(
        torch_tiles, "should_fuse", lambda tile: torch_tiles.can_compile(tile.device)
    )
    X = make_edge_case_rows("float64")
    assert_allclose(MultilayerKernel(device="torch")(X), MultilayerKernel()(X), atol=1e-9)
    torch_tiles.can_compile.cache_clear()


@pytest.mark.parametrize("use_backend_setting", [False, True])
def test_fit_disables_and_restores_tf32(use_backend_setting, monkeypatch, request):
    from mlkernel._backends.torch import tiles as torch_tiles

    matmul = torch.backends.cuda.matmul
    original_compute_tile = torch_tiles.compute_kernel_values
    observed_tf32_flags = []
    setting_name, setting_value = (
        ("fp32_precision", "tf32") if use_backend_setting else ("allow_tf32", True)
    )
    if not hasattr(matmul, setting_name):
        pytest.skip(f"torch.backends.cuda.matmul has no attribute {setting_name!r}")
    request.addfinalizer(partial(torch.set_float32_matmul_precision, "highest"))
    setattr(matmul, setting_name, setting_value)
    monkeypatch.setattr(
        torch_tiles,
        "compute_kernel_values",
        lambda *a: (observed_tf32_flags.append(matmul.allow_tf32), original_compute_tile(*a))[
            1
        ],
    )
    KernelMachine(solver="ridge", device="torch").fit(*make_blob_data(50)[:2])
    assert set(observed_tf32_flags) == {False}
    assert getattr(matmul, setting_name) == setting_value


def test_gpu_free_memory_includes_unallocated_torch_cache(monkeypatch):
    cuda_stubs = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "mem_get_info": lambda device: (1e9, 8e9),
        "memory_reserved": lambda device: 4e9,
        "memory_allocated": lambda device: 1e9,
    }
    for name, stub in cuda_stubs.items():
        monkeypatch.setattr(torch.cuda, name, stub)
    assert open_runtime(device="cuda").backend.get_free_bytes() == 4e9
    for budget_bytes in (200e6, 2e9):
        runtime = open_runtime(max_memory=budget_bytes, device="cuda")
        assert (
            17 * runtime.backend.tile_size**2
            < budget_bytes - runtime.available_bytes
            < budget_bytes / 2
        )
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # simulates an old driver
    with pytest.raises(ValueError, match="can use 0 CUDA devices"):
        open_runtime(device="cuda")


def test_ridge_search_computes_gram_on_device(monkeypatch):
    cpu_row_counts = []
    compute_state = CpuBackend.compute_inner_product_state

    def record_row_count(backend, x, *arguments):
        cpu_row_counts.append(len(x))
        return compute_state(backend, x, *arguments)

    monkeypatch.setattr(CpuBackend, "compute_inner_product_state", record_row_count)
    KernelMachineCV([[1], [1, 2]], solver="ridge", device="torch").fit(*make_blob_data(300)[:2])
    assert max(cpu_row_counts) <= 64  # only the sample for gain tuning is evaluated on the CPU


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("cls", [KernelMachine, LearnedKernelMachine])
def test_device_fit_matches_cpu_on_high_cardinality_frame(cls, device):
    """The frame has enough categories that its encoding on the CPU is sparse."""
    random = np.random.default_rng(0)
    X = pd.DataFrame(
        {name: [f"x{k}" for k in random.integers(90, size=400)] for name in "abcdef"}
    )
    y = X["a"] < "x4"
    actual, expected = (
        cls(device=name).fit(X, y).decision_function(X) for name in (device, "cpu")
    )
    assert_allclose(actual, expected, atol=0.01)
