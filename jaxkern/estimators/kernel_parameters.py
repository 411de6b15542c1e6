"""Kernels as scikit-learn parameters: kernel names, and nested names such as `parts__0__gamma`."""

import copy
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxkern import kernels
from jaxkern.support.padding import ceil_divide

_KERNELS_BY_NAME = {
    "rbf": (kernels.RBF, ["gamma"]),
    "linear": (kernels.Linear, []),
    "poly": (kernels.Polynomial, ["degree", "gamma", "coef0"]),
    "polynomial": (kernels.Polynomial, ["degree", "gamma", "coef0"]),
    "sigmoid": (kernels.Sigmoid, ["gamma", "coef0"]),
    "laplacian": (kernels.Laplacian, ["gamma"]),
    "chi2": (kernels.Chi2, ["gamma"]),
    "cosine": (kernels.Cosine, []),
}
_VARIANCE_CHUNK_SIZE = 2**17


def create_named_kernel(name: object, parameters: dict[str, Any], x: np.ndarray) -> kernels.Kernel:
    """Return the kernel with scikit-learn's `name` for the training points `x`.

    Entries of `parameters` that this kernel does not have are ignored.
    """
    if not isinstance(name, str) or name not in _KERNELS_BY_NAME:
        raise ValueError(
            f"kernel must be one of {[*_KERNELS_BY_NAME, 'precomputed']}, a "
            f"jaxkern.kernels.Kernel or a callable, got {name!r}."
        )
    kernel_class, field_names = _KERNELS_BY_NAME[name]
    fields = {field: parameters[field] for field in field_names if field in parameters}
    if isinstance(fields.get("gamma"), str):
        fields["gamma"] = _resolve_gamma(fields["gamma"], x)
    return kernel_class(**fields)


def iterate_parameters(node: object) -> Iterator[tuple[str, object]]:
    """Yield the nested name and the value of each field of a kernel and of its inner kernels."""
    for name, value in _get_children(node).items():
        yield name, value.item() if isinstance(value, np.ndarray) and not value.ndim else value
        yield from ((f"{name}__{path}", leaf) for path, leaf in iterate_parameters(value))


def replace_parameter(node: Any, path: str, value: object) -> Any:
    """Return a validated copy of a kernel in which the nested parameter `path` has `value`."""
    name, _, inner_path = path.partition("__")
    children = _get_children(node)
    if name not in children:
        raise ValueError(f"Invalid parameter {name!r} for {node!r}. Valid: {list(children)}.")
    value = replace_parameter(children[name], inner_path, value) if inner_path else value
    if isinstance(node, tuple):
        return tuple((children | {name: value}).values())
    # The parameters of a kernel's constructor may differ from its fields, so it is bypassed.
    converter = node.__dataclass_fields__[name].metadata.get("converter")
    updated = copy.copy(node)
    object.__setattr__(updated, name, converter(value) if converter else value)
    for base_class in type(node).__mro__:
        vars(base_class).get("__check_init__", lambda _: None)(updated)
    return updated


def _get_children(node: object) -> dict[str, object]:
    if isinstance(node, tuple) and all(isinstance(part, kernels.Kernel) for part in node):
        return {str(index): part for index, part in enumerate(node)}
    if isinstance(node, kernels.Kernel):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    return {}


def _resolve_gamma(gamma: str, x: np.ndarray) -> float:
    if gamma not in ("scale", "auto"):
        raise ValueError(f"gamma must be 'scale', 'auto' or a positive number, got {gamma!r}.")
    if gamma == "auto":
        return 1 / x.shape[1]
    # Each chunk fits in the CPU cache. Subtracting one entry prevents cancellation by an offset.
    step, total, square_total = ceil_divide(_VARIANCE_CHUNK_SIZE, x.shape[1]), 0.0, 0.0
    for start in range(0, len(x), step):
        chunk = np.subtract(x[start : start + step], x[0, 0], dtype=np.float64).ravel("K")
        total, square_total = total + chunk.sum(), square_total + np.einsum("i,i", chunk, chunk)
    variance = square_total / x.size - (total / x.size) ** 2
    return 1 / (x.shape[1] * variance) if variance > 0 else 1.0
