"""Conversion between a model and a tree of JSON values, with arrays stored separately."""

import math
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import cache
from inspect import signature
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.pipeline import Pipeline

from .._layers import Layer
from .schema import BIT_GENERATORS, ESTIMATORS, RECORDS, SPLITTERS, UFUNCS

JsonTree = Any  # the result of `json.loads`; a file may contain anything
FORMAT_NAMES_BY_CLASS = {entry.cls: name for name, entry in (ESTIMATORS | RECORDS).items()}
# These may contain code and are not needed for prediction, so they are skipped if unsavable.
OPTIONAL_ATTRIBUTES = ("cv", "scoring", "refit", "_metadata_request")


class UnsavableError(TypeError):
    """The type of a value is not supported by the file format."""


class ModelEncoder:
    """Encodes a model as a JSON tree, and collects its arrays in `arrays`."""

    def __init__(self) -> None:
        self.arrays: list[np.ndarray] = []
        self._indices_by_id: dict[int, int] = {}  # so that a shared array is written once

    def encode(self, value: object) -> JsonTree:
        """Return the tree of a value: a JSON scalar, a list, or {kind: content}."""
        if isinstance(value, np.generic):
            value = value.item()
        match value:
            case float() if not math.isfinite(value):
                return {"float": str(value)}
            case None | bool() | int() | float() | str():
                return value
            case list() | range():
                return [self.encode(item) for item in value]
            case tuple():
                return {"tuple": self.encode(list(value))}
            case dict():
                return {"dict": [self.encode(list(item)) for item in value.items()]}
            case np.ndarray() if value.dtype == object:
                return {"objects": [value.shape, self.encode(value.ravel().tolist())]}
            case np.ndarray():
                if id(value) not in self._indices_by_id:
                    self._indices_by_id[id(value)] = len(self.arrays)
                    self.arrays.append(value)
                return {"array": self._indices_by_id[id(value)]}
            case sparse.csr_array():
                return {
                    "csr": self.encode([value.data, value.indices, value.indptr, value.shape])
                }
            case np.random.RandomState():
                state = value.get_state(legacy=False)
                if state["bit_generator"] in BIT_GENERATORS:
                    return {"random_state": self.encode(state)}
            case datetime():
                return {"datetime": value.isoformat()}
            case date():
                return {"date": value.isoformat()}
            case time():
                return {"time": value.isoformat()}
            case timedelta():
                return {"timedelta": [value.days, value.seconds, value.microseconds]}
            case Decimal():
                return {"decimal": str(value)}
            case np.ufunc() if value in UFUNCS.values():
                return {"ufunc": next(name for name in UFUNCS if UFUNCS[name] is value)}
        return self._encode_object(value)

    def _encode_object(self, value: object) -> JsonTree:
        cls = type(value)
        name = FORMAT_NAMES_BY_CLASS.get(type(value), "")
        if isinstance(value, Pipeline) and cls is Pipeline:
            return {"pipeline": self.encode(value.steps)}
        if (pandas := sys.modules.get("pandas")) and isinstance(value, pandas.Interval):
            return {"interval": self.encode([value.left, value.right, value.closed])}
        if name in ESTIMATORS:
            return self._encode_estimator(name, dict(vars(value)))
        if name in RECORDS:
            kind = "record"
            attributes = RECORDS[name].attributes
        elif cls in SPLITTERS.values():
            kind = "record"
            attributes = {key: key for key in signature(cls).parameters}
        elif isinstance(value, Layer) and is_dataclass(cls):
            kind = "layer"
            attributes = {f.name: f.name for f in fields(cls) if f.init}
        else:
            raise UnsavableError(
                f"Cannot save a {cls.__name__}. The format supports mlkernel's estimators, "
                "Pipelines of them, layers that are dataclasses, and the ufuncs of NumPy and "
                "scipy.special; for others use joblib."
            )
        state = {key: getattr(value, attribute) for key, attribute in attributes.items()}
        return {kind: [name or cls.__name__, self._encode_state(state)]}

    def _encode_estimator(self, name: str, attributes: dict[str, object]) -> JsonTree:
        entry = ESTIMATORS[name]
        fitted, parameters = (
            {
                key: attributes.pop(attribute)
                for key, attribute in names.items()
                if attribute in attributes
            }
            for names in (entry.attributes, entry.parameters)
        )
        parameters |= attributes  # those that the user has added
        return {"estimator": [name, self._encode_state(parameters), self._encode_state(fitted)]}

    def _encode_state(self, state: dict[str, object]) -> dict[str, JsonTree]:
        trees = {}
        for name, value in state.items():
            try:
                trees[name] = self.encode(value)
            except UnsavableError:
                if name not in OPTIONAL_ATTRIBUTES:
                    raise
                warnings.warn(
                    f"{name} contains code, so it is not saved. Prediction does not need it.",
                    stacklevel=2,
                )
        return trees


class ModelDecoder:
    """Decodes a JSON tree, instantiating only the schema's classes and `layer_classes`."""

    def __init__(
        self, read_array: Callable[[int], np.ndarray], layer_classes: Sequence[type]
    ) -> None:
        self.read_array = cache(read_array)
        self.layer_classes = {cls.__name__: cls for cls in layer_classes}

    def decode(self, tree: JsonTree) -> Any:
        """Return the value of a tree."""
        if isinstance(tree, list):
            return [self.decode(item) for item in tree]
        if not isinstance(tree, dict):
            return tree
        ((kind, content),) = tree.items()
        if kind in ("estimator", "record", "layer"):
            name, *parts = content
            states = [{key: self.decode(item) for key, item in part.items()} for part in parts]
            return self._build_object(kind, name, *states)
        builders: dict[str, Callable[[Any], Any]] = {
            "float": float,
            "tuple": tuple,
            "dict": dict,
            "objects": _build_object_array,
            "array": self.read_array,
            "csr": _build_csr_array,
            "random_state": _build_random_state,
            "datetime": datetime.fromisoformat,
            "date": date.fromisoformat,
            "time": time.fromisoformat,
            "timedelta": lambda parts: timedelta(*parts),
            "decimal": Decimal,
            "interval": _build_interval,
            "pipeline": Pipeline,
            "ufunc": UFUNCS.__getitem__,
        }
        return builders[kind](self.decode(content))

    def _build_object(
        self, kind: str, name: str, state: dict[str, Any], fitted: dict[str, Any] | None = None
    ) -> object:
        if kind == "layer":
            if name not in self.layer_classes:
                raise ValueError(
                    f"it uses the layer {name}. Pass its class: "
                    f"load(path, layer_classes=[{name}])."
                )
            return self.layer_classes[name](**state)
        if kind == "record" and name in SPLITTERS:
            return SPLITTERS[name](**state)
        entries = ESTIMATORS if kind == "estimator" else RECORDS
        if name not in entries:
            raise ValueError(f"it contains a {name!r}, which is unknown to this release.")
        cls, attributes, parameters = entries[name]
        if kind == "record":
            return cls(**{attributes[key]: value for key, value in state.items()})
        # Call the constructor, so that a parameter added in a later release gets its default.
        state = {parameters.get(key, key): value for key, value in state.items()}
        estimator = cls(**{name: state[name] for name in parameters.values() if name in state})
        vars(estimator).update(state)
        vars(estimator).update(
            {attributes[key]: value for key, value in (fitted or {}).items()}
        )
        return estimator


def _build_object_array(content: list[Any]) -> np.ndarray:
    shape, items = content
    return np.fromiter(items, object, len(items)).reshape(shape)


def _build_csr_array(content: list[Any]) -> sparse.csr_array:
    matrix = sparse.csr_array(tuple(content[:3]), shape=content[3])
    matrix.check_format(full_check=True)  # compiled loops do not check bounds
    return matrix


def _build_interval(content: list[Any]) -> object:
    """Return a label from `pandas.cut` or `pandas.qcut`."""
    import pandas

    *endpoints, closed = content
    types = {datetime: pandas.Timestamp, timedelta: pandas.Timedelta}
    left, right = (
        types[type(endpoint)](endpoint) if type(endpoint) in types else endpoint
        for endpoint in endpoints
    )
    return pandas.Interval(left, right, closed)


def _build_random_state(state: tuple[Any, ...] | dict[str, Any]) -> np.random.RandomState:
    """Restore either form of `RandomState.get_state`."""
    name = state["bit_generator"] if isinstance(state, dict) else state[0]
    rng = np.random.RandomState(BIT_GENERATORS[name]())
    rng.set_state(state)
    return rng
