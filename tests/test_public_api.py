"""The exports against docs/api.md, and the completeness of their docstrings."""

import enum
import inspect
import re
from pathlib import Path

import pytest

from docs import public_api

API_PAGE = Path(__file__).parents[1] / "docs" / "api.md"
# scikit-learn's metadata routing passes arbitrary keywords to this method.
ROUTED_METHODS = {"SVMSearchCV.fit"}

each_namespace = pytest.mark.parametrize(
    "namespace", public_api.NAMESPACES, ids=lambda namespace: namespace.__name__
)


def iterate_public_objects(namespace):
    for name, value in public_api.get_exports(namespace).items():
        yield name, value
        for member_name, member in public_api.get_members(value).items():
            yield f"{name}.{member_name}", member


def get_parameters(value):
    if public_api.is_property(value):
        return []
    if inspect.isclass(value):
        if issubclass(value, Exception | enum.Enum):
            return []
        value = value.__new__ if issubclass(value, tuple) else value.__init__
    parameters = inspect.signature(value).parameters.values()
    return [
        parameter.replace(annotation=parameter.empty)
        for parameter in parameters
        if parameter.name not in ("self", "_cls")
    ]


def format_signature(name, value):
    if public_api.is_property(value):
        return name
    # The default repr of an object contains its address.
    return name + re.sub(r"<[^<>]* at 0x\w+>", "...", str(inspect.Signature(get_parameters(value))))


def read_listed_signatures(namespace):
    heading = f"\n## `{namespace.__name__.replace('jaxkern', 'jk')}`\n"
    section = API_PAGE.read_text().partition(heading)[2].partition("\n## ")[0]
    class_name, signatures = "", set()
    for signature in re.findall(r"^ *- `([^`]+)`", section, re.MULTILINE):
        if signature.startswith("."):
            signatures.add(class_name + signature)
        else:
            class_name = signature.partition("(")[0]
            signatures.add(signature)
    return signatures


def parse_documented_names(docstring):
    """Return the names in the Parameters and Attributes sections of a NumPy-style docstring."""
    _, *sections = re.split(r"^(\w[\w ]*)\n-{3,}$", docstring, flags=re.MULTILINE)
    return {
        name.strip(" *\\")
        for title, body in zip(sections[::2], sections[1::2], strict=True)
        if title in ("Parameters", "Other Parameters", "Attributes")
        for names in re.findall(r"^[^\s:][^:\n]*", body, re.MULTILINE)
        for name in names.split(",")
    }


def get_docstring(namespace, name, value):
    """Return the docstring, which an overriding method without one inherits."""
    class_name, _, member_name = name.rpartition(".")
    if not class_name:
        return inspect.cleandoc(value.__doc__ or "")
    members = (getattr(base, member_name, None) for base in getattr(namespace, class_name).__mro__)
    return inspect.cleandoc(next((item.__doc__ for item in members if item and item.__doc__), ""))


@each_namespace
def test_api_page_lists_every_export_with_its_signature(namespace):
    expected = {format_signature(*item) for item in iterate_public_objects(namespace)}
    assert read_listed_signatures(namespace) == expected


@each_namespace
def test_public_docstrings_document_every_parameter(namespace):
    undocumented = {}
    for name, value in iterate_public_objects(namespace):
        docstring = get_docstring(namespace, name, value)
        missing = {item.name for item in get_parameters(value)} - parse_documented_names(docstring)
        if missing or not docstring:
            undocumented[name] = sorted(missing) or "no docstring"
    assert undocumented == {}


@each_namespace
def test_public_signatures_have_no_variadic_keywords(namespace):
    variadic = {
        name
        for name, value in iterate_public_objects(namespace)
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in get_parameters(value))
    }
    assert variadic - ROUTED_METHODS == set()
