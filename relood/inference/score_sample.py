"""Scores of known images, from which `fit`, `fit --from` and `calibrate` all compute thresholds and p-values."""

from dataclasses import dataclass, replace

import numpy as np

from relood.inference.conformal import (
    ConformalCalibration,
    compute_conformal_quantiles,
    create_rejection_grid,
    extrapolate_lower_tail,
)


@dataclass(frozen=True, eq=False)
class ScoreSample:
    """The scores of n known images that the detector was not fitted on.

    Attributes:
        scores: (n,) scores, as the detector returns them.
        labels: (n,) predicted labels.
        weights: (n,) weights. A set of near-duplicates weighs at most 1 in total, and a likely outlier less.
        duplicate_ids: (n,) ids of the sets of near-duplicates.
        class_offsets: (classes,) values that are subtracted from the scores of each predicted class.
    """

    scores: np.ndarray
    labels: np.ndarray
    weights: np.ndarray
    duplicate_ids: np.ndarray
    class_offsets: np.ndarray

    @property
    def adjusted_scores(self) -> np.ndarray:
        return self.scores - self.class_offsets[self.labels]

    @property
    def image_count(self) -> int:
        """The number of images, counting near-duplicates once."""
        return len(np.unique(self.duplicate_ids))

    @property
    def class_weights(self) -> np.ndarray:
        """The (classes,) total weight of the images that are predicted as each class."""
        return np.bincount(self.labels, self.weights, len(self.class_offsets))

    def select(self, indices: np.ndarray) -> ScoreSample:
        return replace(
            self,
            scores=self.scores[indices],
            labels=self.labels[indices],
            weights=self.weights[indices],
            duplicate_ids=self.duplicate_ids[indices],
        )

    def calibrate(self, accept: float) -> ConformalCalibration:
        """Estimate the distribution of the adjusted scores, on a grid of rates that includes `accept`."""
        rejection_rates = create_rejection_grid(accept)
        scores = self.adjusted_scores
        quantiles = compute_conformal_quantiles(scores, rejection_rates, self.weights)
        thresholds = quantiles - extrapolate_lower_tail(scores, self.duplicate_ids, rejection_rates)
        return ConformalCalibration(rejection_rates, thresholds, self.class_offsets)

    def compute_threshold(self, accept: float) -> float:
        return self.calibrate(accept).compute_threshold(accept)
