"""The inner products of random networks converge to the kernel as the width increases."""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.preprocessing import normalize

from mlkernel import ArcCosineSampler, MultilayerKernel

X = normalize(np.random.default_rng(0).normal(size=(50, 10)))
widths = 4 ** np.arange(2, 7) // 2


def compute_relative_error(layers, width, seed):
    sampler = ArcCosineSampler(layers, n_components=width, random_state=seed)
    features = sampler.fit_transform(X)
    exact = MultilayerKernel(layers)(X)
    return np.linalg.norm(features @ features.T - exact) / np.linalg.norm(exact)


figure, ax = plt.subplots(figsize=(6, 4), layout="constrained")
for layers in ([0], [1], [2], [1, 1]):
    errors = [
        np.mean([compute_relative_error(layers, width, seed) for seed in range(12)])
        for width in widths
    ]
    ax.loglog(widths, errors, marker="o", label=f"layers={layers}")
ax.loglog(widths, widths**-0.5, "k:", label="1 / sqrt(width)")
ax.set(xlabel="width", ylabel="relative error of the Gram matrix")
ax.legend()
plt.show()
