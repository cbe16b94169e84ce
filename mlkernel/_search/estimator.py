"""`KernelMachineCV`, which selects its layers and C by cross-validation."""

import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.model_selection import check_cv
from sklearn.utils import metadata_routing

from .._inputs.checks import check_training_data, restore_state_on_error
from .._inputs.outliers import limit_outliers
from .._inputs.sources import InMemorySource, open_row_source
from .._inputs.targets import ClassWeight, Targets, encode_targets
from .._inputs.weights import normalize_weights
from .._layers import LayersLike
from .._machine.base import BaseMachine, is_classification_task
from .._machine.calibrated import CalibrationMixin
from .._machine.calibration import fit_calibration
from .._machine.estimator import KernelMachine
from .._machine.fixed import FixedKernelMixin
from .._machine.gaussian_process import GaussianProcessMixin
from .._machine.model import FittedModel
from .._machine.near_duplicates import find_duplicates
from .._machine.settings import ModelSettings
from .._runtime.runtime import Runtime
from .._utils.blas import limit_blas_threads
from .distance_context import build_distance_context
from .folds import (
    DEFAULT_FOLD_COUNT,
    Fold,
    TrainTestSplit,
    generate_default_splits,
    make_folds,
    rank_rows,
)
from .gaussian_process import fit_gaussian_process
from .grid import SearchGrid, evaluate_grid
from .plan import DEFAULT_CS, DEFAULT_LAYERS, make_search_plan
from .results import build_cv_results, find_best_index, get_metric_names, rank_losses
from .routing import is_routing_enabled, make_router, route_metadata
from .scoring import SINGLE_METRIC_NAME, ScoringContext, parse_scoring
from .selection import HeldOutPredictions, select_by_loss, select_by_score
from .successive_halving import select_candidates

FEATURE_ATTRIBUTE_NAMES = ["n_features_in_", "feature_names_in_", "_column_labels", "_schema"]


class KernelMachineCV(CalibrationMixin, FixedKernelMixin, GaussianProcessMixin, BaseMachine):
    """A `KernelMachine` that selects its layers and C, and calibrates its uncertainty.

    Given `layers`, `depth` or `Cs`, it scores them as GridSearchCV does, several times as fast.
    Otherwise it runs the *default search*, which evaluates both solvers and selects by log
    loss or squared error. Nothing is fitted on a fold's test rows.

    Parameters
    ----------
    layers : sequence of sequences of float or Layer
        The candidate stacks. The default is six, from nearly linear to narrow kernels.
    depth : sequence of int, default=None
        Evaluate each candidate at each of these depths, as defined by `KernelMachine`.
        `layers` may then also be a single stack, such as ``[2, 1]``.
    Cs : sequence of float or int, default=(1/64, 1/16, 1/4, 1, 4, 16, 64, 256)
        The candidate values of C. An integer is the number of log-spaced values from 1e-4 to
        1e4, as in LogisticRegressionCV.
    cv : int, cross-validation generator or iterable, default=None
        As in GridSearchCV. None means 5 shuffled, stratified folds that keep duplicate rows
        together and do not depend on the row order. With ``solver="ridge"`` and at most 10,000
        rows, None means leave-one-out, scored as one split.
    scoring : str, callable, list or dict, default=None
        As in GridSearchCV. None reports accuracy, or R^2 for regression. The selection then
        includes the class weights, and log loss breaks ties.
    refit : bool, str or callable, default=True
        As in GridSearchCV: with several metrics, the name of the metric used for selection.
    solver : {None, "svm", "ridge"}, default=None
        None means both in the default search, otherwise "svm", or "ridge" with `n_landmarks`.
    task, scale, ntk, class_weight, epsilon, tol, max_iter : optional
        As for `KernelMachine`.
    n_landmarks, max_memory, device, n_jobs, verbose, random_state : optional
        As for `KernelMachine`.

    Attributes
    ----------
    cv_results_ : dict
        The same columns as in GridSearchCV, with a row for each C, stack and solver. In the
        default search, "rank_test_score" ranks by the selection loss, and "dropped" marks the
        rows that were pruned on a sample of the data, whose scores are NaN.
    best_index_ : int
        The index of the selected row of `cv_results_`.
    best_params_ : dict
        Its "C" and "layers", and its "depth" and "solver" if those were searched.
    best_score_ : float
        Its mean score.
    best_estimator_ : KernelMachine
        Refitted on all rows. It makes the predictions, which are clipped to the bounds of y.
    n_splits_ : int
        The number of splits.
    n_iter_ : ndarray or int
        The iteration count of `best_estimator_`.
    classes_ : ndarray of shape (n_classes,)
        The labels with positive total weight. Classification only.
    n_features_in_ : int
        The number of features.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The feature names, if X had any.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from mlkernel import KernelMachineCV
    >>> X, y = load_wine(return_X_y=True)
    >>> search = KernelMachineCV([1], depth=range(1, 7), Cs=[1, 10], cv=5).fit(X, y)
    >>> search.best_score_ > 0.95
    True
    >>> search.predict_proba(X[:1]).round(1)
    array([[1., 0., 0.]])
    """

    # `groups` is routed to the splitter, which requests it itself.
    __metadata_request__fit = {"groups": metadata_routing.UNUSED}  # noqa: RUF012

    def __init__(
        self,
        layers: Sequence[LayersLike] = DEFAULT_LAYERS,
        *,
        depth: Sequence[int] | None = None,
        Cs: Sequence[float] | int = DEFAULT_CS,
        cv: Any = None,
        scoring: Any = None,
        refit: bool | str | Callable[[dict[str, Any]], int] = True,
        solver: str | None = None,
        task: str | None = None,
        scale: bool = True,
        ntk: bool = False,
        class_weight: ClassWeight = None,
        epsilon: float = 0.1,
        tol: float = 1e-3,
        max_iter: int | None = None,
        n_landmarks: int | None = None,
        max_memory: int | str | None = None,
        device: str = "cpu",
        n_jobs: int | None = None,
        verbose: bool = False,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.layers = layers
        self.depth = depth
        self.Cs = Cs
        self.cv = cv
        self.scoring = scoring
        self.refit = refit
        self.solver = solver
        self.task = task
        self.scale = scale
        self.ntk = ntk
        self.class_weight = class_weight
        self.epsilon = epsilon
        self.tol = tol
        self.max_iter = max_iter
        self.n_landmarks = n_landmarks
        self.max_memory = max_memory
        self.device = device
        self.n_jobs = n_jobs
        self.verbose = verbose
        self.random_state = random_state

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None, **metadata: Any
    ) -> Self:
        """Score every candidate, and refit the best on all rows.

        Parameters
        ----------
        X : {array-like, data frame, sparse matrix} of shape (n_samples, n_features)
            The training rows, as for `KernelMachine`.
        y : array-like of shape (n_samples,) or (n_samples, n_targets)
            Labels of any type, or numbers for regression.
        sample_weight : array-like of shape (n_samples,), default=None
            The weights for both fitting and scoring.
        groups : array-like of shape (n_samples,), default=None
            For a `cv` that splits by group, such as GroupKFold.
        **metadata : dict
            The metadata that the splitter or a scorer requests, if metadata routing is enabled.

        Returns
        -------
        KernelMachineCV
            This estimator.
        """
        # Collect the metadata too, because the splitter and the scorers receive it.
        row_source = open_row_source(X)
        source, (y, sample_weight, groups, *metadata_values) = row_source.load_aligned_rows(
            y=y, sample_weight=sample_weight, groups=groups, **metadata
        )
        metadata = dict(zip(metadata, metadata_values, strict=True))
        settings_by_solver, configurations, is_default = make_search_plan(
            self, self.layers, self.depth, self.Cs
        )
        shared_settings = next(iter(settings_by_solver.values()))
        scale = shared_settings.scale
        scorers = parse_scoring(self.scoring)
        self._check_refit(scorers)
        splitter_kwargs, scorer_kwargs = route_metadata(
            self, scorers, metadata | {"sample_weight": sample_weight, "groups": groups}
        )
        with (
            restore_state_on_error(self),
            self._open_runtime(self.device) as runtime,
            limit_blas_threads(),
        ):
            data = check_training_data(self, source, y, sample_weight, allow_raw=scale)
            weights = normalize_weights(data.weights) if scale else data.weights
            targets = encode_targets(data.y, weights, self.task, self.class_weight)
            targets = limit_outliers(data.X, targets) if scale else targets
            deduplicated_X, duplicate_ids = find_duplicates(data.X, targets, runtime)
            if self.cv is None and scale:  # otherwise the scores must match GridSearchCV
                data = data._replace(X=deduplicated_X)
            if not source.has_labels:  # the splitter and the scorers get the validated matrix
                source = InMemorySource(data.X)
            ranks = rank_rows(data.X, targets)
            if self._should_leave_one_out(settings_by_solver, duplicate_ids):
                folds = [Fold(targets, targets.rows, weights, duplicate_ids)]
            else:
                splits = self._make_splits(
                    source.X, data.y, targets, duplicate_ids, ranks, splitter_kwargs
                )
                folds = make_folds(splits, shared_settings, data, targets)
            scoring = None
            if scorers:
                unweighted_scorers: set[str] | None = None if is_routing_enabled() else set()
                scoring_y = y if hasattr(y, "iloc") else data.y
                scoring = ScoringContext(
                    scorers, source, scoring_y, scorer_kwargs, unweighted_scorers
                )
            feature_attributes = {
                name: vars(self)[name] for name in FEATURE_ATTRIBUTE_NAMES if name in vars(self)
            }
            parameters = self._get_machine_parameters(next(iter(settings_by_solver)))
            grid = SearchGrid(
                settings_by_solver,
                configurations,
                folds,
                data,
                targets,
                parameters,
                feature_attributes,
                scoring,
                ranks,
            )
            config_indices: Sequence[int] = range(len(configurations))
            if is_default and self.cv is None and not scorers:
                config_indices = select_candidates(grid, duplicate_ids, runtime)
            results = evaluate_grid(grid, config_indices, runtime)
            held_out = HeldOutPredictions(grid, results)
            self._set_result_attributes(grid, held_out, is_default)
            if self.refit is not False:
                machine = KernelMachine(**parameters | self.best_params_)
                self.best_estimator_ = machine._fit_checked(data, feature_attributes, runtime)
                self.n_iter_ = machine.n_iter_
                self._fit_calibration(grid, held_out, duplicate_ids, groups, runtime)
                self._process = None
                if not (targets.n_classes or machine._model.posterior):
                    self._process = fit_gaussian_process(grid, self.best_index_, runtime)
        if not all(result.converged for result in results.values()):
            warnings.warn(
                f"The solver did not converge to tol={self.tol} for some candidates. Decrease "
                f"the largest of Cs, set scale=True, or increase max_iter={self.max_iter}.",
                ConvergenceWarning,
                stacklevel=2,
            )
        return self

    def get_metadata_routing(self) -> metadata_routing.MetadataRouter:
        """Return the routing of `fit` metadata to this estimator, `cv` and the scorers."""
        return make_router(self, parse_scoring(self.scoring))

    @property
    def _model(self) -> FittedModel:  # type: ignore[override]
        return self.best_estimator_._model

    def _get_gaussian_process(self) -> FittedModel:
        return getattr(self, "_process", None) or self._model

    def _check_fitted(self) -> None:
        has_model = self.refit is not False and hasattr(self, "best_estimator_")
        if not has_model and hasattr(self, "cv_results_"):
            raise NotFittedError("With refit=False the search has no model to predict with.")
        super()._check_fitted()

    def _get_machine_parameters(self, solver: str) -> dict[str, Any]:
        shared_names = KernelMachine().get_params().keys() - {"layers", "depth", "C"}
        return {name: getattr(self, name) for name in shared_names} | {"solver": solver}

    def _should_leave_one_out(
        self, settings_by_solver: dict[str, ModelSettings], duplicate_ids: np.ndarray
    ) -> bool:
        distinct_row_count = len(np.unique(duplicate_ids))
        is_supported = all(
            settings.solver.can_leave_one_out(distinct_row_count)
            for settings in settings_by_solver.values()
        )
        return self.cv is None and distinct_row_count > 1 and is_supported

    def _make_splits(
        self,
        X: Any,
        y: np.ndarray,
        targets: Targets,
        duplicate_ids: np.ndarray,
        ranks: np.ndarray,
        metadata: dict[str, Any],
    ) -> Iterable[TrainTestSplit]:
        if self.cv is not None:
            is_classifier = is_classification_task(self)
            if is_classifier:
                y = np.unique(y, return_inverse=True)[1]
            splitter = check_cv(self.cv, y, classifier=is_classifier)
            rows = np.arange(len(y))  # indexing this converts a boolean mask to indices
            splits = splitter.split(X, y, **metadata)
            return [(rows[train], rows[test]) for train, test in splits]
        fold_count = DEFAULT_FOLD_COUNT
        if self.scoring is not None and targets.n_classes:
            # Some metrics are undefined on a fold that lacks a class.
            class_counts = np.bincount(targets.merge_duplicates(duplicate_ids)[0].values)
            fold_count = class_counts.min(initial=fold_count, where=class_counts > 1)
        return generate_default_splits(targets, duplicate_ids, ranks, fold_count)

    def _fit_calibration(
        self,
        grid: SearchGrid,
        held_out: HeldOutPredictions,
        duplicate_ids: np.ndarray,
        groups: Any,
        runtime: Runtime,
    ) -> None:
        X = grid.data.X
        configuration = grid.configurations[self.best_index_]
        distinct_targets = grid.targets.merge_duplicates(duplicate_ids)[0]
        distinct_targets = distinct_targets[grid.ranks[distinct_targets.rows].argsort()]
        solver = grid.settings_by_solver[configuration.solver].solver
        context = build_distance_context(
            X, distinct_targets, self.best_estimator_._expansion, solver, configuration.C
        )
        held_out_rows = held_out.select_distinct(self.best_index_, duplicate_ids)
        groups = None if groups is None else np.asarray(groups)
        self._calibration = fit_calibration(X, held_out_rows, context, groups, runtime)

    def _check_refit(self, metrics: Collection[str]) -> None:
        is_known = isinstance(self.refit, str) and self.refit in metrics
        if len(metrics) > 1 and not (self.refit is False or callable(self.refit) or is_known):
            raise ValueError(
                f"With several metrics, refit must name one of {list(metrics)}, or be a "
                f"callable or False; got {self.refit!r}."
            )

    def _set_result_attributes(
        self, grid: SearchGrid, held_out: HeldOutPredictions, is_default: bool
    ) -> None:
        """Set `cv_results_`, `n_splits_`, `classes_` and the attributes of the best row."""
        for name in [name for name in vars(self) if name.startswith("best_")]:
            delattr(self, name)
        parameters = [configuration.parameters for configuration in grid.configurations]
        results = held_out.results
        cv_results = self.cv_results_ = build_cv_results(results, parameters, len(grid.folds))
        self.n_splits_ = len(grid.folds)
        metrics = get_metric_names(results)
        self._set_classes(grid.targets.classes)
        self._check_refit(metrics)
        metric = metrics[0] if len(metrics) == 1 else self.refit
        if callable(self.refit):
            self.best_index_ = int(self.refit(cv_results))
        elif metric is False:
            return
        elif grid.scoring:
            self.best_index_ = find_best_index(
                cv_results, str(metric), len(grid.folds), grid.scoring.errors
            )
        elif is_default:
            self.best_index_, losses = select_by_loss(grid, held_out)
            cv_results["dropped"] = np.isinf(losses)
            cv_results[f"rank_test_{SINGLE_METRIC_NAME}"] = rank_losses(losses)
        else:
            self.best_index_ = select_by_score(grid, held_out)
        self.best_params_ = parameters[self.best_index_]
        if isinstance(metric, str):
            self.best_score_ = float(cv_results[f"mean_test_{metric}"][self.best_index_])
