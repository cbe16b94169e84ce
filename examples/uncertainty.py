"""Ridge regression as a Gaussian process: the band widens where there are no data."""

import matplotlib.pyplot as plt
import numpy as np

from mlkernel import KernelMachine

rng = np.random.default_rng(0)
x = np.concatenate([rng.uniform(-2, -0.4, 20), rng.uniform(0.6, 2, 20)])
y = np.sin(2 * x) + 0.1 * rng.normal(size=len(x))
grid = np.linspace(-2.3, 2.3, 300)

# Select the depth and C by the log marginal likelihood.
machines = [
    KernelMachine([2] * depth, solver="ridge", task="regression", C=C).fit(x[:, None], y)
    for depth in (1, 2, 4, 8)
    for C in (10, 30, 100, 300)
]
machine = max(machines, key=lambda machine: machine.log_marginal_likelihood_)
mean, std = machine.predict(grid[:, None], return_std=True)

figure, ax = plt.subplots(figsize=(7, 3.8), layout="constrained")
ax.fill_between(grid, mean - 2 * std, mean + 2 * std, alpha=0.25, label="two deviations")
ax.plot(grid, mean, label="prediction")
ax.plot(grid, np.sin(2 * grid), "k:", label="sin(2x)")
ax.scatter(x, y, color="k", s=12, label="data")
ax.set(xlabel="x", ylabel="y")
figure.legend(ncols=4, loc="outside upper center", frameon=False)
plt.show()
