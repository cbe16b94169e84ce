"""Finite networks under gradient descent follow the curves predicted for infinite ones."""

import matplotlib.pyplot as plt
import numpy as np
from scipy.special import erf

from mlkernel import Erf, KernelMachine

WIDTH = 256
N_NETWORKS = 32
LEARNING_RATE = 0.25
N_STEPS = 400
rng = np.random.default_rng(0)
inputs = np.r_[rng.uniform(-3, 3, 8), np.linspace(-3, 3, 40)]
X = np.c_[inputs, np.ones(len(inputs))]  # the constant column is the bias
y = np.sin(inputs)
train = slice(8)
test = slice(8, None)
recorded_steps = np.unique(np.geomspace(1, N_STEPS, 25).astype(int))


def train_network():
    """Train a random network of erf units; return its outputs at each of `recorded_steps`."""
    input_weights = rng.normal(size=(2, WIDTH))
    output_weights = rng.normal(size=WIDTH)
    gain = (2 / WIDTH) ** 0.5
    outputs = []
    for step in range(1, N_STEPS + 1):
        preactivations = X[train] @ input_weights
        activations = gain * erf(preactivations)
        derivatives = gain * 2 / np.pi**0.5 * np.exp(-(preactivations**2))
        residuals = y[train] - activations @ output_weights
        scaled_residuals = LEARNING_RATE * residuals / len(activations)
        preactivation_updates = np.outer(scaled_residuals, output_weights) * derivatives
        input_weights = input_weights + X[train].T @ preactivation_updates
        output_weights = output_weights + scaled_residuals @ activations
        if step in recorded_steps:
            outputs.append(gain * erf(X @ input_weights) @ output_weights)
    return outputs


outputs = np.array([train_network() for _ in range(N_NETWORKS)])
machine = KernelMachine(
    [Erf()], solver="ridge", task="regression", C=1e9, scale=False, ntk=True
)
machine.fit(X[train], y[train])
means, stds = machine.predict_ensemble(X, LEARNING_RATE * recorded_steps, return_std=True)

figure, (left_ax, right_ax) = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
for rows, name, color in [(train, "training", "C0"), (test, "test", "C1")]:
    predicted = np.mean((means[:, rows] - y[rows]) ** 2 + stds[:, rows] ** 2, axis=1)
    measured = np.mean((outputs[..., rows] - y[rows]) ** 2, axis=2)
    left_ax.loglog(recorded_steps, measured.T, color=color, alpha=0.15, linewidth=0.8)
    left_ax.loglog(recorded_steps, predicted, color=color, label=f"{name}, predicted")
    label = f"{name}, mean of {N_NETWORKS} networks"
    mean_measured = measured.mean(axis=0)
    left_ax.loglog(recorded_steps, mean_measured, "o", color=color, markersize=3, label=label)
left_ax.set(xlabel="step", ylabel="mean squared error")
left_ax.legend()
lower = means[-1, test] - 2 * stds[-1, test]
upper = means[-1, test] + 2 * stds[-1, test]
right_ax.fill_between(inputs[test], lower, upper, alpha=0.3, label="predicted, two deviations")
lines = right_ax.plot(inputs[test], outputs[:, -1, test].T, color="0.3", linewidth=0.6)
lines[0].set_label(f"networks of width {WIDTH}")
right_ax.plot(inputs[train], y[train], "ko", label="training points")
right_ax.set(xlabel="input", ylabel=f"output after {N_STEPS} steps")
right_ax.legend()
plt.show()
