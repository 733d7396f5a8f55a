"""Evaluate a fitted detector on labeled images, at its own threshold and at several others."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np

from relood.data.samples import ImageList
from relood.data.sources import load_image_list
from relood.data.suite import Split, Suite, Task
from relood.errors import require
from relood.evaluation.encoding import encode_images, warn_about_overlap
from relood.evaluation.results import (
    ClassAcceptance,
    OperatingPoint,
    Results,
    TaskResult,
    TaskScores,
    build_model_metadata,
)
from relood.evaluation.tasks import append_metrics, compute_task_metrics
from relood.features.feature_set import LazyFeatures
from relood.features.options import ExtractionOptions
from relood.files import StrPath
from relood.fingerprints import compute_checksum, compute_dataset_fingerprint
from relood.inference.fitted_detector import FittedDetector, load
from relood.metrics import BayesianBootstrap

# The acceptance rates whose thresholds are evaluated in addition to the detector's own.
_REPORTED_ACCEPTANCE_RATES = (0.5, 0.8, 0.9, 0.95, 0.98, 0.99)
# The metrics that rank known images against unknown ones, which are undefined unless the test set has both.
_UNDEFINED_METRICS: dict[str, Any] = dict.fromkeys(
    ("auroc", "auroc_interval", "fpr95", "fpr95_interval", "fpr95_openood", "aupr_known", "aupr_unknown")
)

log = logging.getLogger(__name__)


def evaluate_fitted_detector(
    source: StrPath | FittedDetector,
    test: Any,
    accept: float | None,
    data_root: StrPath | None,
    seed: int,
    options: ExtractionOptions,
    require_ranking: bool,
) -> Results:
    """Evaluate `source` on `test`. With `require_ranking`, reject a test set that lacks known or unknown images."""
    require(test is not None, "`test` is required; set it to labeled images of the detector's classes and of others.")
    fitted = load(source)
    if accept is not None:
        fitted = fitted.accepting(accept)
    images = load_image_list(test, data_root, split="test")
    is_known = images.map_labels([*fitted.metadata["support_classes"], *fitted.classes]) >= 0
    has_ranking = is_known.any() and not is_known.all()
    missing_type = "unknown" if is_known.any() else "known"
    require(
        has_ranking or not require_ranking, f"A report requires {missing_type} images, but {test} has none; omit `out`."
    )
    if not is_known.any():
        log.warning(
            "Every test image counts as unknown: no class of %s ('%s', …) is a class of the detector ('%s', …).",
            test,
            images.classes[0],
            fitted.classes[0],
        )

    if options.precision == "auto":
        options = replace(options, precision=fitted.precision)
    encoded = encode_images(fitted.model, images.paths, fitted.transform, options, fitted.threshold.device)
    scores, predicted_labels = fitted.predict_dataset(encoded)
    is_accepted = scores >= float(fitted.threshold)
    overlap_indices = _find_feature_bank_overlap(fitted, encoded.features)
    warn_about_overlap(images.paths.take(overlap_indices))

    task = _build_test_task(images, is_known)
    suite = Suite("custom", fitted.transform.mode, images.paths, [task])
    label = "detector" if isinstance(source, FittedDetector) else str(source)
    model_metadata = build_model_metadata(fitted.model, options.precision)
    # Detectors that share an encoder must count as different models in a report.
    model_metadata["weights"] = compute_checksum(scores, float(fitted.threshold))
    task_scores = TaskScores(scores, is_known, np.arange(len(images)))
    results = Results(
        suite=suite.name,
        signature=suite.compute_signature(),
        view=suite.resize_mode,
        seed=seed,
        shots=None,
        precision=options.precision,
        images=list(images.paths),
        source=str(test),
        content=compute_dataset_fingerprint(suite, encoded.features.legacy_digests),
        models={label: model_metadata},
        scores=[task_scores],
    )
    # A classifier-based detector has no label for a support class that its classifier lacks.
    true_labels = images.map_labels(fitted.classes)
    result_fields: dict[str, Any] = {
        "model": label,
        "detector": fitted.metadata["detector"],
        "comparisons": fitted.metadata["comparisons"],
        "accuracy": _compute_accuracy(predicted_labels[is_known], true_labels[is_known]),
        "overlap": len(overlap_indices),
        "known_accepted": _compute_rate(is_accepted[is_known]),
        "unknown_accepted": _compute_rate(is_accepted[~is_known]),
        "asked_acceptance": fitted.metadata["asked_acceptance"],
        "classes": _compute_class_acceptance(images, is_known, is_accepted, predicted_labels, true_labels),
        "thresholds": _compute_operating_points(fitted, scores, is_known),
    }
    if has_ranking:
        bootstrap = BayesianBootstrap(len(images), seed=seed)
        append_metrics(results, [compute_task_metrics(task, task_scores, bootstrap, **result_fields)])
    else:
        results.results.append(
            TaskResult(task=task.name, group=task.group, draw=0, **_UNDEFINED_METRICS, **result_fields)
        )
    return results


def _find_feature_bank_overlap(fitted: FittedDetector, features: LazyFeatures) -> np.ndarray:
    """Return the indices of the test images that the detector was fitted on."""
    stored_digests = fitted.feature_bank.digests.numpy() if fitted.feature_bank else np.empty(0, np.int64)
    is_stored, _ = features.match_digests(stored_digests)
    return np.flatnonzero(is_stored)


def _build_test_task(images: ImageList, is_known: np.ndarray) -> Task:
    """Build a task with an empty support set."""
    indices = np.arange(len(images))
    all_images = Split(images, indices)
    return Task("test", "all", all_images.take(indices[:0]), all_images.take(indices[is_known]), indices[~is_known])


def _compute_operating_points(
    fitted: FittedDetector, scores: np.ndarray, is_known: np.ndarray
) -> tuple[OperatingPoint, ...]:
    thresholds = {}
    if fitted.calibration is not None:  # a detector from 0.1.0 stores only one threshold
        thresholds = {rate: fitted.calibration.compute_threshold(rate) for rate in _REPORTED_ACCEPTANCE_RATES}
    thresholds[fitted.metadata["asked_acceptance"]] = float(fitted.threshold)
    return tuple(
        OperatingPoint(
            asked_acceptance=rate,
            threshold=threshold,
            known_accepted=_compute_rate(scores[is_known] >= threshold),
            unknown_accepted=_compute_rate(scores[~is_known] >= threshold),
        )
        for rate, threshold in sorted(thresholds.items())
    )


def _compute_class_acceptance(
    images: ImageList,
    is_known: np.ndarray,
    is_accepted: np.ndarray,
    predicted_labels: np.ndarray,
    true_labels: np.ndarray,
) -> dict[str, ClassAcceptance]:
    acceptance = {}
    for label, class_name in enumerate(images.classes):
        indices = images.indices_by_class[label]
        acceptance[class_name] = ClassAcceptance(
            known=bool(is_known[indices[0]]),
            images=len(indices),
            accepted=float(is_accepted[indices].mean()),
            accuracy=_compute_accuracy(predicted_labels[indices], true_labels[indices]),
        )
    return acceptance


def _compute_accuracy(predicted_labels: np.ndarray, true_labels: np.ndarray) -> float | None:
    """Return None if there are no labels, or if one is -1, which the detector cannot predict."""
    return None if (true_labels < 0).any() else _compute_rate(predicted_labels == true_labels)


def _compute_rate(flags: np.ndarray) -> float | None:
    return float(flags.mean()) if len(flags) else None
