"""Tune C and one scale per feature by gradient descent on a validation loss, with optax.

The label depends on 2 of the 12 features. Their scales increase, and the other scales decrease.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxkern as jk

FEATURE_COUNT = 12
STEP_COUNT = 40

LogParameters = dict[str, jax.Array]
"""The logarithms of the hyperparameters. Optimizing these keeps the hyperparameters positive."""


def generate_data(seed: int, row_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return points, and labels that are a noisy XOR of the first two features."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((row_count, FEATURE_COUNT), np.float32)
    return x, np.sign(x[:, 0] * x[:, 1] + 0.1 * rng.standard_normal(row_count, np.float32))


def main() -> None:
    """Tune on a validation set, and report the accuracy on a test set."""
    x_train, y_train = generate_data(0, 400)
    x_validation, y_validation = generate_data(1, 400)
    x_test, y_test = generate_data(2, 2000)
    optimizer = optax.adam(0.1)

    def fit_classifier(parameters: LogParameters) -> jk.models.SVM:
        kernel = jk.kernels.RBF().rescaled(jnp.exp(parameters["scales"]))
        return jk.models.fit_svc(kernel, x_train, y_train, jnp.exp(parameters["C"]))

    def compute_loss(parameters: LogParameters) -> jax.Array:
        decisions = fit_classifier(parameters).decision_function(x_validation)
        return jax.nn.softplus(-y_validation * decisions).mean()

    def compute_accuracy(parameters: LogParameters) -> float:
        return float((fit_classifier(parameters).predict(x_test) == y_test).mean())

    @jax.jit
    def update_parameters(
        parameters: LogParameters, state: optax.OptState
    ) -> tuple[LogParameters, optax.OptState]:
        updates, state = optimizer.update(jax.grad(compute_loss)(parameters), state)
        return optax.apply_updates(parameters, updates), state

    parameters = {"scales": jnp.zeros(FEATURE_COUNT), "C": jnp.zeros(())}
    state = optimizer.init(parameters)
    print(f"Test accuracy with equal scales: {compute_accuracy(parameters):.3f}")
    for _ in range(STEP_COUNT):
        parameters, state = update_parameters(parameters, state)
    print(f"Test accuracy after {STEP_COUNT} steps: {compute_accuracy(parameters):.3f}")
    scales = " ".join(f"{scale:.2f}" for scale in np.exp(parameters["scales"]))
    print(f"C: {np.exp(parameters['C']):.1f}. Scales: {scales}")


if __name__ == "__main__":
    main()
