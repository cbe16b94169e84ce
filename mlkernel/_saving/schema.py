"""The file format's schema: the names in a file, and what each stands for in the code.

The keys here are the format, and never change within a version. Their values may: to rename a
class, an attribute or a parameter, change the value, and existing files still load.
"""

from typing import NamedTuple

import numpy as np
from scipy import special
from sklearn import model_selection

from .. import _layers
from .._features.convolution import ConvolutionalArcCosine, Stage
from .._features.convolution.embedding import Embedding
from .._features.sampler import ArcCosineSampler
from .._inputs.column_subset import ColumnSubsetScaling
from .._inputs.derived import CategoryEncoding, DerivedColumns
from .._inputs.piecewise_linear import PiecewiseLinearTransform
from .._inputs.scaling import Scaling
from .._inputs.schema import DailyGrid, Schema
from .._inputs.text.dates import DateParser, DurationParser
from .._inputs.text.numbers import NumberParser
from .._inputs.text.ranks import RankParser
from .._kernels.expansion import KernelExpansion
from .._kernels.stack import Stack
from .._learning import LearnedKernelMachine
from .._learning.columns import ColumnEncoder
from .._learning.linear_model import LinearModel
from .._learning.local_models import LocalModels
from .._learning.metric import Metric
from .._learning.regions import RegionTree
from .._learning.trend import Trend
from .._machine.calibration import Calibration
from .._machine.distance_curve import DistanceCurve
from .._machine.estimator import KernelMachine
from .._machine.intervals import IntervalModel
from .._machine.link import ProbabilityLink
from .._machine.model import FittedModel
from .._machine.neighbors import NeighborIndex
from .._machine.out_of_distribution import ColumnSummary
from .._machine.posterior import Posterior
from .._machine.weighted_sum import WeightedSum
from .._mkm import LMNN, MKMClassifier
from .._mkm.energy import EnergyRule
from .._mkm.kernel_pca import KernelComponents
from .._search import KernelMachineCV
from .._solvers.coding import OneVsOne, OneVsRest

VERSION = 3


class Entry(NamedTuple):
    """A class, with its attribute or estimator parameter for each name in the file."""

    cls: type
    attributes: dict[str, str]
    parameters: dict[str, str]


def _map_names(names: str, **renamed: str) -> dict[str, str]:
    """Map each of the space-separated `names` to itself, and add `renamed`."""
    return {name: name for name in names.split()} | renamed


def _describe_record(cls: type, names: str = "", **renamed: str) -> Entry:
    """Describe a class with the attributes `names` and `renamed`."""
    return Entry(cls, _map_names(names, **renamed), {})


def _describe_estimator(
    cls: type, parameters: dict[str, str], names: str, **private: str
) -> Entry:
    """Describe an estimator whose public fitted attributes are `names` with an underscore."""
    public_names = ["n_features_in", "feature_names_in", *names.split()]
    common = {
        "schema": "_schema",
        "column_labels": "_column_labels",
        "output_config": "_sklearn_output_config",
    }
    return Entry(
        cls, {name: f"{name}_" for name in public_names} | private | common, parameters
    )


MACHINE_PARAMETERS = "layers task class_weight max_memory device n_jobs verbose random_state"
SOLVER_PARAMETERS = "depth solver scale ntk epsilon tol max_iter n_landmarks"

# Restored by setting their parameters and those of these attributes that the file has.
ESTIMATORS = {
    "ArcCosineSampler": _describe_estimator(
        ArcCosineSampler,
        _map_names("layers n_components n_jobs random_state"),
        "weights",
        degrees="_degrees",
    ),
    "ConvolutionalArcCosine": _describe_estimator(
        ConvolutionalArcCosine,
        _map_names("image_shape stages max_memory n_jobs verbose random_state"),
        "image_shape output_shape embeddings",
    ),
    "KernelMachine": _describe_estimator(
        KernelMachine,
        _map_names(f"{MACHINE_PARAMETERS} {SOLVER_PARAMETERS} C"),
        "classes class_weight support n_iter jitter log_marginal_likelihood",
        model="_model",
    ),
    "KernelMachineCV": _describe_estimator(
        KernelMachineCV,
        _map_names(f"{MACHINE_PARAMETERS} {SOLVER_PARAMETERS} Cs cv scoring refit"),
        "classes cv_results best_index best_params best_score best_estimator n_splits n_iter",
        calibration="_calibration",
        process="_process",
    ),
    "LearnedKernelMachine": _describe_estimator(
        LearnedKernelMachine,
        _map_names(f"{MACHINE_PARAMETERS} cv"),
        "classes feature_importances",
        model="_model",
        calibration="_calibration",
    ),
    "LMNN": _describe_estimator(
        LMNN,
        _map_names("n_neighbors n_components push max_iter tol n_jobs verbose"),
        "components loss n_iter",
    ),
    "MKMClassifier": _describe_estimator(
        MKMClassifier,
        _map_names("layers n_neighbors push scale n_landmarks n_jobs verbose random_state"),
        "classes features widths validation_score scaling stages metric rule",
    ),
}

# Restored by calling their constructors, which check what they are given.
RECORDS = {
    "Affine": _describe_record(_layers.Affine, "weight_variance bias_variance"),
    "ArcCosine": _describe_record(_layers.ArcCosine, "degree"),
    "BiasedThreshold": _describe_record(_layers.BiasedThreshold, "bias"),
    "Gaussian": _describe_record(_layers.Gaussian, "gamma"),
    "Normalize": _describe_record(_layers.Normalize),
    "Polynomial": _describe_record(_layers.Polynomial, "degree gamma coef0"),
    "Activation": _describe_record(_layers.Activation, "function"),
    "Erf": _describe_record(_layers.Erf),
    "Gelu": _describe_record(_layers.Gelu),
    "LeakyRelu": _describe_record(_layers.LeakyRelu, "slope"),
    "Product": _describe_record(_layers.Product, "stacks"),
    "Residual": _describe_record(_layers.Residual, "layers"),
    "Sum": _describe_record(_layers.Sum, "stacks"),
    "Image": _describe_record(_layers.Image, "shape"),
    "Convolution": _describe_record(_layers.Convolution, "size stride padding"),
    "AveragePool": _describe_record(_layers.AveragePool, "size"),
    "GlobalAveragePool": _describe_record(_layers.GlobalAveragePool),
    "Flatten": _describe_record(_layers.Flatten),
    "Model": _describe_record(
        FittedModel, "expansion coding target_shape posterior fits_float32"
    ),
    "Expansion": _describe_record(
        KernelExpansion, "scaling stack vectors coefficients intercept"
    ),
    "Schema": _describe_record(
        Schema,
        "kinds levels parsers extra_sources daily_grids unseen_fractions matches_variants",
    ),
    "DailyGrid": _describe_record(DailyGrid, "day_start time_of_day"),
    "DateParser": _describe_record(DateParser, "is_zoned day_first first_year"),
    "DurationParser": _describe_record(DurationParser),
    "NumberParser": _describe_record(
        NumberParser, "decimal_mark number_count units keeps_cell"
    ),
    "RankParser": _describe_record(RankParser, "levels"),
    "Scaling": _describe_record(
        Scaling,
        "is_sparse mean factor limits derived raw_limits",
        filled="dense_columns",
        bends="piecewise",
    ),
    "Narrowed": _describe_record(ColumnSubsetScaling, "n_features columns scaling"),
    "Bends": _describe_record(PiecewiseLinearTransform, "columns knots", heights="knot_values"),
    "Derived": _describe_record(DerivedColumns, "categories mean factor", dates="date_columns"),
    "Categories": _describe_record(
        CategoryEncoding,
        "columns is_number",
        starts="column_offsets",
        slots="indicator_indices",
    ),
    "Stack": _describe_record(Stack, "layers ntk dtype gain offset", unit="is_normalized"),
    "OneVsOne": _describe_record(OneVsOne, "n_classes"),
    "OneVsRest": _describe_record(OneVsRest, "n_classes"),
    "Posterior": _describe_record(
        Posterior,
        "ridge",
        deviation="target_std",
        partial_evidence="partial_log_likelihood",
        signal="squared_function_norm",
    ),
    "Link": _describe_record(ProbabilityLink, "knots slopes", sharpness="inverse_temperature"),
    "Intervals": _describe_record(
        IntervalModel,
        "bounds",
        below="lower_offsets",
        above="upper_offsets",
        centres="bin_centers",
        typical="bin_errors",
        sizes="error_scale_model",
    ),
    "Calibration": _describe_record(
        Calibration,
        "base class_frequencies bounds",
        curve="distance_curve",
        columns="column_summary",
    ),
    "DistanceCurve": _describe_record(DistanceCurve, "search knots values"),
    "NeighborIndex": _describe_record(NeighborIndex, "scaling stack vectors"),
    "ColumnSummary": _describe_record(
        ColumnSummary, "samples ranges margins periods", unfamiliar_codes="unknown_codes"
    ),
    "Trend": _describe_record(Trend, "columns ranges slopes"),
    "LinearModel": _describe_record(LinearModel, "scaling coefficients intercept"),
    "Blend": _describe_record(WeightedSum, "weights intercept", parts="components"),
    "Columns": _describe_record(
        ColumnEncoder,
        "scaling knots categories",
        used="used_columns",
        varying="varying_columns",
        deviations="stds",
    ),
    "Metric": _describe_record(
        Metric,
        "projection",
        columns="encoder",
        rises="warp_increments",
        absolute="absolute_weights",
        squared="squared_weights",
        differing="category_weights",
    ),
    "LocalModels": _describe_record(
        LocalModels, "metric stack vectors tree coefficients", members="region_rows"
    ),
    "Tree": _describe_record(RegionTree, "landmarks directions margins", middles="thresholds"),
    "Stage": _describe_record(Stage, "patch_size degree n_landmarks pooling"),
    "Embedding": _describe_record(
        Embedding, "stage center whitening bias landmarks projection"
    ),
    "EnergyRule": _describe_record(
        EnergyRule, "center rows margins push", bounds="class_offsets"
    ),
    "KernelComponents": _describe_record(
        KernelComponents, "layers landmarks means coefficients"
    ),
}

# The functions that an `Activation` may be saved with. They only compute.
UFUNCS = {
    f"{module.__name__}.{name}": function
    for module in (special, np)
    for name, function in vars(module).items()
    if isinstance(function, np.ufunc) and function.nin == 1
}

BIT_GENERATORS = {
    name: getattr(np.random, name)
    for name in ["MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"]
}

# scikit-learn's splitters are saved with whatever parameters their constructors have.
SPLITTERS = {
    name: getattr(model_selection, name)
    for name in [
        "GroupKFold",
        "KFold",
        "LeaveOneGroupOut",
        "LeaveOneOut",
        "PredefinedSplit",
        "ShuffleSplit",
        "StratifiedGroupKFold",
        "StratifiedKFold",
        "StratifiedShuffleSplit",
        "TimeSeriesSplit",
    ]
}
