"""Cross-validate a detector on its support set, for its threshold and for the performance that `fit` reports."""

import logging
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from relood.data.samples import ClassIndex
from relood.data_quality.duplicates import DuplicateGroups
from relood.errors import require
from relood.fitting.class_offsets import SimulatedClass, add_small_class_offsets, simulate_small_classes
from relood.fitting.class_probability import fit_temperature
from relood.fitting.held_out import ScoredImages, SubsetScorer, cross_validate
from relood.fitting.performance_estimate import (
    HeldOutClasses,
    estimate_class_acceptance,
    find_confusions,
    hold_out_classes,
)
from relood.fitting.support_set import CleanedSupportSet
from relood.inference.conformal import compute_duplicate_weights
from relood.inference.performance_estimate import PerformanceEstimate
from relood.inference.score_sample import ScoreSample

# The number of consecutive segments that a class is split into if it is one correlated group.
_SEGMENTS_PER_CLASS = 3

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class SupportValidation:
    """The held-out scores of a support set.

    Attributes:
        support_set: The support set.
        classes: The class names that a prediction can have.
        held_out: The images that were held out.
        class_scores: Their (n, classes) class scores, if the detector has any.
        sample: Their scores with weights and class offsets, which determine the threshold.
        held_out_classes: The result of leave-classes-out cross-validation, if it applies.
        small_classes: The simulated scores of each small class, by label.
    """

    support_set: CleanedSupportSet
    classes: list[str]
    held_out: ScoredImages
    class_scores: Tensor | None
    sample: ScoreSample
    held_out_classes: HeldOutClasses | None
    small_classes: dict[int, SimulatedClass]

    @classmethod
    def from_scorer(
        cls, scorer: SubsetScorer, support_set: CleanedSupportSet, classes: list[str], accept: float
    ) -> SupportValidation:
        groups = _split_single_group_classes(support_set.groups, scorer.labels)
        require(
            len(np.unique(groups.group_ids)) > scorer.support.class_count,
            "`support` must have a class with at least 2 distinct images; add images.",
        )
        held_out, class_scores = cross_validate(scorer, groups.group_ids)
        weights = compute_duplicate_weights(groups.duplicate_ids) * (1 - support_set.outlier_probabilities)
        indices = held_out.indices
        sample = ScoreSample(
            held_out.scores,
            held_out.predictions,
            weights[indices],
            groups.duplicate_ids[indices],
            np.zeros(len(classes)),
        )
        held_out_classes = hold_out_classes(scorer, support_set.find_strict_groups())
        small_classes = simulate_small_classes(scorer, groups.group_ids)
        unknown = held_out_classes.unknown if held_out_classes else None
        sample = add_small_class_offsets(sample, scorer.labels[indices], small_classes, unknown, accept)
        return cls(support_set, classes, held_out, class_scores, sample, held_out_classes, small_classes)

    @property
    def true_labels(self) -> np.ndarray:
        """The index in `classes` of each held-out image's class, or −1 if a classifier has no such output."""
        images = self.support_set.images
        labels = images.labels if self.classes == list(images.classes) else images.map_labels(self.classes)
        return labels[self.held_out.indices]

    def fit_class_temperature(self) -> float | None:
        """Return the temperature of the class probabilities, or None without class scores or true labels."""
        labels = self.true_labels
        if self.class_scores is None or (labels < 0).any():
            return None
        return fit_temperature(self.class_scores, labels, self.sample.weights)

    def estimate_performance(self, threshold: float, class_offsets: np.ndarray) -> PerformanceEstimate:
        """Estimate the performance of the detector that is stored with `threshold` and `class_offsets`."""
        auroc = unknown_accepted = accuracy = None
        if self.held_out_classes:
            auroc, unknown, class_fraction = self.held_out_classes
            weights = compute_duplicate_weights(self.support_set.groups.duplicate_ids)[unknown.indices]
            is_accepted = unknown.scores - class_offsets[unknown.predictions] >= threshold
            # Each class is another chance for an unknown image to be accepted, and the folds had fewer classes.
            unknown_accepted = 1 - float(np.average(~is_accepted, weights=weights)) ** (1 / class_fraction)
        confusions = []
        labels = self.true_labels
        if len(self.classes) > 1 and (labels >= 0).all():
            accuracy = float(np.average(self.held_out.predictions == labels, weights=self.sample.weights))
            confusions = find_confusions(labels, self.held_out.predictions, self.classes)
        class_acceptance = self._estimate_class_acceptance(threshold, class_offsets)
        return PerformanceEstimate(auroc, unknown_accepted, accuracy, confusions, class_acceptance)

    def _estimate_class_acceptance(self, threshold: float, class_offsets: np.ndarray) -> dict[str, float]:
        images = self.support_set.images
        weights = self.sample.weights
        is_accepted = self.held_out.scores - class_offsets[self.held_out.predictions] >= threshold
        prior_rates = np.full(len(images.classes), np.average(is_accepted, weights=weights))
        for label, simulated in self.small_classes.items():
            prior_rates[label] = simulated.compute_acceptance_rate(threshold, class_offsets[label])
        rates = estimate_class_acceptance(images.labels[self.held_out.indices], is_accepted, weights, prior_rates)
        return dict(zip(images.classes, rates.tolist(), strict=True))


def _split_single_group_classes(groups: DuplicateGroups, labels: np.ndarray) -> DuplicateGroups:
    """If every class is one correlated group, split each into consecutive segments so that some can be held out."""
    class_index = ClassIndex(labels)
    group_count = len(np.unique(groups.group_ids))
    if group_count > len(class_index) or len(labels) == len(class_index):
        return groups
    log.warning(
        "Each class is one group of near-duplicates, so the acceptance rate holds only for equally similar images; "
        "add more varied images."
    )
    segment_ids = np.empty(len(labels), np.int64)
    for label, size in enumerate(class_index.sizes):
        segments = np.arange(size) * _SEGMENTS_PER_CLASS // size
        segment_ids[class_index[label]] = label * _SEGMENTS_PER_CLASS + segments
    return DuplicateGroups(segment_ids, segment_ids)
