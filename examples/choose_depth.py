"""Cross-validate degree and depth, and plot the effect of depth on the angles between rows."""

import matplotlib.pyplot as plt

from mlkernel import KernelMachine, KernelMachineCV
from mlkernel.datasets import make_rectangles
from mlkernel.plotting import AngleDisplay, DepthDisplay

X, y = make_rectangles(600, random_state=0)
search = KernelMachineCV([[0, 1], [1], [2, 1]], depth=range(1, 7), Cs=[1, 10, 100]).fit(X, y)
print(search.best_params_, search.best_score_)

figure, (left_ax, right_ax) = plt.subplots(1, 2, figsize=(11, 3.6), layout="constrained")
DepthDisplay.from_search(search, ax=left_ax)
AngleDisplay.from_estimator(KernelMachine([1] * 12), X, ax=right_ax)
plt.show()
