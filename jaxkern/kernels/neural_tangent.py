"""The empirical neural tangent kernel.

The Jacobian of a dense layer's weights is the outer product of the layer's input and the gradient
with respect to its output. Storing those two factors takes `m + n` numbers instead of `m * n`.
"""

import collections
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.extend import core

from jaxkern.kernels.base import Kernel, Point
from jaxkern.support import jaxprs
from jaxkern.support.callables import Function
from jaxkern.support.jaxprs import Value
from jaxkern.support.typing import PyTree

_ArraysByLeaf = dict[int, jax.Array]
"""Arrays keyed by the index of a parameter leaf."""


class NeuralTangent(Kernel):
    """Empirical neural tangent kernel, `k(x, y) = sum_o df_o(x)/dparams . df_o(y)/dparams`.

    The sum runs over all outputs `o` of the function `f`.

    Parameters
    ----------
    apply_fn : callable
        The JAX function `f(params, x)` of one point. It returns an array or a pytree of arrays.
    params : pytree
        Any pytree, such as an Equinox module. Its floating-point arrays are the parameters.

    Raises
    ------
    ValueError
        If `params` contains no floating-point array.
    """

    apply_fn: Function
    bound: Function
    """A function that returns `params`, which makes their non-numeric leaves static."""
    symmetric = True
    positive_definite = True

    def __init__(self, apply_fn: Callable[[PyTree, Point], PyTree], params: PyTree):
        self.apply_fn = Function(apply_fn)
        self.bound = Function(jax.tree_util.Partial(_identity, params))
        if not any(map(eqx.is_inexact_array, jax.tree.leaves(params))):
            raise ValueError("NeuralTangent: params must contain a floating-point array.")

    @property
    def params(self) -> PyTree:
        """The current values of the parameters."""
        return self.bound()

    def prepare(self, x: Point) -> Point:
        return _compute_jacobian(self, x)

    def pair(self, x: Point, y: Point) -> jax.Array:
        layers = zip(x.inputs, y.inputs, x.sensitivities, y.sensitivities, strict=True)
        terms = (jnp.vdot(p, q) * jnp.vdot(r, s) for p, q, r, s in layers)
        return sum(terms, jnp.vdot(x.unfactored, y.unfactored))


def _identity(params: PyTree) -> PyTree:
    return params


class _Jacobian(NamedTuple):
    """The two factors for each dense layer, and the flattened Jacobian of all other parameters."""

    inputs: list[jax.Array]
    sensitivities: list[jax.Array]
    unfactored: jax.Array


class _TaggedParameter(NamedTuple):
    """An intermediate array that equals `factor` times a parameter leaf or its transpose."""

    value: jax.Array
    leaf_index: int
    factor: jax.Array | float = 1.0


class _ForwardPass(NamedTuple):
    """The result of the function, and the inputs and outputs of its dense layers."""

    output: jax.Array
    layer_inputs: _ArraysByLeaf
    layer_outputs: _ArraysByLeaf


def _compute_jacobian(kernel: NeuralTangent, x: Point) -> _Jacobian:
    params, constants = eqx.partition(kernel.params, eqx.is_inexact_array)
    arrays, structure = jax.tree.flatten(params)

    def compute_flat_output(*arrays: jax.Array) -> jax.Array:
        result = kernel.apply_fn(eqx.combine(jax.tree.unflatten(structure, arrays), constants), x)
        return jnp.concatenate([jnp.ravel(array) for array in jax.tree.leaves(result)])

    def compute_output(perturbations: _ArraysByLeaf, others: _ArraysByLeaf) -> PyTree:
        leaves = [others.get(index, array) for index, array in enumerate(arrays)]
        forward = _evaluate_perturbed(jaxpr, leaves, perturbations)
        return forward.output, [forward.layer_inputs[i].ravel() for i in sorted(perturbations)]

    jaxpr = jax.make_jaxpr(compute_flat_output)(*arrays)
    # The derivative in a zero perturbation of a layer's output is that layer's sensitivity.
    layers = jax.eval_shape(lambda a: _evaluate_perturbed(jaxpr, a, {}).layer_outputs, arrays)
    perturbations = {index: jnp.zeros(a.shape, a.dtype) for index, a in layers.items()}
    others = {index: array for index, array in enumerate(arrays) if index not in perturbations}
    jacobians, inputs = jax.jacrev(compute_output, (0, 1), has_aux=True)(perturbations, others)
    sensitivities, unfactored = ([a.ravel() for a in jax.tree.leaves(j)] for j in jacobians)
    return _Jacobian(inputs, sensitivities, jnp.concatenate([arrays[0].ravel()[:0], *unfactored]))


def _evaluate_perturbed(
    jaxpr: core.ClosedJaxpr, arrays: list[jax.Array], perturbations: _ArraysByLeaf
) -> _ForwardPass:
    """Evaluate `jaxpr` on the parameters `arrays`, adding `perturbations` to the layers' outputs.

    A dense layer is a parameter whose only use is to multiply one vector.
    """
    inputs, outputs = {}, {}
    use_counts: collections.Counter[int] = collections.Counter()

    def evaluate_equation(equation: core.JaxprEqn, operands: list[Value]) -> Sequence[Value]:
        values = [a.value if isinstance(a, _TaggedParameter) else a for a in operands]
        results, name = jaxprs.bind_equation(equation, values), equation.primitive.name
        tagged = [(i, a) for i, a in enumerate(operands) if isinstance(a, _TaggedParameter)]
        if len(tagged) == 1:
            ((position, parameter),) = tagged
            other, index = values[len(values) - 1 - position], parameter.leaf_index
            if name == "transpose":
                return [parameter._replace(value=results[0])]
            if (name == "mul" or (name, position) == ("div", 0)) and jnp.ndim(other) == 0:
                factor = parameter.factor * other if name == "mul" else parameter.factor / other
                return [parameter._replace(value=results[0], factor=factor)]
            if name == "dot_general" and _is_fully_contracted(equation, 1 - position):
                inputs[index], outputs[index] = parameter.factor * other, results[0]
                results = [results[0] + perturbations.get(index, 0)]
        use_counts.update(parameter.leaf_index for _, parameter in tagged)
        return results

    parameters = [_TaggedParameter(array, index) for index, array in enumerate(arrays)]
    (output,) = jaxprs.interpret_jaxpr(jaxpr, parameters, evaluate_equation)
    if isinstance(output, _TaggedParameter):
        use_counts[output.leaf_index] += 1
        output = output.value
    return _ForwardPass(output, inputs, {i: a for i, a in outputs.items() if use_counts[i] == 1})


def _is_fully_contracted(equation: core.JaxprEqn, operand_index: int) -> bool:
    shape = equation.invars[operand_index].aval.shape  # type: ignore[attr-defined]
    contracted_axes = equation.params["dimension_numbers"][0][operand_index]
    return math.prod(shape[axis] for axis in contracted_axes) == math.prod(shape)
