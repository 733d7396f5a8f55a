"""The records that scoring returns: predictions and their summary."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from relood.errors import require
from relood.inference.metadata import CalibrationMetadata

# The probability that the rejections of known images stay within `compute_rejection_limit`.
_REJECTION_LIMIT_CONFIDENCE = 0.98


def validate_acceptance_rate(accept: float) -> None:
    require(0 < accept < 1, f"`accept` must be between 0 and 1, such as 0.95, got {accept:g}.")


class RankedClass(NamedTuple):
    """A class name, and the probability that an image belongs to it, given that the image is known."""

    name: str
    probability: float


@dataclass(frozen=True)
class Prediction:
    """A detector's result for one image.

    Attributes:
        path: The image's path, or None for an image in memory.
        score: The detector's score; a higher one means known. NaN for an unreadable file.
        known: Whether `score` reaches the threshold, that is, whether the image is in-distribution.
        nearest_class: The predicted class name, also for a rejected image. None for an unreadable file.
        error: The reason why the file is unreadable, or None.
        p_value: The conformal p-value: the fraction of new known images that would score as low. NaN for an
            unreadable file, and for a detector from 0.1.0.
        class_probability: The calibrated probability that `nearest_class` is correct, given that the image is known.
            None for an unreadable file, and for a detector without class probabilities.
        top_classes: With `top_k`, the (name, probability) pairs of the most probable classes, from `nearest_class` on.
        cluster: With `html`, the number of the review page's cluster that a rejected image belongs to, or None.
    """

    path: str | None
    score: float
    known: bool
    nearest_class: str | None
    error: str | None = None
    p_value: float = math.nan
    class_probability: float | None = None
    top_classes: tuple[RankedClass, ...] = ()
    cluster: int | None = None


class PredictionSummary:
    """Counts predictions by nearest class, and compares the rejections with those expected of known images."""

    def __init__(self, metadata: CalibrationMetadata) -> None:
        self.rejection_rate = 1 - metadata["asked_acceptance"]
        self.calibration_count = metadata["calibration_images"]
        self.accepted: Counter[str | None] = Counter()
        self.rejected: Counter[str | None] = Counter()
        self.unreadable_count = 0

    @property
    def scored_count(self) -> int:
        return self.accepted.total() + self.rejected.total()

    def add(self, prediction: Prediction) -> None:
        if prediction.error:
            self.unreadable_count += 1
        elif prediction.known:
            self.accepted[prediction.nearest_class] += 1
        else:
            self.rejected[prediction.nearest_class] += 1

    def compute_rejection_limit(self) -> int:
        """Return the 98% quantile of the number of rejections if every scored image is known.

        The threshold's true rejection rate is Beta-distributed, given its finite calibration set, so the number is
        beta-binomial.
        """
        alpha = self.rejection_rate * (self.calibration_count + 1)
        beta = (1 - self.rejection_rate) * (self.calibration_count + 1)
        # Build the distribution from the ratios P(k + 1) / P(k): importing scipy takes longer than an ONNX prediction.
        counts = np.arange(self.scored_count)
        remaining = self.scored_count - counts
        ratios = remaining * (counts + alpha) / (counts + 1) / (remaining - 1 + beta)
        unnormalized_log_pmf = np.append(0, np.log(ratios).cumsum())
        log_cdf = np.logaddexp.accumulate(unnormalized_log_pmf)
        return int(np.searchsorted(log_cdf, log_cdf[-1] + math.log(_REJECTION_LIMIT_CONFIDENCE)))

    def __str__(self) -> str:
        rejected_count = self.rejected.total()
        expected_count = self.rejection_rate * self.scored_count
        text = (
            f"Rejected {rejected_count:,} of {self.scored_count:,} images; "
            f"{expected_count:,.1f} are expected if all are known."
        )
        if rejected_count > self.compute_rejection_limit():
            text += (
                " That is more than chance: the images have new classes or a domain shift; review the rejected ones."
            )
        if self.unreadable_count:
            text += f" {self.unreadable_count:,} more could not be read."
        return text
