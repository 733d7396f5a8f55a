"""The pair losses of Lu et al. (2023), section 4.

In the formulas, σ is a pair's score and l is its label: +1 for the same class and −1 for different classes. A loss's
`outputs` attribute is the number of scores that it expects from the head for each pair, 1 or 2.
"""

from typing import Literal

import torch.nn.functional as F
from torch import Tensor, nn

from relood.errors import require


def compute_same_class_logit(scores: Tensor) -> Tensor:
    """Reduce `scores` of shape (pairs,) or (pairs, 2) to one logit for each pair, positive for the same class.

    The sigmoid of the result equals the two-way softmax's probability of column 0.
    """
    return scores if scores.ndim == 1 else scores[:, 0] - scores[:, 1]


class BCE(nn.Module):
    """Binary cross-entropy: −log sigmoid(lσ)."""

    outputs = 1

    def forward(self, scores: Tensor, labels: Tensor) -> Tensor:
        """Compute the mean loss.

        Args:
            scores: Pair scores of shape (pairs,), or (pairs, 2) with the same-class logit in column 0.
            labels: Shape (pairs,), +1 for the same class and −1 for different classes.

        Returns:
            The scalar loss.
        """
        return -F.logsigmoid(labels * compute_same_class_logit(scores)).mean()


class SCE(BCE):
    """Softmax cross-entropy over two outputs, which equals `BCE` of their difference."""

    outputs = 2


class Focal(nn.Module):
    """Focal loss: BCE or SCE weighted by (1 − p)^γ, where p is the probability of the true label.

    Args:
        gamma: The exponent γ. A larger value gives correctly classified pairs less weight.
        base: The loss that is weighted.
        slope: Factor in p = sigmoid(slope × lσ). The paper uses 1, and its reference code uses 10 for BCE.

    Raises:
        UserError: If `gamma` is negative or `slope` is not positive.
    """

    def __init__(self, gamma: float = 3.0, base: Literal["BCE", "SCE"] = "BCE", slope: float = 1.0) -> None:
        super().__init__()
        require(gamma >= 0, f"The focal loss's `gamma` must be at least 0, got {gamma}.")
        require(slope > 0, f"The focal loss's `slope` must be above 0, got {slope}.")
        self.gamma = gamma
        self.base = base
        self.slope = slope
        self.outputs = {"BCE": BCE.outputs, "SCE": SCE.outputs}[base]

    def forward(self, scores: Tensor, labels: Tensor) -> Tensor:
        """Compute the mean loss.

        Args:
            scores: Pair scores of shape (pairs,) for BCE, or (pairs, 2) with the same-class logit in column 0 for SCE.
            labels: Shape (pairs,), +1 for the same class and −1 for different classes.

        Returns:
            The scalar loss.
        """
        margins = labels * compute_same_class_logit(scores)
        # Computed in log space, because the gradient of x^γ at x = 0 is infinite for γ < 1.
        weights = (self.gamma * F.logsigmoid(-self.slope * margins)).exp()
        return -(weights * F.logsigmoid(margins)).mean()


class CompressedMSE(nn.Module):
    """ReSeND's loss, the mean squared error of a compressed sigmoid: (2 sigmoid(cσ) − 1 − l)².

    Args:
        c: The slope of the sigmoid. A larger value requires less separation between the scores.

    Raises:
        UserError: If `c` is not positive.
    """

    outputs = 1

    def __init__(self, c: float = 10.0) -> None:
        super().__init__()
        require(c > 0, f"The compressed-sigmoid loss's `c` must be above 0, got {c}.")
        self.c = c

    def forward(self, scores: Tensor, labels: Tensor) -> Tensor:
        """Compute the mean loss.

        Args:
            scores: Pair scores of shape (pairs,).
            labels: Shape (pairs,), +1 for the same class and −1 for different classes.

        Returns:
            The scalar loss.
        """
        predictions = 2 * (self.c * scores).sigmoid() - 1
        return (predictions - labels).square().mean()


class Hinge(nn.Module):
    """ReSeND-H's loss, the hinge loss: max(0, δ − lσ).

    Args:
        delta: The margin δ. A pair with lσ above it has zero loss.

    Raises:
        UserError: If `delta` is negative.
    """

    outputs = 1

    def __init__(self, delta: float = 0.01) -> None:
        super().__init__()
        require(delta >= 0, f"The hinge loss's `delta` must be at least 0, got {delta}.")
        self.delta = delta

    def forward(self, scores: Tensor, labels: Tensor) -> Tensor:
        """Compute the mean loss.

        Args:
            scores: Pair scores of shape (pairs,).
            labels: Shape (pairs,), +1 for the same class and −1 for different classes.

        Returns:
            The scalar loss.
        """
        return F.relu(self.delta - labels * scores).mean()
