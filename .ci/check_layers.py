"""Check that each subpackage imports only from the layers below it."""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

# From the lowest layer to the highest. Subpackages in one layer do not import each other.
LAYERS = [
    {"support"},
    {"imaging"},
    {"kernels", "linalg"},
    {"pairwise", "solvers"},
    {"models", "trees"},
    {"estimators"},
    {"vision"},
    {"storage", "plot", "timing"},
]
RANKS = {subpackage: rank for rank, layer in enumerate(LAYERS) for subpackage in layer}
# Solvers see a Gram matrix only as a linear operator.
FORBIDDEN_IMPORTS = {("solvers", "kernels")}
# Other layers may import only the names in the `__all__` of these subpackages.
ENCAPSULATED = {"pairwise"}


def find_imports(path: Path, package: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number of each import from `package`, and its dotted name below `package`."""
    directory = path.relative_to(package.parent).parent.parts
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names = [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = directory[: len(directory) - node.level + 1] if node.level else ()
            module = node.module.split(".") if node.module else []
            names = [[*base, *module, alias.name] for alias in node.names]
        else:
            continue
        yield from ((node.lineno, name[1:]) for name in names if name[0] == package.name)


def read_exports(directory: Path) -> list[str]:
    """Return the `__all__` of the subpackage in `directory`, without importing it."""
    for node in ast.parse((directory / "__init__.py").read_text()).body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
            return ast.literal_eval(node.value)
    return []


def find_violations(package: Path) -> Iterator[str]:
    """Yield a message for each import that violates a rule."""
    for path in sorted(package.rglob("*.py")):
        source = path.relative_to(package).parts[0].removesuffix(".py")
        if source == "__init__":
            continue
        if source not in RANKS:
            yield f"{path}: {source} is not in LAYERS"
            continue
        for line, name in find_imports(path, package):
            target, member = name[0] if name else "the top-level package", ".".join(name[1:])
            if target == source:
                continue
            prefix = f"{path}:{line}: {source} may not import {target}"
            if (
                RANKS.get(target, len(LAYERS)) >= RANKS[source]
                or (source, target) in FORBIDDEN_IMPORTS
            ):
                yield prefix
            elif target in ENCAPSULATED and member not in read_exports(package / target):
                yield f"{prefix}.{member or '*'}, which is not in {target}.__all__"


if __name__ == "__main__":
    sys.exit("\n".join(find_violations(Path(sys.argv[1]))) or None)
