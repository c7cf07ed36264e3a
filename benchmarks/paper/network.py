"""The network baseline: one hidden layer of tanh units, trained by Levenberg-Marquardt.

The weight decay follows MacKay's evidence rule, so no rows are held out for early stopping and no
hyperparameter is tuned to a data set.
"""

from collections.abc import Callable

import numpy as np

HIDDEN_UNIT_COUNT = 20
MAX_STEP_COUNT = 80
MAX_DAMPING = 1e10


def train_network(inputs: np.ndarray, y: np.ndarray, seed: int) -> Callable:
    """Train the network, and return a function that predicts from standardised inputs."""
    mean, scale = y.mean(), y.std() or 1.0
    inputs, targets = _append_bias(inputs), np.float32((y - mean) / scale)
    weight_count = (inputs.shape[1] + 1) * HIDDEN_UNIT_COUNT + 1
    weights = np.random.default_rng(seed).normal(size=weight_count) / np.sqrt(inputs.shape[1])
    decay, damping = 0.01, 100.0

    def compute_loss(weights: np.ndarray) -> float:
        return (
            np.square(compute_outputs(weights, inputs) - targets).sum() + decay * weights @ weights
        )

    for _ in range(MAX_STEP_COUNT):
        residuals, jacobian = (
            compute_outputs(weights, inputs) - targets,
            compute_jacobian(weights, inputs),
        )
        eigenvalues, eigenvectors = np.linalg.eigh(np.float64(jacobian.T @ jacobian))
        eigenvalues = eigenvalues.clip(0)
        gradient, current_loss = (
            eigenvectors.T @ (residuals @ jacobian + decay * weights),
            compute_loss(weights),
        )
        while damping < MAX_DAMPING:
            candidate = weights - eigenvectors @ (gradient / (eigenvalues + decay + damping))
            if compute_loss(candidate) < current_loss:
                weights, damping = candidate, damping / 3
                break
            damping *= 4
        else:
            break
        effective_weight_count = (eigenvalues / (eigenvalues + decay)).sum()
        noise_variance = residuals @ residuals / max(len(y) - effective_weight_count, 1)
        decay = effective_weight_count * noise_variance / (weights @ weights)
    return lambda inputs: mean + scale * np.float64(compute_outputs(weights, _append_bias(inputs)))


def compute_outputs(weights: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    hidden, output_weights = _compute_hidden_layer(weights, inputs)
    return _append_bias(hidden) @ output_weights


def compute_jacobian(weights: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    """Return the derivative of each row's output with respect to each weight."""
    hidden, output_weights = _compute_hidden_layer(weights, inputs)
    hidden_jacobian = inputs[:, :, None] * ((1 - np.square(hidden)) * output_weights[:-1])[:, None]
    return np.hstack([hidden_jacobian.reshape(len(inputs), -1), _append_bias(hidden)])


def _compute_hidden_layer(weights: np.ndarray, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the hidden activations and the weights of the output layer."""
    hidden_weights, output_weights = np.split(
        weights.astype(inputs.dtype), [-HIDDEN_UNIT_COUNT - 1]
    )
    return np.tanh(inputs @ hidden_weights.reshape(-1, HIDDEN_UNIT_COUNT)), output_weights


def _append_bias(rows: np.ndarray) -> np.ndarray:
    return np.hstack([rows, np.ones_like(rows[:, :1])])
