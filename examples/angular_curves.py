"""Plot the normalized kernel against the input angle, by degree and by depth."""

import matplotlib.pyplot as plt
import numpy as np

from mlkernel import MultilayerKernel, Normalize

angles = np.linspace(0, np.pi, 400)
circle = np.column_stack([np.cos(angles), np.sin(angles)])
panels = {
    "One layer": {f"degree {n}": [n] for n in (-0.25, 0, 0.5, 1, 2, 4)},
    "Degree 0, repeated": {f"depth {d}": [0] * d for d in (1, 2, 3, 6)},
    "Degree 1, repeated": {f"depth {d}": [1] * d for d in (1, 2, 4, 8, 16)},
    "Degree 2, repeated": {f"depth {d}": [2] * d for d in (1, 2, 4, 8, 16)},
}

figure, axes = plt.subplots(1, 4, figsize=(12, 3.2), sharey=True, layout="constrained")
for ax, (title, stacks) in zip(axes, panels.items(), strict=True):
    for label, layers in stacks.items():
        kernel = MultilayerKernel([*layers, Normalize()])
        ax.plot(np.degrees(angles), kernel(circle, circle[:1]), label=label)
    ax.set(title=title, xlabel="angle (degrees)", xticks=range(0, 181, 45))
    ax.legend(fontsize="small", frameon=False)
axes[0].set_ylabel("normalised kernel")
plt.show()
