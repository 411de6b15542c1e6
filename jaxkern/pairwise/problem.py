"""`GramProblem`: the validated description of one Gram matrix, which every backend evaluates."""

import dataclasses
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxkern.kernels import Kernel
from jaxkern.linalg import Precision
from jaxkern.pairwise.inputs import kernel_validation, points, preprocessing, sharded_points
from jaxkern.pairwise.inputs.points import Points
from jaxkern.pairwise.inputs.preprocessing import PreparedPoints
from jaxkern.support.compilation import jit
from jaxkern.support.devices import get_operand_profile
from jaxkern.support.float64_fallback import convert_node, convert_to_float64
from jaxkern.support.memory import wrap_host_array
from jaxkern.support.meshes import resolve_mesh
from jaxkern.support.pickling import register_pickling
from jaxkern.support.summation import sum_blockwise
from jaxkern.support.tracers import contains_tracer, is_eager
from jaxkern.support.typing import Array, PyTree, Tree
from jaxkern.support.validation import check_choice

_STATIC = {"static": True}


class AxisTerms(NamedTuple):
    """The part of `AdditiveTerms` that belongs to the rows, or to the columns."""

    offset: jax.Array
    diagonal_shift: jax.Array
    global_index: jax.Array | None = None
    """The indices in the full matrix. `AdditiveTerms.attach_indices` sets them."""

    @classmethod
    def create_zeros(cls, size: int, dtype: np.dtype) -> "AxisTerms":
        """Return terms that add nothing."""
        return cls(jnp.zeros(size, dtype), jnp.zeros(size, dtype))


class AdditiveTerms(NamedTuple):
    """The terms that centering and diagonal shifts add to a Gram matrix.

    Entry (i, j) gains the offsets of row i and column j, and also their diagonal shifts if their
    global indices are equal. The terms are part of the problem, not a wrapper around it, because
    `log_sum` and `topk` need them inside the tile loop.
    """

    rows: AxisTerms
    columns: AxisTerms

    def attach_indices(self) -> "AdditiveTerms":
        """Return the terms with `global_index` set, so that they stay valid when indexed."""

        def attach_index(terms: AxisTerms) -> AxisTerms:
            if terms.global_index is not None:
                return terms
            return terms._replace(global_index=jnp.arange(len(terms.offset)))

        return AdditiveTerms(*map(attach_index, self))

    def take_submatrix(self, rows: Array | None, columns: Array | None) -> "AdditiveTerms":
        """Return the terms of some rows and columns. None selects the full axis."""
        return AdditiveTerms(*map(_take_rows, self.attach_indices(), (rows, columns)))

    def compute_paired(self) -> jax.Array:
        """Return the term of row i and column i, for each i."""
        rows, columns = self.attach_indices()
        is_diagonal = rows.global_index == columns.global_index
        shift = jnp.where(is_diagonal, rows.diagonal_shift + columns.diagonal_shift, 0)
        return rows.offset + columns.offset + shift

    def to_array(self) -> jax.Array:
        """Return the term of every row and column."""
        rows, columns = self.attach_indices()
        return AdditiveTerms(jax.tree.map(lambda a: a[:, None], rows), columns).compute_paired()

    def multiply(self, v: jax.Array) -> jax.Array:
        """Return `to_array() @ v`. The rows and columns must be in their original order."""
        rows, columns = self
        product = rows.offset[:, None] * sum_blockwise(v)
        product += sum_blockwise(columns.offset[:, None] * v)
        if len(rows.offset) == len(columns.offset):
            product += (rows.diagonal_shift + columns.diagonal_shift)[:, None] * v
        return product


# Not an equinox.Module, whose construction and method calls would slow down every small call.
@register_pickling
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class GramProblem:
    """The matrix of kernel(x[i], y[j]), plus `additive_terms`."""

    kernel: Kernel
    x: PreparedPoints
    y: PreparedPoints | None
    """None if the columns have the same points as the rows."""
    additive_terms: AdditiveTerms | None
    dtype: np.dtype = dataclasses.field(metadata=_STATIC)
    precision: Precision = dataclasses.field(metadata=_STATIC)
    jaxpr_hash: str = dataclasses.field(metadata=_STATIC)
    """The result of `compute_kernel_hash`, which makes user functions part of the jit cache key."""
    swaps_arguments: bool = dataclasses.field(default=False, metadata=_STATIC)
    """Whether entries are kernel(y[j], x[i]), as in the transpose for an asymmetric kernel."""
    mesh: Mesh | None = dataclasses.field(default=None, metadata=_STATIC)
    """The mesh that x and y are sharded over by rows, or None on a single device."""
    unpadded_shape: tuple[int, int] | None = dataclasses.field(default=None, metadata=_STATIC)
    """On a mesh, the shape without the padding that makes the shards equal."""

    @property
    def columns(self) -> PreparedPoints:
        """The points of the columns."""
        return self.x if self.y is None else self.y

    @property
    def shape(self) -> tuple[int, int]:
        """The row count and the column count."""
        return self.unpadded_shape or (_count_points(self.x), _count_points(self.columns))

    @property
    def symmetric(self) -> bool:
        """Whether the matrix without `additive_terms` equals its transpose."""
        return self.y is None and self.kernel.symmetric

    def check_dtype(self) -> None:
        """Raise ValueError if the current x64 setting would truncate float64 points."""
        dtypes = [leaf.dtype for leaf in jax.tree.leaves(self.x) if eqx.is_inexact_array(leaf)]
        if any(jax.dtypes.canonicalize_dtype(dtype) != self.dtype for dtype in dtypes):
            raise ValueError(
                "This operator was built in float64, so it must also be used "
                "inside jax.enable_x64()."
            )

    def transpose(self) -> "GramProblem":
        """Return the problem with rows and columns exchanged."""
        x, y = (self.x, None) if self.y is None else (self.y, self.x)
        terms = self.additive_terms
        return dataclasses.replace(
            self,
            x=x,
            y=y,
            additive_terms=terms and AdditiveTerms(terms.columns, terms.rows),
            swaps_arguments=not self.swaps_arguments and not self.kernel.symmetric,
            unpadded_shape=self.unpadded_shape and self.unpadded_shape[::-1],
        )

    def take_submatrix(self, rows: Array | None, columns: Array | None) -> "GramProblem":
        """Return the problem of some rows and columns. None selects the full axis."""
        terms, (n, m) = self.additive_terms, self.shape
        shape = n if rows is None else np.size(rows), m if columns is None else np.size(columns)
        return dataclasses.replace(
            self,
            x=_take_rows(self.x, rows, self.mesh),
            y=_take_rows(self.columns, columns, self.mesh),
            additive_terms=terms and terms.take_submatrix(rows, columns),
            unpadded_shape=self.unpadded_shape and shape,
        )

    def drop_points(self) -> "GramProblem":
        """Return the problem without its points: the part that is replicated on a mesh."""
        return self.replace_points({}, None)

    def replace_points(
        self, x: PreparedPoints, y: PreparedPoints | None, terms: AdditiveTerms | None = None
    ) -> "GramProblem":
        """Return the single-device problem of the same kernel on other points."""
        return dataclasses.replace(
            self, x=x, y=y, additive_terms=terms, mesh=None, unpadded_shape=None
        )


def build_gram_problem(
    kernel: Kernel, x: PyTree, y: PyTree, precision: Precision, mesh: Mesh | None = None
) -> tuple[GramProblem, list[Points]]:
    """Validate user input. Return its problem, and its one or two data sets before preparation."""
    check_choice("precision", precision, Precision)
    modules = kernel_validation.validate_kernel(kernel)
    inputs = {"x": x} if y is None or y is x else {"x": x, "y": y}
    trees, dtype = points.validate_datasets(**inputs)
    if dtype == np.float32:
        kernel_validation.check_float32_range(modules, trees)
    lengths = [len(jax.tree.leaves(tree)[0]) for tree in trees.values()]
    mesh = mesh if all(lengths) else None
    if mesh is None:
        datasets = points.cast_to_points(dtype, **trees)
    else:
        datasets = [sharded_points.shard_points(trees[name], name, dtype, mesh) for name in trees]
    leaves = list(preprocessing.iterate_leaves(kernel))
    needs_float64 = preprocessing.runs_arbitrary_code(leaves) and (
        any(dataset.cast_residuals for dataset in datasets)
        or any(points.has_large_wide_values(array, dtype) for array in jax.tree.leaves(trees))
    )
    if needs_float64:
        # User code runs in float64 on points that have cast residuals, even if those are zero.
        datasets = [dataset.pad_components(2) for dataset in datasets]
    point, named_datasets = datasets[0].get_point_shape(), dict(zip(trees, datasets, strict=True))
    # Equinox wraps a bound method in a module, which takes longer than these checks.
    type(kernel).check_shape(kernel, point)
    for leaf in leaves:
        for name, dataset in named_datasets.items():
            if leaf.takes_raw_points and not contains_tracer(dataset):
                type(leaf.kernel).check_values(leaf.kernel, dataset.values, name)
    jaxpr_hash = kernel_validation.compute_kernel_hash(kernel, modules, point, needs_float64)
    kernel, prepared = preprocessing.prepare_datasets(kernel, named_datasets, jaxpr_hash, mesh)
    problem = GramProblem(
        kernel=kernel,
        x=prepared["x"],
        y=prepared.get("y"),
        additive_terms=None,
        dtype=dtype,
        precision=precision,
        jaxpr_hash=jaxpr_hash,
        mesh=mesh,
        unpadded_shape=None if mesh is None else (lengths[0], lengths[-1]),
    )
    return problem, datasets


@convert_node.register
def _convert_problem(problem: GramProblem) -> GramProblem:
    x, y, terms = convert_to_float64((problem.x, problem.y, problem.additive_terms))
    return dataclasses.replace(problem, x=x, y=y, additive_terms=terms, dtype=np.dtype(np.float64))


def _count_points(prepared: PreparedPoints) -> int:
    return next(iter(prepared.values())).size


def _take_rows(tree: Tree, indices: Array | None, mesh: Mesh | None = None) -> Tree:
    if indices is None:
        return tree
    if mesh is not None:
        return sharded_points.take_sharded_rows(tree, indices, mesh)
    operands = tree, indices
    is_on_host = get_operand_profile(operands).uses_host_memory and not resolve_mesh(operands)
    if not is_on_host or not is_eager(operands):
        return _gather_rows(tree, indices)

    def gather_on_host(array: Array) -> jax.Array:
        return wrap_host_array(np.asarray(array).take(np.asarray(indices), 0), array)

    return jax.tree.map(gather_on_host, tree)


@jit
def _gather_rows(tree: Tree, indices: jax.Array) -> Tree:
    return jax.tree.map(lambda array: jnp.take(array, indices, axis=0), tree)
