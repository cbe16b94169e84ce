"""Output correlation of a deep tanh network, across its ordered and chaotic phases."""

import matplotlib.pyplot as plt
import numpy as np

from mlkernel import Activation, Affine, MultilayerKernel, Normalize

X = [[1.0, 0.0], [0.0, 1.0]]  # two orthogonal inputs
weight_variances = np.linspace(0.5, 4, 15)
bias_variances = np.linspace(0.02, 0.5, 7)
levels = np.linspace(0, 1, 21)
tanh = Activation(np.tanh)


def compute_correlation(weight, bias, depth):
    # An activation's kernel is twice the mean product of its units, hence `weight / 2`.
    hidden_layers = [tanh, Affine(weight / 2, bias)]
    kernel = MultilayerKernel([Affine(weight, bias), *[hidden_layers] * depth, Normalize()])
    return kernel(X)[0, 1]


def compute_edge_of_chaos(variance):
    """Return the weight and bias variances that preserve `variance` and small angles."""
    weight = 2 / tanh.derivative(variance, variance, variance)
    return weight, variance - weight / 2 * tanh.covariance(variance, variance, variance)


figure, axes = plt.subplots(1, 3, figsize=(10, 3.4), sharey=True, layout="constrained")
for ax, depth in zip(axes, [2, 6, 18], strict=True):
    grid = [
        [compute_correlation(weight, bias, depth) for weight in weight_variances]
        for bias in bias_variances
    ]
    mesh = ax.contourf(weight_variances, bias_variances, grid, levels, cmap="viridis")
    ax.plot(*compute_edge_of_chaos(np.linspace(0.2, 2.2, 30)), "w--")
    ax.set(title=f"depth {depth}", xlabel="weight variance", ylim=bias_variances[[0, -1]])
axes[0].set_ylabel("bias variance")
axes[-1].text(0.65, 0.42, "ordered")
axes[-1].text(3.2, 0.06, "chaotic", color="white")
figure.colorbar(mesh, label="correlation of the two outputs", ticks=[0, 0.5, 1])
plt.show()
