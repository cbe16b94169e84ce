"""Encodings of classes as solver outputs: one-vs-rest and one-vs-one."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from .._utils.compile import compile_loop


@dataclass(frozen=True)
class OutputCoding(ABC):
    """Decodes outputs of shape (n_samples, n_outputs) into `n_classes` classes."""

    n_classes: int

    @property
    @abstractmethod
    def n_outputs(self) -> int:
        """The number of outputs for one row."""

    @abstractmethod
    def compute_scores(self, outputs: np.ndarray) -> np.ndarray:
        """Return the `decision_function` scores; for two classes, the score of class 1."""

    @abstractmethod
    def compute_log_odds(self, outputs: np.ndarray, inverse_temperature: float) -> np.ndarray:
        """Return smooth class scores, whose softmax gives uncalibrated probabilities.

        A larger `inverse_temperature` makes the probabilities more extreme.
        """

    def predict_labels(self, outputs: np.ndarray) -> np.ndarray:
        """Return the index of each row's predicted class."""
        scores = self.compute_scores(outputs)
        return (scores > 0).astype(np.intp) if self.n_classes == 2 else scores.argmax(axis=1)


class OneVsRest(OutputCoding):
    """One output per class. Two classes have a single output, positive for class 1."""

    @property
    def n_outputs(self) -> int:
        return self.n_classes if self.n_classes > 2 else 1

    def compute_scores(self, outputs: np.ndarray) -> np.ndarray:
        return outputs if self.n_classes > 2 else outputs[:, 0]

    def compute_log_odds(self, outputs: np.ndarray, inverse_temperature: float) -> np.ndarray:
        return inverse_temperature * (outputs if self.n_classes > 2 else outputs * [-0.5, 0.5])


class OneVsOne(OutputCoding):
    """An output for each pair of classes i < j, which is positive for class i."""

    @property
    def n_outputs(self) -> int:
        return self.n_classes * (self.n_classes - 1) // 2

    def compute_scores(self, outputs: np.ndarray) -> np.ndarray:
        return _count_votes(outputs, self.n_classes) if self.n_classes > 2 else -outputs[:, 0]

    def compute_log_odds(self, outputs: np.ndarray, inverse_temperature: float) -> np.ndarray:
        """Return -log(sum(exp(-inverse_temperature * margin))) over each class's pairs."""
        pairwise_odds = np.exp(np.clip(inverse_temperature * outputs, -300, 300))
        return -np.log(_sum_pairwise_odds(pairwise_odds, self.n_classes))


@compile_loop
def _sum_pairwise_odds(pairwise_odds: np.ndarray, n_classes: int) -> np.ndarray:
    totals = np.ones((len(pairwise_odds), n_classes))  # a class's margin against itself is 0
    for row in range(len(pairwise_odds)):
        pair_index = 0
        for i in range(n_classes):
            for j in range(i + 1, n_classes):
                totals[row, i] += 1 / pairwise_odds[row, pair_index]
                totals[row, j] += pairwise_odds[row, pair_index]
                pair_index += 1
    return totals


@compile_loop
def _count_votes(decisions: np.ndarray, n_classes: int) -> np.ndarray:
    """Return each class's vote count plus a tie-breaking term in (-1/3, 1/3), as in SVC."""
    scores = np.zeros((len(decisions), n_classes))
    margins = np.zeros(n_classes)
    for row in range(len(decisions)):
        pair_index = 0
        for i in range(n_classes):
            for j in range(i + 1, n_classes):
                decision = decisions[row, pair_index]
                scores[row, i] += decision >= 0
                scores[row, j] += decision < 0
                margins[i] += decision
                margins[j] -= decision
                pair_index += 1
            scores[row, i] += margins[i] / (3 * (abs(margins[i]) + 1))
            margins[i] = 0
    return scores
