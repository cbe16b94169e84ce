"""The experiments of each table, and their published test errors in percent."""

from typing import NamedTuple

from .._features.convolution import Stage
from .._layers import Gaussian
from ._methods import MKM, NNGP, Convolutional, ExperimentMethod, GaussianSVM
from ._svms import ArcCosineSVM

PublishedErrors = dict[int, tuple[float | None, ...]]  # degree -> errors at depth 1, 2, ...


class ExperimentCell(NamedTuple):
    """One method on one data set: on all its training rows, or on class-balanced subsets."""

    dataset_name: str
    model: str
    method: ExperimentMethod | ArcCosineSVM
    published_error: float | None = None
    degree: int | None = None
    depth: int | None = None
    subset_size: int | None = None
    n_subsets: int = 1


class ExperimentTable(NamedTuple):
    """Cells, grouped by data set, and the source of their published errors."""

    cells: list[ExperimentCell]
    attribution: str


_VINCENT_CITATION = "Table 1 of Vincent et al. (2008)"
_CHO_AND_SAUL_ATTRIBUTION = (
    "Published errors are read off the bar charts of Cho and Saul (2009), to about "
    f"0.05 to 0.15; that of SVM-RBF is from {_VINCENT_CITATION}."
)
_PUBLISHED_SVM_RBF = {
    "convex": 19.13,
    "rectangles": 2.15,
    "rectangles-image": 24.04,
    "mnist-back-rand": 14.58,
    "mnist-back-image": 22.61,
}

_WIDE_PATCH_STAGES = Stage(5, n_landmarks=32), Stage(3, n_landmarks=128)
_NARROW_PATCH_STAGES = Stage(3, n_landmarks=32), Stage(3, n_landmarks=128)
_SHAPE_METHOD = Convolutional(
    (Stage(3, n_landmarks=32), Stage(3, n_landmarks=512, pooling=6)), (1,), C=100
)
_TEXTURE_METHOD = Convolutional(
    (Stage(3, n_landmarks=32), Stage(3, n_landmarks=512, pooling=4)), solver="ridge"
)
_MNIST_BACKGROUND_METHOD = Convolutional(_WIDE_PATCH_STAGES, solver="ridge")
_MNIST_METHOD = Convolutional(_WIDE_PATCH_STAGES, solver="ridge", C=100, n_landmarks=8000)
_FASHION_MNIST_METHOD = Convolutional(_NARROW_PATCH_STAGES)


def _make_baseline_cell(dataset_name: str) -> ExperimentCell:
    published_error = _PUBLISHED_SVM_RBF.get(dataset_name)
    return ExperimentCell(dataset_name, "SVM-RBF", GaussianSVM(), published_error)


def _make_svm_table(
    dataset_name: str,
    published_errors: PublishedErrors,
    attribution: str = _CHO_AND_SAUL_ATTRIBUTION,
) -> ExperimentTable:
    cells = [
        ExperimentCell(
            dataset_name, "SVM-arccos", ArcCosineSVM(degree, depth), error, degree, depth
        )
        for degree, errors_by_depth in published_errors.items()
        for depth, error in enumerate(errors_by_depth, 1)
    ]
    return ExperimentTable([_make_baseline_cell(dataset_name), *cells], attribution)


def _make_mkm_table(
    dataset_name: str,
    zero_depth_error: float,
    published_errors: PublishedErrors,
    gaussian_errors: tuple[float, ...],
) -> ExperimentTable:
    cells = [
        _make_baseline_cell(dataset_name),
        ExperimentCell(dataset_name, "MKM", MKM(()), zero_depth_error, depth=0),
    ]
    cells += [
        ExperimentCell(dataset_name, "MKM", MKM((degree,) * depth), error, degree, depth)
        for degree, errors_by_depth in published_errors.items()
        for depth, error in enumerate(errors_by_depth, 1)
    ]
    # With scale=True, one gamma is appropriate for the input of every layer.
    for depth, error in enumerate(gaussian_errors, 1):
        method = MKM((Gaussian(0.25),) * depth, scale=True)
        cells.append(ExperimentCell(dataset_name, "MKM-RBF", method, error, depth=depth))
    return ExperimentTable(cells, _CHO_AND_SAUL_ATTRIBUTION)


def _make_nngp_cells(
    subset_size: int, n_subsets: int, nngp: NNGP, published_error: float
) -> list[ExperimentCell]:
    cells = (
        _make_baseline_cell("mnist"),
        ExperimentCell("mnist", "NNGP", nngp, published_error, 1, nngp.depth),
    )
    return [cell._replace(subset_size=subset_size, n_subsets=n_subsets) for cell in cells]


def _make_convolutional_cells(
    dataset_name: str, method: ExperimentMethod, published_error: float | None
) -> list[ExperimentCell]:
    return [
        _make_baseline_cell(dataset_name),
        ExperimentCell(dataset_name, "convolutional", method, published_error),
    ]


EXPERIMENT_TABLES = {
    "convex": _make_svm_table(
        "convex",
        {
            0: (20.10, 19.43, 19.24, 19.1, 19.1, 19.1),
            1: (20.55, 18.53, 18.16, 17.82, 17.63, 17.45),
            2: (19.76, 18.53, 18.31, 17.49, 17.29, 17.16),
        },
    ),
    "rectangles": _make_svm_table(
        "rectangles",
        dict.fromkeys(range(3), (None,) * 6),
        f"The published error of SVM-RBF is from {_VINCENT_CITATION}.",
    ),
    "rectangles-image": _make_svm_table(
        "rectangles-image",
        {
            0: (22.70, 22.5, 22.5, 22.5, 22.41, 22.38),
            1: (24.20, 24.05, 23.70, 23.94, 23.23, 23.12),
            2: (24.73, 24.20, 25.68, 25.26, 25.02, 24.76),
        },
    ),
    "mnist-back-rand": _make_mkm_table(
        "mnist-back-rand",
        8.24,
        {
            0: (6.99, 6.7, 6.56, 6.49, 6.56),
            1: (6.53, 6.34, 6.39, 6.7, 6.78),
            2: (7.49, 7.39),
        },
        gaussian_errors=(6.56, 6.7),
    ),
    "mnist-back-image": _make_mkm_table(
        "mnist-back-image",
        24.7,
        {
            0: (18.7, 18.5, 18.5, 18.8, 19.1),
            1: (22.5, 21.9, 22.2, 22.2, 22.6),
            2: (24.1, 29.9),
        },
        gaussian_errors=(28.1, 27.1),
    ),
    "nngp-mnist": ExperimentTable(
        [
            *_make_nngp_cells(1_000, 5, NNGP(20, 1.45, 0.28), 7.21),
            *_make_nngp_cells(10_000, 3, NNGP(7, 0.61, 0.07), 2.35),
            *_make_nngp_cells(50_000, 1, NNGP(1, 0.10, 0.48), 1.25),
        ],
        "The NNGP's settings and published errors are from Lee et al. (2018).",
    ),
    "convolutional": ExperimentTable(
        [
            *_make_convolutional_cells("convex", _SHAPE_METHOD, 17.16),
            *_make_convolutional_cells("rectangles", _SHAPE_METHOD, 2.15),
            *_make_convolutional_cells("rectangles-image", _TEXTURE_METHOD, 22.38),
            *_make_convolutional_cells("mnist-back-image", _MNIST_BACKGROUND_METHOD, 18.5),
            *_make_convolutional_cells("mnist-back-rand", _MNIST_BACKGROUND_METHOD, 6.34),
            *_make_convolutional_cells("mnist", _MNIST_METHOD, 1.25),
            *_make_convolutional_cells("fashion-mnist", _FASHION_MNIST_METHOD, None),
        ],
        "The convolutional model is mlkernel's. It is compared with the lowest published error "
        "in the other tables, of kernels that ignore the layout of the pixels: read "
        "off the bar charts of Cho and Saul (2009), from Lee et al. (2018) for MNIST, "
        f"and from {_VINCENT_CITATION} for rectangles and for SVM-RBF.",
    ),
}
