"""Importing a package's names on first use. scikit-learn alone takes a second to import."""

import importlib
from collections.abc import Callable, Mapping


def create_lazy_getattr(
    package: str, names_by_module: Mapping[str, str]
) -> Callable[[str], object]:
    """Return the module-level `__getattr__` for `package`.

    `names_by_module` maps a submodule to its exported names, separated by spaces. A name equal to
    that of the submodule exports the submodule itself.
    """
    modules = {name: module for module, names in names_by_module.items() for name in names.split()}

    def import_attribute(name: str) -> object:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module = importlib.import_module(f"{package}.{modules[name]}")
        return module if name == modules[name] else getattr(module, name)

    return import_attribute
