"""Arc-cosine, Gaussian and polynomial machines on two rings and two crossing bars."""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import make_circles
from sklearn.inspection import DecisionBoundaryDisplay

from mlkernel import Gaussian, KernelMachine, Polynomial

rng = np.random.default_rng(0)
rings, y = make_circles(300, noise=0.1, factor=0.5, random_state=0)
bars = rng.uniform(-1.2, 1.2, (300, 2)) * np.where(y[:, None], [1, 0.12], [0.12, 1])
stacks = {
    "arc-cosine [0]": [0],
    "arc-cosine [1, 2, 1]": [1, 2, 1],
    "Gaussian": [Gaussian(1.0)],
    "polynomial, degree 3": [Polynomial(3)],
}

figure, axes = plt.subplots(2, 4, figsize=(10, 5.2), layout="constrained")
for row, X in zip(axes, [rings, bars], strict=True):
    for ax, (title, layers) in zip(row, stacks.items(), strict=True):
        machine = KernelMachine(layers).fit(X, y)
        DecisionBoundaryDisplay.from_estimator(
            machine,
            X,
            response_method="predict",
            grid_resolution=300,
            eps=0.4,
            cmap="coolwarm",
            alpha=0.25,
            ax=ax,
        )
        ax.scatter(*X.T, c=y, cmap="coolwarm", s=8)
        ax.set(title=title, xticks=[], yticks=[], aspect="equal")
plt.show()
