"""Temperature scaling: turn a detector's class scores into calibrated class probabilities."""

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import minimize_scalar
from torch import Tensor

# The temperature is searched within this many natural logarithms of the typical gap between the top two scores.
_LOG_SEARCH_RADIUS = 8


def fit_temperature(class_scores: Tensor, labels: np.ndarray, weights: np.ndarray) -> float:
    """Return the temperature T for which softmax(`class_scores` / T) has the lowest cross-entropy.

    Args:
        class_scores: (n, classes) scores of held-out images.
        labels: (n,) true labels.
        weights: (n,) weights of the images.
    """
    if class_scores.shape[1] == 1:
        return 1
    scores = class_scores.double()
    true_labels = torch.from_numpy(labels)
    other_labels = scores.scatter(1, true_labels[:, None], -torch.inf).argmax(1)
    # As in Platt scaling, one pseudo-error keeps the probabilities below 1 if every image is classified correctly.
    error_rate = 1 / (weights.sum() + 2)

    def compute_loss(log_temperature: float) -> float:
        logits = scores / np.exp(log_temperature)
        true_losses = F.cross_entropy(logits, true_labels, reduction="none")
        other_losses = F.cross_entropy(logits, other_labels, reduction="none")
        return float(np.average(true_losses.lerp(other_losses, error_rate).numpy(), weights=weights))

    top_scores = scores.topk(2).values
    center = np.log(float((top_scores[:, 0] - top_scores[:, 1]).mean()) or 1)
    bounds = (center - _LOG_SEARCH_RADIUS, center + _LOG_SEARCH_RADIUS)
    return float(np.exp(minimize_scalar(compute_loss, bounds=bounds, method="bounded").x))
