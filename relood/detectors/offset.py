"""Measure a common offset of features. If it is large, all their cosines round to 1 in float32.

The offset ratio is the norm of the center of the L2-normalized features, divided by their distance to that center. It
is about 1 for a pretrained encoder.
"""

from collections.abc import Callable

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from relood.data.samples import select_evenly_spaced

MAX_FLOAT32_OFFSET_RATIO = 32.0
"""The offset ratio up to which the differences between float32 cosines have about four significant digits."""

# The number of features from which an offset is estimated.
_SAMPLE_SIZE = 1024
# The number of features that are read first. They are enough to rule out an offset in ordinary features.
_SCREENING_SAMPLE_SIZE = 16
# The quantile of the distances to the center. Neither a few outliers nor a majority of near-duplicates changes it much.
_SPREAD_QUANTILE = 0.9


def estimate_excess_offset(
    read: Callable[[np.ndarray], Tensor], feature_count: int, max_ratio: float = MAX_FLOAT32_OFFSET_RATIO
) -> Tensor | None:
    """Estimate the vector whose subtraction from L2-normalized features lowers their offset ratio to `max_ratio`.

    Args:
        read: A function from m indices to (m, d) features.
        feature_count: The number of features.
        max_ratio: The largest offset ratio that is left unchanged.

    Returns:
        A (d,) vector, or None if the ratio is at most `max_ratio` or the features are identical.
    """
    sample = F.normalize(read(select_evenly_spaced(feature_count, _SCREENING_SAMPLE_SIZE)))
    # Two features within 1 / max_ratio of the center are within twice that of each other.
    if (sample - sample.roll(1, 0)).norm(dim=1).median() > 2 / max_ratio:
        return None
    sample = F.normalize(read(select_evenly_spaced(feature_count, _SAMPLE_SIZE)))
    center = sample.quantile(0.5, 0)
    spread = (sample - center).norm(dim=1).quantile(_SPREAD_QUANTILE)
    kept_fraction = max_ratio * spread / center.norm()
    return (1 - kept_fraction) * center if 0 < kept_fraction < 1 else None
