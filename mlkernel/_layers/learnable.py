"""Reading and replacing the continuous parameters of a list of layers."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from .base import Layer
from .branches import BranchingLayer, Residual
from .builtin import BuiltInLayer
from .parsing import LayersLike, is_sequence


def read_parameters(layers: LayersLike) -> dict[str, float]:
    """Return the positive continuous parameters, keyed by names such as "layers[0].gamma"."""
    parameters: dict[str, float] = {}
    _rebuild_entry(layers, "layers", parameters.setdefault)
    return parameters


def replace_parameters(layers: LayersLike, values: Iterable[Any]) -> LayersLike:
    """Return a copy of `layers` with parameter `values`, in the order of `read_parameters`."""
    value_iterator = iter(values)
    return _rebuild_entry(layers, "layers", lambda name, value: next(value_iterator))  # type: ignore[no-any-return]


def _rebuild_entry(entry: Any, path: str, map_parameter: Callable[[str, float], Any]) -> Any:
    if is_sequence(entry):
        items = [
            _rebuild_entry(item, f"{path}[{index}]", map_parameter)
            for index, item in enumerate(entry)
        ]
        return tuple(items) if isinstance(entry, tuple) else items
    if not isinstance(entry, Layer):
        return entry
    new_fields = {
        name: map_parameter(f"{path}.{name}", getattr(entry, name))
        for name in _list_continuous_parameters(entry)
        if getattr(entry, name) != "scale" and getattr(entry, name) > 0  # theta is its log
    }
    if isinstance(entry, BranchingLayer):
        new_fields["stacks"] = _rebuild_entry(entry.stacks, f"{path}.stacks", map_parameter)
    if isinstance(entry, Residual):
        new_fields["layers"] = _rebuild_entry(entry.layers, f"{path}.layers", map_parameter)
    return replace(entry, **new_fields) if new_fields else entry  # type: ignore[type-var]


def _list_continuous_parameters(layer: Layer) -> list[str]:
    """Return the names of a layer's built-in learnable fields and user-defined float fields."""
    names = list(layer._continuous_parameters) if isinstance(layer, BuiltInLayer) else []
    library_class = next(
        cls for cls in type(layer).__mro__ if cls.__module__.startswith(__package__)
    )
    library_fields = getattr(library_class, "__dataclass_fields__", ())
    declared_fields = getattr(layer, "__dataclass_fields__", {})
    user_fields = [
        name
        for name, field in declared_fields.items()
        if name not in library_fields and field.init
    ]
    return names + [name for name in user_fields if isinstance(getattr(layer, name), float)]
