"""The mixin for the parameters that `KernelMachine` and `KernelMachineCV` share."""

from numbers import Integral

from sklearn.utils import Tags

from .._solvers import SOLVERS
from .._utils.parameters import check_choice, check_count, check_flag, check_positive
from .base import MachineMixin, is_classification_task
from .settings import TASKS, ModelSettings

UNLIMITED_ITERATIONS = 2**60


class FixedKernelMixin(MachineMixin):
    """Derives the `ModelSettings` and the tags of a machine whose kernel is not learned."""

    solver: str | None
    scale: bool
    ntk: bool
    epsilon: float
    tol: float
    max_iter: int | None
    n_landmarks: int | None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        solver = SOLVERS.get(str(self.solver))
        tags.input_tags.allow_nan = self.scale is True
        if solver and not is_classification_task(self):
            tags.target_tags.multi_output = solver.supports_multioutput
        return tags

    def _build_settings(self, solver_name: str | None) -> ModelSettings:
        check_choice(solver_name, "solver", SOLVERS)
        check_choice(self.task, "task", TASKS)
        max_iter = self.max_iter
        n_landmarks = self.n_landmarks
        if isinstance(max_iter, Integral) and max_iter == -1:  # as in SVC
            max_iter = UNLIMITED_ITERATIONS
        solver = SOLVERS[str(solver_name)](
            check_flag(self.scale, "scale"),
            check_positive(self.epsilon, "epsilon", allow_zero=True),
            check_positive(self.tol, "tol"),
            None if max_iter is None else check_count(max_iter, "max_iter"),
            None if n_landmarks is None else check_count(n_landmarks, "n_landmarks"),
            self.random_state,
        )
        ntk = check_flag(self.ntk, "ntk")
        return ModelSettings(solver, self.task, solver.scale, ntk, self.class_weight)
