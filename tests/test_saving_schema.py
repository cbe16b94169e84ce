"""Test that renaming an estimator parameter cannot silently change a loaded model."""

from inspect import signature

import pytest

from mlkernel import LMNN, load, save
from mlkernel._saving import schema, tree


class RenamedLMNN(LMNN):
    def __init__(self, neighbor_count=3):
        self.neighbor_count = neighbor_count


@pytest.mark.parametrize("name", schema.ESTIMATORS)
def test_schema_lists_every_constructor_parameter(name):
    entry = schema.ESTIMATORS[name]
    assert sorted(entry.parameters.values()) == sorted(signature(entry.cls).parameters)


def test_load_maps_renamed_parameter_and_rejects_unmapped_one(tmp_path, monkeypatch):
    path = tmp_path / "model.mlk"
    save(LMNN(n_neighbors=1).fit([[0.0], [1], [2], [3]], [0, 0, 1, 1]), path)
    entry = schema.ESTIMATORS["LMNN"]._replace(cls=RenamedLMNN)
    monkeypatch.setitem(schema.ESTIMATORS, "LMNN", entry)
    with pytest.raises(ValueError, match="n_neighbors"):
        load(path)

    entry = entry._replace(parameters={"n_neighbors": "neighbor_count"})
    monkeypatch.setitem(schema.ESTIMATORS, "LMNN", entry)
    monkeypatch.setitem(tree.FORMAT_NAMES_BY_CLASS, RenamedLMNN, "LMNN")
    model = load(path)
    assert model.neighbor_count == 1
    _, parameters, _ = tree.ModelEncoder().encode(model)["estimator"]
    assert parameters["n_neighbors"] == 1
    assert "neighbor_count" not in parameters
