"""A failure here means that a stored name has changed: see the top of schema.toml."""

import dataclasses
import inspect

import pytest
from sklearn.base import BaseEstimator

import jaxkern as jk
from jaxkern.storage import migration, registry
from jaxkern.support.pickling import set_state
from tests.model_files import REFERENCE_DIRECTORY, create_recipes

SCHEMA = registry.get_schema()
OWN_TAGS = [tag for tag, entry in SCHEMA.items() if entry.location.startswith("jaxkern")]


def list_public_subclasses(base):
    modules = jk, jk.kernels, jk.trees, jk.vision
    exports = [getattr(module, name) for module in modules for name in module.__all__]
    return [cls for cls in exports if isinstance(cls, type) and issubclass(cls, base)]


def list_field_names(cls):
    if not isinstance(cls, type):
        return None
    if cls is jk.kernels.Function:
        return ["function"]
    if dataclasses.is_dataclass(cls):
        return sorted(field.name for field in dataclasses.fields(cls))
    return sorted(inspect.signature(cls).parameters)


def test_schema_locations_resolve_to_unique_objects():
    assert {tag: registry.find_tag(registry.resolve_tag(tag)) for tag in SCHEMA} == {
        tag: tag for tag in SCHEMA
    }


def test_schema_fields_match_class_definitions():
    actual = {tag: list_field_names(registry.resolve_tag(tag)) for tag in OWN_TAGS}
    assert actual == {tag: SCHEMA[tag].fields and sorted(SCHEMA[tag].fields) for tag in OWN_TAGS}


def test_schema_classes_have_versioned_pickling():
    classes = [registry.resolve_tag(tag) for tag in OWN_TAGS if SCHEMA[tag].fields is not None]
    assert [cls for cls in classes if getattr(cls, "__setstate__", None) is not set_state] == []


def test_schema_contains_public_estimators_and_kernels():
    estimators = list_public_subclasses(BaseEstimator)
    kernels = [
        cls for cls in list_public_subclasses(jk.kernels.Kernel) if not inspect.isabstract(cls)
    ]
    assert [cls for cls in estimators + kernels if not registry.find_tag(cls)] == []
    assert {cls.__name__ for cls in estimators} <= create_recipes().keys()
    assert create_recipes().keys() <= {path.stem for path in REFERENCE_DIRECTORY.glob("*.npz")}


@pytest.mark.usefixtures("quick_compiler")
@pytest.mark.parametrize(
    "tag",
    [
        pytest.param(tag, marks=() if tag in ("SVC", "KernelRidge") else pytest.mark.slow)
        for tag in OWN_TAGS
        if SCHEMA[tag].fitted
    ],
)
def test_schema_attributes_match_fitted_estimator(tag):
    create_model, _ = create_recipes()[tag]
    entry = SCHEMA[tag]
    actual = registry.get_fields(create_model()).keys() - set(entry.optional)
    assert actual == {*entry.fields, *entry.fitted}


def test_version_1_table_targets_declared_names():
    for tag, entry in migration.get_version_1_table().items():
        declared = {*(SCHEMA[tag].fields or ()), *SCHEMA[tag].fitted, *SCHEMA[tag].optional}
        assert set((entry.renamed or {}).values()) <= declared, tag


def test_reference_files_contain_every_tag(monkeypatch):
    resolved_tags, resolve_tag = set(), registry.resolve_tag
    monkeypatch.setattr(
        registry, "resolve_tag", lambda tag: resolved_tags.add(tag) or resolve_tag(tag)
    )
    for path in [*REFERENCE_DIRECTORY.glob("*.npz"), *REFERENCE_DIRECTORY.glob("pickles/*")]:
        jk.load(path, allow_pickle=True)
    assert set(OWN_TAGS) - resolved_tags == set()
