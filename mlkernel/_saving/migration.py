"""Rewriting the tree of an earlier format version as the current one, before it is decoded."""

from collections.abc import Callable

from .tree import JsonTree

# Version 1 kept these among an estimator's parameters, under their names in the code.
VERSION_1_ATTRIBUTES = """
    _calibration _degrees _model best_estimator_ best_index_ best_params_ best_score_ classes_
    components_ cv_results_ embeddings_ feature_names_in_ features_ image_shape_ jitter_
    log_marginal_likelihood_ loss_ metric_ n_features_in_ n_iter_ n_splits_ output_shape_ rule_
    scaling_ stages_ support_ validation_score_ weights_ widths_
"""
VERSION_1_NAMES = {name: name.strip("_") for name in VERSION_1_ATTRIBUTES.split()}
VERSION_1_NAMES["_sklearn_output_config"] = "output_config"


# Takes an object's kind, its name and its migrated dictionaries, and returns its new tree.
MigrationStep = Callable[..., JsonTree]


def migrate_tree(tree: JsonTree, version: int) -> JsonTree:
    """Return the current tree of a model that was saved in this `version`."""
    steps: list[MigrationStep] = [_upgrade_version_1, _upgrade_version_2]
    for step in steps[version - 1 :]:
        tree = _apply_step(step, tree)
    return tree


def _apply_step(step: MigrationStep, tree: JsonTree) -> JsonTree:
    if isinstance(tree, list):
        return [_apply_step(step, item) for item in tree]
    if not isinstance(tree, dict):
        return tree
    ((kind, content),) = tree.items()
    if kind not in ("estimator", "record", "layer"):
        return {kind: _apply_step(step, content)}
    name, *parts = content
    states = [{key: _apply_step(step, item) for key, item in part.items()} for part in parts]
    return step(kind, name, *states)


def _upgrade_version_2(kind: str, name: str, *states: dict[str, JsonTree]) -> JsonTree:
    """Wrap the calibration with no adjustments, and keep matching categories exactly."""
    if kind == "estimator" and "calibration" in (fitted := states[1]):
        fitted["calibration"] = {"record": ["Calibration", {"base": fitted["calibration"]}]}
    elif (kind, name) == ("record", "Schema"):
        states[0]["matches_variants"] = False
    return {kind: [name, *states]}


def _upgrade_version_1(kind: str, name: str, state: dict[str, JsonTree]) -> JsonTree:
    if kind == "estimator":
        fitted = {new: state.pop(old) for old, new in VERSION_1_NAMES.items() if old in state}
        if "calibration" in fitted:
            fitted["calibration"] = _build_calibration(fitted["calibration"])
        return {kind: [name, state, fitted]}
    if (kind, name) == ("record", "Model"):
        coding = {"svm": "OneVsOne", "ridge": "OneVsRest"}[state.pop("solver")]
        n_classes = state.pop("n_classes")
        state["coding"] = {"record": [coding, {"n_classes": n_classes}]} if n_classes else None
    elif (kind, name) == ("record", "Posterior"):
        state["ridge"] = state.pop("noise")
    return {kind: [name, state]}


def _build_calibration(old: JsonTree) -> JsonTree:
    """Return the record for an array of half-widths, or for one sharpness."""
    if isinstance(old, dict):
        return {"record": ["Intervals", {"below": old, "above": old}]}
    return {"record": ["Link", {"sharpness": old}]}
