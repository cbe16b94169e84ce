"""Routing of `fit` metadata to the splitter and the scorers, as in GridSearchCV."""

from typing import Any

import numpy as np
from sklearn import get_config
from sklearn.base import BaseEstimator
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, process_routing

from .scoring import Scorer

Metadata = dict[str, Any]


def is_routing_enabled() -> bool:
    """Return True if scikit-learn's metadata routing is enabled."""
    return bool(get_config()["enable_metadata_routing"])


def make_router(search: BaseEstimator, scorers: dict[str, Scorer]) -> MetadataRouter:
    """Return the metadata router for `search`, its splitter and `scorers`."""
    router = MetadataRouter(type(search).__name__).add_self_request(search)
    router.add(
        splitter=search.cv, method_mapping=MethodMapping().add(caller="fit", callee="split")
    )
    score_mapping = MethodMapping().add(caller="fit", callee="score")
    for name, scorer in scorers.items():
        router.add(**{f"scorer_{name}": scorer}, method_mapping=score_mapping)
    return router


def route_metadata(
    search: BaseEstimator, scorers: dict[str, Scorer], metadata: Metadata
) -> tuple[Metadata, dict[str, Metadata]]:
    """Return the keyword arguments of the splitter, and of each scorer."""
    metadata = {name: value for name, value in metadata.items() if value is not None}
    if "groups" in metadata and not hasattr(search.cv, "split"):
        raise ValueError(
            f"cv={search.cv!r} would ignore groups, and leak them between folds. Pass a "
            "splitter such as cv=GroupKFold()."
        )
    if is_routing_enabled():
        routed_params = process_routing(search, "fit", **metadata)
        return routed_params.splitter.split, {
            name: routed_params[f"scorer_{name}"].score for name in scorers
        }
    groups = metadata.pop("groups", None)
    weights = metadata.pop("sample_weight", None)
    if metadata:
        raise TypeError(
            f"fit accepts {', '.join(metadata)} only with "
            "sklearn.set_config(enable_metadata_routing=True)."
        )
    is_per_row = not (weights is None or np.isscalar(weights))
    scorer_kwargs = {"sample_weight": np.asarray(weights)} if is_per_row else {}
    return {"groups": groups}, dict.fromkeys(scorers, scorer_kwargs)
