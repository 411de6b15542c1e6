"""Declaring, validating and casting the real hyperparameters of a kernel."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from types import ModuleType
from typing import Any, Literal, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxkern.support.callables import create_uncached_view
from jaxkern.support.tracers import contains_tracer
from jaxkern.support.typing import DTypeLike, Tree

Real: TypeAlias = Any
"""A hyperparameter field: passed as a number or a sequence, and stored as an array."""

Sign = Literal["positive", "non-negative", "any"]


@dataclasses.dataclass(frozen=True)
class HyperparameterSpec:
    """The constraints on a hyperparameter. See `hyperparameter`."""

    sign: Sign
    per_feature: bool
    weight_power: int | None
    optional: bool


def hyperparameter(
    default: object = dataclasses.MISSING,
    *,
    sign: Sign = "positive",
    per_feature: bool = False,
    weight_power: int | None = None,
) -> Real:
    """Declare a field of a kernel as a real, differentiable hyperparameter.

    The value is stored as a NumPy float64 array, and cast to the dtype of the data on use.

    Parameters
    ----------
    default : float or None, optional
        The default value. If it is omitted, the field is required. With a `weight_power`, None
        means `1 / n_features`.
    sign : {"positive", "non-negative", "any"}, default="positive"
        The allowed values, which are checked whenever they are concrete.
    per_feature : bool, default=False
        Whether the value may be an array of shape (n_features,).
    weight_power : int, optional
        For a `ProfileKernel`: allows an array of shape (n_features,). Feature `f` then has the
        weight `value[f] ** weight_power`, and `profile` sees the value 1.

    Returns
    -------
    dataclasses.Field
        The field, to be assigned in the class body, as in `gamma: float = hyperparameter(1.0)`.
    """
    per_feature = per_feature or weight_power is not None
    spec = HyperparameterSpec(sign, per_feature, weight_power, optional=default is None)
    return eqx.field(default=default, converter=_as_leaf, metadata={"spec": spec})


def get_hyperparameters(module: eqx.Module) -> Iterator[tuple[str, Real, HyperparameterSpec]]:
    """Yield the name, value and spec of each hyperparameter of `module`, without its submodules."""
    for name, spec in _get_specs(type(module)).items():
        yield name, getattr(module, name), spec


def check_hyperparameters(module: eqx.Module) -> None:
    """Raise ValueError if a hyperparameter of `module` violates its spec."""
    for name, value, spec in get_hyperparameters(module):
        if value is None and spec.optional:
            continue
        if constraint := _find_violated_constraint(value, spec):
            raise ValueError(f"{type(module).__name__}: {name} must be {constraint}, got {value}.")


def check_feature_count(module: eqx.Module, feature_count: int) -> None:
    """Raise ValueError if the length of a per-feature hyperparameter is not `feature_count`."""
    for name, value, _ in get_hyperparameters(module):
        if np.ndim(value) == 1 and len(value) != feature_count:
            raise ValueError(
                f"{type(module).__name__}: {name} has {len(value)} values, "
                f"but the points have {feature_count} features."
            )


def cast_float_leaves(tree: Tree, dtype: DTypeLike, xp: ModuleType = jnp) -> Tree:
    """Return `tree` with its floating-point leaves as arrays of `dtype`, in the namespace `xp`."""

    def cast_leaf(leaf: object) -> object:
        is_float = isinstance(leaf, float) or eqx.is_inexact_array(leaf)
        return xp.asarray(create_uncached_view(leaf), dtype) if is_float else leaf

    return jax.tree.map(cast_leaf, tree)


@functools.cache
def _get_specs(module_class: type[eqx.Module]) -> dict[str, HyperparameterSpec]:
    fields = dataclasses.fields(module_class)
    return {field.name: field.metadata["spec"] for field in fields if "spec" in field.metadata}


def _as_leaf(value: Real) -> Real:
    if value is None or isinstance(value, str):
        return value
    return jnp.asarray(value) * 1.0 if contains_tracer(value) else np.array(value, np.float64)


def _find_violated_constraint(value: Real, spec: HyperparameterSpec) -> str | None:
    if value is None or isinstance(value, str) or np.ndim(value) > spec.per_feature:
        return "a number or one number for each feature" if spec.per_feature else "a number"
    if isinstance(value, jax.core.Tracer):
        return None
    # Python compares a few numbers several times as fast as NumPy does.
    values = np.asarray(value).ravel().tolist()
    if not all(map(math.isfinite, values)):
        return "finite"
    smallest = min(values, default=math.inf)
    is_allowed = {"positive": smallest > 0, "non-negative": smallest >= 0, "any": True}[spec.sign]
    return None if is_allowed else spec.sign
