"""A fitted curve or surface."""

import functools
from collections.abc import Callable
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern.models.implicit_surface import polynomials
from jaxkern.models.implicit_surface.bases import Basis, Monomials
from jaxkern.models.implicit_surface.covariances import (
    compute_covariance_roots,
    validate_covariances,
)
from jaxkern.models.implicit_surface.distances import (
    Linearization,
    combine_features,
    linearize_surface,
)
from jaxkern.models.implicit_surface.normalization import Normalization, validate_point_matrix
from jaxkern.models.implicit_surface.projection import find_nearest_points
from jaxkern.pairwise import Points
from jaxkern.support.api_boundary import convert_explicit_axes, use_standard_promotion
from jaxkern.support.batching import TiledAxis
from jaxkern.support.column_names import ColumnNames, check_column_names
from jaxkern.support.compilation import jit
from jaxkern.support.convergence import ConvergenceInfo
from jaxkern.support.float64_fallback import add_float64_fallback, check_resolved
from jaxkern.support.pickling import register_pickling
from jaxkern.support.tracers import contains_tracer
from jaxkern.support.typing import Array, ArrayLike

_CHUNK_ENTRIES = 2**17


@register_pickling
class ZeroSet(eqx.Module):
    """The points x at which all equations f(x) = coefficients' phi(x) are zero."""

    basis: Basis
    normalization: Normalization
    coefficients: jax.Array
    """Shape (n_features, n_equations). Columns after the equations in use are zero."""
    anchors: jax.Array
    """Inliers distributed over the fit, in normalized coordinates. Projections start from them."""
    codimension: int = eqx.field(static=True)

    def linearize_at(self, z: jax.Array, roots: jax.Array | None = None) -> Linearization:
        """Return the linearization at normalized points with the covariance roots `roots`."""
        features = self.basis.evaluate_whitened(z, roots)
        return linearize_surface(features, self.coefficients, self.codimension)

    def evaluate_equations(self, z: jax.Array) -> jax.Array:
        """Return the (n_equations, n_points) values of f at normalized points."""
        return combine_features(self.coefficients, self.basis.evaluate_features(z).values)


@register_pickling
class ImplicitModel(eqx.Module):
    """A curve or surface f(x) = 0, as returned by `fit_jacobian_kernel_pca`.

    Attributes
    ----------
    zero_set : ZeroSet
        The features and coefficients of f, in normalized coordinates.
    inlier_mask : bool array of shape (n_samples,)
        Whether each training point is an inlier.
    scale : scalar array
        The standard deviation of the noise, in the units of `distance` with the fit's covariances.
    confidence : scalar array
        The probability that at least one minimal sample had no outlier; 0 if none was drawn.
    is_determined : bool scalar array
        False if the inliers lie on many such zero sets, of which this is an arbitrary one.
    record : ConvergenceInfo
        The outcome of the last iterative refit.
    trial_count : int
        The number of minimal samples in one round of RANSAC.
    column_names : tuple of str or None
        The column names of `x`, if it was a data frame.
    """

    zero_set: ZeroSet
    inlier_mask: jax.Array
    scale: jax.Array
    confidence: jax.Array
    is_determined: jax.Array
    record: ConvergenceInfo
    trial_count: int = eqx.field(static=True)
    column_names: ColumnNames = eqx.field(static=True, default=None)
    # A fit that float32 could not resolve needs its normalization and coefficients in float64.
    keeps_float64: ClassVar[bool] = True

    @convert_explicit_axes
    @add_float64_fallback("x")
    def distance(
        self, x: ArrayLike, covariances: ArrayLike | None = None, *, signed: bool = False
    ) -> jax.Array:
        """Compute the first-order distances `|f(x)| / |grad f(x)|`.

        Parameters
        ----------
        x : array of shape (n_samples, n_dimensions)
            The points.
        covariances : array of shape ([n_samples,] n_dimensions, n_dimensions), optional
            Noise covariances. With them, the distances are in standard deviations.
        signed : bool, default=False
            Whether distances are negative on the side that contains the mean of the training
            points. Requires a codimension of 1.

        Returns
        -------
        array of shape (n_samples,)
            The distances, by default in the units of `x`.
        """
        if signed and (codimension := self.zero_set.codimension) > 1:
            raise ValueError(f"signed=True requires codimension=1, got {codimension=}.")
        points = self._validate_points(x)
        covariances = validate_covariances(covariances, points.values.shape, points.values.dtype)
        return _compute_distances(self.zero_set, points, covariances, bool(signed))

    @convert_explicit_axes
    @add_float64_fallback("x")
    def project(self, x: ArrayLike) -> jax.Array:
        """Project points onto the zero set, by descent from several starting points.

        Parameters
        ----------
        x : array of shape (n_samples, n_dimensions)
            The points.

        Returns
        -------
        array of shape (n_samples, n_dimensions)
            The nearest point of the zero set to each point.
        """
        return _project_points(self.zero_set, self._validate_points(x))

    transform = project

    @property
    def powers(self) -> np.ndarray:
        """The (n_monomials, n_dimensions) exponents of the monomials, for a polynomial kernel."""
        return self._get_monomials().powers

    @use_standard_promotion
    def compute_polynomial(self) -> Array:
        """Compute the polynomial coefficients in the input's coordinates.

        Returns
        -------
        array of shape (n_equations, n_monomials)
            The coefficients, in the order of `powers`. The terms cancel far from the origin, so a
            model that is not traced returns a NumPy float64 array.

        Raises
        ------
        AttributeError
            If the kernel is not a polynomial.
        """
        coefficients, normalization = self._compute_monomial_coefficients()
        return polynomials.denormalize_polynomial(coefficients, self.powers, normalization).T

    @use_standard_promotion
    def compute_ellipse(self) -> polynomials.Ellipse:
        """Compute the geometric parameters of a conic in the plane.

        Returns
        -------
        Ellipse
            The center, semi-axes and angle, and whether the conic is an ellipse.

        Raises
        ------
        AttributeError
            Unless the kernel is a polynomial of degree 2 and the points have 2 dimensions.
        """
        basis = self._get_monomials()
        if (basis.degree, basis.dimensions) != (2, 2):
            raise AttributeError(
                "An ellipse requires degree=2 and points with 2 dimensions, got "
                f"degree={basis.degree} and {basis.dimensions} dimensions."
            )
        coefficients, normalization = self._compute_monomial_coefficients()
        return polynomials.convert_conic_to_ellipse(coefficients[:, 0], normalization)

    def _validate_points(self, x: ArrayLike) -> Points:
        check_column_names(self.column_names, x)
        check_resolved(self.scale.dtype != np.float64 or jax.config.jax_enable_x64)
        return validate_point_matrix(x, len(self.zero_set.normalization.origin))

    def _get_monomials(self) -> Monomials:
        if not isinstance(self.zero_set.basis, Monomials):
            raise AttributeError(
                "Monomials require a Linear kernel or a Polynomial with coef0 > 0."
            )
        return self.zero_set.basis

    def _compute_monomial_coefficients(self) -> tuple[Array, Normalization]:
        """Return the coefficients of unweighted monomials and the normalization.

        Concrete values are converted to NumPy float64.
        """
        zero_set = self.zero_set
        arrays = self._get_monomials().weights, zero_set.coefficients, zero_set.normalization
        if not contains_tracer(arrays):
            arrays = jax.tree.map(lambda array: np.asarray(array, float), arrays)
        weights, coefficients, normalization = arrays
        return weights[:, None] * coefficients, normalization


@jit(static_argnames="signed")
def _compute_distances(
    zero_set: ZeroSet, x: Points, covariances: jax.Array | None, signed: bool
) -> jax.Array:
    def measure_chunk(z: jax.Array, roots: jax.Array | None) -> jax.Array:
        distances = zero_set.linearize_at(z, roots).distances
        return jnp.copysign(distances, zero_set.evaluate_equations(z)[0]) if signed else distances

    z = zero_set.normalization.normalize_points(x)
    roots, deviation = compute_covariance_roots(covariances, jnp.ones_like(z[:, 0]))
    return _map_chunks(zero_set, measure_chunk, z, roots) * zero_set.normalization.scale / deviation


@jit
def _project_points(zero_set: ZeroSet, x: Points) -> jax.Array:
    project = functools.partial(find_nearest_points, zero_set.linearize_at, zero_set.anchors)
    nearest = _map_chunks(zero_set, project, zero_set.normalization.normalize_points(x))
    return zero_set.normalization.denormalize_points(nearest)


def _map_chunks(
    zero_set: ZeroSet, function: Callable[..., jax.Array], z: jax.Array, *arrays: jax.Array | None
) -> jax.Array:
    """Return `function(z, *arrays)`, evaluated on chunks of rows to bound the memory."""
    with jax.default_matmul_precision("highest"):
        if not len(z):
            return jnp.zeros_like(jax.eval_shape(function, z, *arrays))
        max_points = _CHUNK_ENTRIES // (len(zero_set.coefficients) * z.shape[1] * 4)
        axis = TiledAxis.create_balanced(len(z), max_points)
        chunks = lax.map(lambda chunk: function(*chunk), axis.stack_tiles((z, *arrays)))
        return axis.unstack_tiles(chunks)
