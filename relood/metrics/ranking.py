"""Ranking metrics for OOD detection: AUROC, FPR95, AUPR and the ROC curve.

They depend only on the order of the scores, so scores of any magnitude are safe. Tied scores share a rank.
"""

import numpy as np
from numpy.typing import ArrayLike

from relood.errors import require


class RankedScores:
    """The scores of known and unknown images, sorted once for all metrics.

    Known images are the positives, unless a method says otherwise.

    Args:
        scores: One score for each image, higher for known images. Shape (images,).
        is_known: Whether each image is known (in-distribution). Shape (images,).

    Attributes:
        known_scores: The scores of the known images, in ascending order.
        unknown_scores: The scores of the unknown images, in ascending order.

    Raises:
        UserError: If the shapes differ, a score is NaN, or there are no known or no unknown images.
    """

    def __init__(self, scores: ArrayLike, is_known: ArrayLike) -> None:
        scores = np.asarray(scores, np.float64)
        is_known = np.asarray(is_known, bool)
        _validate_scores(scores, is_known)
        order = np.argsort(scores)
        self._known_indices = order[is_known[order]]
        self._unknown_indices = order[~is_known[order]]
        self.known_scores = scores[self._known_indices]
        self.unknown_scores = scores[self._unknown_indices]
        # For each known score, the number of unknown scores below it, and below or equal to it.
        self._unknown_below = np.searchsorted(self.unknown_scores, self.known_scores, "left")
        self._unknown_below_or_tied = np.searchsorted(self.unknown_scores, self.known_scores, "right")

    def compute_auroc(self) -> float:
        """Compute the area under the ROC curve.

        Returns:
            The probability that a known image scores higher than an unknown one, with ties counted as half.
        """
        auroc, _ = self._compute_unweighted_metrics()
        return auroc

    def compute_fpr95(self) -> float:
        """Compute the false positive rate at a true positive rate of 95%.

        Returns:
            The fraction of unknown images at or above the highest threshold that accepts 95% of the known images.
        """
        _, fpr95 = self._compute_unweighted_metrics()
        return fpr95

    def compute_fpr95_openood(self) -> float:
        """Compute FPR95 in OpenOOD's convention, with unknown images as the positives.

        Returns:
            The fraction of known images that are rejected when 95% of the unknown images are rejected.
        """
        return self._swap_positives().compute_fpr95()

    def compute_aupr_known(self) -> float:
        """Compute the area under the precision-recall curve, with known images as the positives.

        Returns:
            The average precision.
        """
        true_positives = len(self.known_scores) - np.searchsorted(self.known_scores, self.known_scores, "left")
        false_positives = len(self.unknown_scores) - self._unknown_below
        return float(np.mean(true_positives / (true_positives + false_positives)))

    def compute_aupr_unknown(self) -> float:
        """Compute the area under the precision-recall curve, with unknown images as the positives.

        Returns:
            The average precision.
        """
        return self._swap_positives().compute_aupr_known()

    def compute_roc_curve(self) -> tuple[np.ndarray, np.ndarray]:
        """Compute the ROC curve, from (0, 0) to (1, 1).

        Returns:
            The false positive rates and the true positive rates, each of shape (distinct scores + 1,).
        """
        thresholds = np.unique(np.concatenate([self.known_scores, self.unknown_scores]))[::-1]
        fpr = 1 - np.searchsorted(self.unknown_scores, thresholds) / len(self.unknown_scores)
        tpr = 1 - np.searchsorted(self.known_scores, thresholds) / len(self.known_scores)
        return np.append(0, fpr), np.append(0, tpr)

    def compute_weighted_metrics(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Compute AUROC and FPR95 for several sets of sample weights.

        Args:
            weights: Shape (images, resamples), with the images in the order of the constructor's `scores`.

        Returns:
            AUROC and FPR95, each of shape (resamples,).
        """
        resample_count = weights.shape[1]
        known_weights = weights[self._known_indices].astype(np.float64)
        known_cumulative = known_weights.cumsum(0)
        known_total = known_cumulative[-1]
        # Row k is the total weight of the k lowest unknown scores.
        unknown_cumulative = np.zeros((len(self.unknown_scores) + 1, resample_count))
        np.cumsum(weights[self._unknown_indices], axis=0, out=unknown_cumulative[1:])
        unknown_total = unknown_cumulative[-1]

        # Lower unknown scores are counted twice and tied ones once, hence the 2 in the divisor.
        outranked = unknown_cumulative[self._unknown_below] + unknown_cumulative[self._unknown_below_or_tied]
        auroc = np.einsum("ij,ij->j", known_weights, outranked) / (2 * known_total * unknown_total)

        # The threshold is the highest known score that rejects at most 1/20 of the known weight.
        threshold_indices = (known_cumulative <= known_total / 20).sum(0)
        unknown_rejected = unknown_cumulative[self._unknown_below[threshold_indices], np.arange(resample_count)]
        return auroc, 1 - unknown_rejected / unknown_total

    def _compute_unweighted_metrics(self) -> tuple[float, float]:
        image_count = len(self.known_scores) + len(self.unknown_scores)
        auroc, fpr95 = self.compute_weighted_metrics(np.ones((image_count, 1)))
        return float(auroc[0]), float(fpr95[0])

    def _swap_positives(self) -> RankedScores:
        """Return the ranking of the negated scores, with the unknown images as the positives."""
        scores = np.concatenate([self.unknown_scores, self.known_scores])
        is_unknown = np.arange(len(scores)) < len(self.unknown_scores)
        return RankedScores(-scores, is_unknown)


def _validate_scores(scores: np.ndarray, is_known: np.ndarray) -> None:
    require(
        scores.ndim == 1 and scores.shape == is_known.shape,
        f"`scores` and `is_known` must both have the shape (images,), got {scores.shape} and {is_known.shape}.",
    )
    nan_count = np.isnan(scores).sum()
    require(nan_count == 0, f"{nan_count} of {len(scores)} scores are NaN, so the scores cannot be ranked.")
    known_count = is_known.sum()
    require(
        0 < known_count < len(scores),
        f"The metrics need both known and unknown images, got {known_count} known of {len(scores)}.",
    )
