"""Bootstrap confidence intervals for AUROC and FPR95, paired across tasks and methods."""

import zlib

import numpy as np

from relood.metrics.ranking import RankedScores

# Exponential weights are quantized to this many equally likely values, so that each is stored in one byte.
_WEIGHT_LEVEL_COUNT = 256
_WEIGHT_BY_LEVEL = -np.log((np.arange(_WEIGHT_LEVEL_COUNT) + 0.5) / _WEIGHT_LEVEL_COUNT)
# The number of float64 weights (resamples × images) in memory at a time.
_WEIGHT_CHUNK_SIZE = 1 << 18
# The quantiles that bound a central 95% interval.
_INTERVAL_QUANTILES = (0.025, 0.975)


class BayesianBootstrap:
    """Rubin's Bayesian bootstrap, which weights images instead of drawing them with replacement.

    Every weight is positive, so each resample has both known and unknown images. An image has the same weights in
    every task and method that uses it, which keeps their resampled metrics paired.

    Args:
        image_count: The number of distinct images in all tasks.
        resample_count: The number of resamples.
        seed: Seed of the weights.
    """

    def __init__(self, image_count: int, resample_count: int = 1000, seed: int = 0) -> None:
        rng = np.random.default_rng(seed)
        self._weight_levels = rng.integers(_WEIGHT_LEVEL_COUNT, size=(resample_count, image_count), dtype=np.uint8)

    def resample_metrics(self, ranking: RankedScores, image_indices: np.ndarray) -> np.ndarray:
        """Compute one task's AUROC and FPR95 in every resample.

        Args:
            ranking: The task's scores.
            image_indices: For each score, the index of its image, below `image_count`. Shape (images,).

        Returns:
            An array of shape (2, resample_count), with AUROC in row 0 and FPR95 in row 1.
        """
        resample_count = len(self._weight_levels)
        resamples_per_chunk = max(1, _WEIGHT_CHUNK_SIZE // len(image_indices))
        chunks = []
        for start in range(0, resample_count, resamples_per_chunk):
            levels = self._weight_levels[start : start + resamples_per_chunk]
            weights = _WEIGHT_BY_LEVEL[levels[:, image_indices]]
            chunks.append(ranking.compute_weighted_metrics(weights.T))
        metrics = np.hstack(chunks)
        metrics[0] -= _sample_pseudo_observation_error(ranking, resample_count)
        return metrics


def _sample_pseudo_observation_error(ranking: RankedScores, resample_count: int) -> np.ndarray:
    """Sample the AUROC lost to one randomly ranked pseudo-observation in each of the known and unknown sets.

    Near an AUROC of 1, the error comes from a few misranked images, and a sample without them cannot resample them.
    The result has zero mean. Its seed is derived from the ranking, so two methods with the same ranking get the same
    values and their difference is exactly 0.
    """
    auroc = ranking.compute_auroc()
    seed = zlib.crc32(f"{auroc} {ranking.compute_aupr_known()}".encode())
    centered_weights = np.random.default_rng(seed).exponential(size=(2, resample_count)) - 1
    set_sizes = np.array([len(ranking.known_scores), len(ranking.unknown_scores)]) + 1
    weight_fractions = centered_weights / set_sizes[:, None]
    return (auroc - 0.5) * weight_fractions.sum(0)


def sample_mean_error(values: np.ndarray, resample_count: int) -> np.ndarray:
    """Sample the error of a mean over repeated runs from Student's t distribution.

    The random draws depend only on the number of repeats, so two methods with the same seeds stay paired.

    Args:
        values: Metric values of shape (metrics, repeats).
        resample_count: The number of errors to sample for each metric.

    Returns:
        Errors of shape (metrics, resample_count), to be added to the resampled metrics. They are 0 for one repeat.
    """
    metric_count, repeat_count = values.shape
    if repeat_count < 2:
        return np.zeros((metric_count, resample_count))
    rng = np.random.default_rng(repeat_count)
    normal_draws = rng.normal(size=(repeat_count, resample_count))
    chi_square_draws = rng.chisquare(repeat_count - 1, resample_count)
    deviations = values - values.mean(1, keepdims=True)
    return deviations @ (normal_draws / np.sqrt(repeat_count * chi_square_draws))


def compute_confidence_interval(resampled: np.ndarray) -> tuple[float, float]:
    """Compute the central 95% percentile interval.

    Args:
        resampled: Resampled values of one metric, of shape (resamples,).

    Returns:
        The lower and the upper bound.
    """
    lower, upper = np.quantile(resampled, _INTERVAL_QUANTILES)
    return float(lower), float(upper)


def compute_rate_interval(resampled: np.ndarray) -> tuple[float, float]:
    """Compute the central 95% percentile interval of a metric that lies between 0 and 1.

    Args:
        resampled: Resampled values of shape (resamples,). Values outside [0, 1] are clipped.

    Returns:
        The lower and the upper bound.
    """
    return compute_confidence_interval(resampled.clip(0, 1))
