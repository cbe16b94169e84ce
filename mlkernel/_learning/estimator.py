"""The `LearnedKernelMachine` estimator."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.utils import Tags, check_random_state

from .._inputs.checks import restore_state_on_error
from .._inputs.outliers import limit_outliers, warn_of_outliers
from .._inputs.sampling import sample_training_data
from .._inputs.sources import open_row_source
from .._inputs.targets import ClassWeight, encode_targets
from .._layers import LayersLike, parse_layers
from .._layers.images import reject_image_layers
from .._machine.base import BaseMachine, is_classification_task
from .._machine.calibrated import CalibrationMixin
from .._machine.calibration import fit_calibration
from .._machine.model import FittedModel
from .._machine.settings import TASKS
from .._solvers.coding import OneVsRest
from .._utils.blas import limit_blas_threads
from .._utils.parameters import check_choice
from .fitting import fit_learned_kernel
from .validation import encode_groups, make_splits, predict_splits


class LearnedKernelMachine(CalibrationMixin, BaseMachine):
    """A kernel machine for tabular data that learns a weight and a transform for each column.

    Its first layer is a distance with a weight and a monotone warp for each column, learned by
    minimizing the leave-one-out error. Arc-cosine layers follow, and then ridge regression:
    exact for up to a few thousand rows, and by blended local models for more. It needs no
    tuning and no preprocessing.

    Parameters
    ----------
    layers : sequence of float or Layer, default=(1, 1, 1)
        The layers after the learned distance. A number means `ArcCosine` of that degree.
    task : {None, "classification", "regression"}, default=None
        None is classification, but rejects a y that appears to be continuous.
    class_weight : dict or "balanced", default=None
        Multiplies the sample weights of each class.
    cv : int, cross-validation generator or iterable, default=None
        Splits whose test rows resemble future data, such as ``TimeSeriesSplit()``. The fit is
        repeated on each, to calibrate the probabilities or the intervals. None is
        leave-one-out, which needs no further fit; with `groups`, it is ``GroupKFold(5)``.
    max_memory, device, n_jobs, verbose : optional
        As for `KernelMachine`. The distance is always learned on the CPU.
    random_state : int or RandomState, default=0
        Seeds the sampling of batches and the construction of regions.

    Attributes
    ----------
    feature_importances_ : ndarray of shape (n_features_in_,)
        The change in the outputs when a column's value is replaced by that of another row,
        as a fraction of the total over all columns.
    classes_ : ndarray of shape (n_classes,)
        The labels with positive weight. Classification only.
    n_features_in_ : int
        The number of features.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The feature names, if X had any.

    Examples
    --------
    >>> from sklearn.datasets import make_friedman1
    >>> from mlkernel import LearnedKernelMachine
    >>> X, y = make_friedman1(600, n_features=20, random_state=0)
    >>> machine = LearnedKernelMachine(task="regression").fit(X[:300], y[:300])
    >>> machine.score(X[300:], y[300:]) > 0.95
    True
    >>> sorted(machine.feature_importances_.argsort()[-5:].tolist())
    [0, 1, 2, 3, 4]
    """

    # As for GroupKFold, metadata routing passes groups by default.
    __metadata_request__fit = {"groups": True}  # noqa: RUF012

    def __init__(
        self,
        layers: LayersLike = (1, 1, 1),
        *,
        task: str | None = None,
        class_weight: ClassWeight = None,
        cv: Any = None,
        max_memory: int | str | None = None,
        device: str = "cpu",
        n_jobs: int | None = None,
        verbose: bool = False,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.layers = layers
        self.task = task
        self.class_weight = class_weight
        self.cv = cv
        self.max_memory = max_memory
        self.device = device
        self.n_jobs = n_jobs
        self.verbose = verbose
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Learn the kernel, fit the model, and calibrate it.

        Parameters
        ----------
        X : {array-like, data frame, sparse matrix} of shape (n_samples, n_features)
            The training rows. A pandas or polars frame may have text, categories, dates
            and durations, and any dense X may have missing values. A Dask array or data frame
            stays in its partitions.
        y : array-like of shape (n_samples,)
            Labels of any type, or numbers for regression.
        sample_weight : array-like of shape (n_samples,), default=None
            Relative row weights. A row of weight 0 is ignored.
        groups : array-like of shape (n_samples,), default=None
            Group labels, such as subject IDs, if new rows will come from other groups. The
            kernel is then learned and calibrated by holding out whole groups. Passed to `cv`.

        Returns
        -------
        LearnedKernelMachine
            This estimator.
        """
        check_choice(self.task, "task", TASKS)
        layers = parse_layers(self.layers)
        seed = check_random_state(self.random_state).randint(2**31 - 1)
        reject_image_layers(layers, "LearnedKernelMachine")
        rng = np.random.default_rng(seed)
        source = open_row_source(X)
        if groups is not None or self.cv is not None:  # the splitter needs every row
            source, (y, sample_weight, groups) = source.load_aligned_rows(
                y=y, sample_weight=sample_weight, groups=groups
            )
        with (
            restore_state_on_error(self),
            self._open_runtime(self.device) as runtime,
            limit_blas_threads(),
        ):
            data, distributed_dataset = sample_training_data(
                self, source, y, sample_weight, allow_raw=True, min_row_count=0
            )
            targets = encode_targets(data.y, data.weights, self.task, self.class_weight)
            targets = replace(targets, distributed_dataset=distributed_dataset)
            targets = limit_outliers(data.X, targets)
            warn_of_outliers(data.y, data.weights, targets)
            group_codes = encode_groups(groups, len(data.y))
            is_classifier = is_classification_task(self)
            splits = make_splits(self.cv, source.X, data.y, groups, is_classifier)
            learned_fit = fit_learned_kernel(data.X, targets, group_codes, layers, rng, runtime)
            self.feature_importances_ = learned_fit.measure_importances(rng)
            held_out = learned_fit.get_held_out_rows()
            if splits:
                held_out = predict_splits(targets, group_codes, splits, learned_fit, rng)
            distance_context = learned_fit.build_distance_context()
            self._calibration = fit_calibration(
                learned_fit.data.X,
                held_out,
                distance_context,
                group_codes,
                learned_fit.runtime,
                self.feature_importances_,
            )
            coding = OneVsRest(targets.n_classes) if targets.n_classes else None
            self._model = FittedModel(
                learned_fit.build_function(),
                coding,
                targets.shape,
                None,
                targets.is_float32_sufficient(),
            )
            self._set_classes(targets.classes)
        return self

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags
