"""Conformal calibration: map scores to p-values, and acceptance rates to thresholds."""

import math

import numpy as np
import torch
from torch import Tensor, nn

# The smallest p-value that is reported.
_MIN_REJECTION_RATE = 1e-6
# Logarithmic steps up to 0.1%, then steps of 0.1%.
_REJECTION_GRID = np.concatenate([np.geomspace(_MIN_REJECTION_RATE, 1e-3, 13), np.linspace(1e-3, 1, 1000)])
# Rates are rounded to this many decimals, so that 1 − 0.95 equals the grid's 0.05.
_RATE_DECIMALS = 12
# The exponential tail is fitted to the lowest third of the scores.
_TAIL_DIVISOR = 3


class ConformalCalibration(nn.Module):
    """A piecewise linear estimate of the score distribution of new known images.

    Args:
        rejection_rates: (k,) ascending fractions of known images.
        thresholds: (k,) ascending scores, below which those fractions are expected to fall.
        class_offsets: (classes,) values that are subtracted from the detector's score, by predicted class. All other
            scores here are those after the subtraction.
    """

    def __init__(
        self, rejection_rates: Tensor | np.ndarray, thresholds: Tensor | np.ndarray, class_offsets: Tensor | np.ndarray
    ) -> None:
        super().__init__()
        self.rejection_rates = nn.Buffer(torch.as_tensor(rejection_rates).double())
        self.thresholds = nn.Buffer(torch.as_tensor(thresholds).double())
        self.class_offsets = nn.Buffer(torch.as_tensor(class_offsets).double())

    def forward(self, scores: Tensor) -> Tensor:
        """Return the (n,) p-values of (n,) `scores`."""
        # Written with comparisons, since ONNX has neither searchsorted nor interp.
        reached_counts = (scores[:, None] >= self.thresholds).sum(1)
        lower = (reached_counts - 1).clamp(min=0)
        upper = reached_counts.clamp(max=len(self.thresholds) - 1)
        gaps = self.thresholds[upper] - self.thresholds[lower]
        fractions = (scores - self.thresholds[lower]) / gaps.where(gaps > 0, 1)
        return self.rejection_rates[lower] + fractions * (self.rejection_rates[upper] - self.rejection_rates[lower])

    def compute_threshold(self, accept: float) -> float:
        """Return the score that a fraction `accept` of new known images is expected to reach."""
        rejection_rates = self.rejection_rates.cpu().numpy()
        thresholds = self.thresholds.cpu().numpy()
        return float(np.interp(_to_rejection_rate(accept), rejection_rates, thresholds))

    def compute_acceptance_rate(self, threshold: float) -> float:
        """Return the fraction of new known images that are expected to reach `threshold`."""
        return 1 - float(self(self.thresholds.new_tensor([threshold])))

    def with_class_offsets(self, class_offsets: np.ndarray) -> ConformalCalibration:
        return ConformalCalibration(self.rejection_rates, self.thresholds, class_offsets)


def create_rejection_grid(accept: float) -> np.ndarray:
    """Return the rejection rates at which thresholds are stored, including exactly 1 − `accept`."""
    return np.union1d(_REJECTION_GRID.round(_RATE_DECIMALS), _to_rejection_rate(accept))


def compute_conformal_quantiles(
    scores: np.ndarray, rejection_rates: np.ndarray, weights: np.ndarray | None = None
) -> np.ndarray:
    """Return the scores below which the fractions `rejection_rates` of new known images fall.

    A new score is equally likely to fall in each of the n + 1 gaps between n held-out `scores`, so the k-th lowest
    of them rejects k / (n + 1). Quantiles between two ranks are interpolated.
    """
    order = np.argsort(scores)
    sorted_weights = np.ones(len(scores)) if weights is None else weights[order]
    ranks = np.cumsum(sorted_weights)
    return np.interp(rejection_rates, ranks / (ranks[-1] + 1), scores[order])


def extrapolate_lower_tail(scores: np.ndarray, duplicate_ids: np.ndarray, rejection_rates: np.ndarray) -> np.ndarray:
    """Return how far below the lowest score the quantile of each rate lies, assuming an exponential tail.

    The distance is 0 for rates of 1 / (n + 1) and above. Each set of near-duplicates counts as one of the n scores.
    """
    _, set_indices = np.unique(duplicate_ids, return_inverse=True)
    mean_scores = np.sort(np.bincount(set_indices, scores) / np.bincount(set_indices))
    tail = mean_scores[: max(2, len(mean_scores) // _TAIL_DIVISOR)]
    scale = np.mean(tail[-1] - tail[:-1])
    return scale * -np.log((len(mean_scores) + 1) * rejection_rates).clip(max=0)


def compute_duplicate_weights(duplicate_ids: np.ndarray) -> np.ndarray:
    """Return a weight for each image, such that each set of near-duplicates has a total weight of 1."""
    return 1 / np.bincount(duplicate_ids)[duplicate_ids]


def clip_to_achievable_rate(accept: float, image_count: int) -> float:
    """Return the acceptance rate nearest to `accept` that `image_count` distinct calibration images guarantee."""
    return min(max(accept, 1 / (image_count + 1)), image_count / (image_count + 1))


def count_required_images(accept: float) -> int:
    """Return the minimum number of distinct calibration images that guarantees the rate `accept`."""
    return math.ceil(round(accept / (1 - accept), 6))


def _to_rejection_rate(accept: float) -> float:
    return max(round(1 - accept, _RATE_DECIMALS), 10.0**-_RATE_DECIMALS)
