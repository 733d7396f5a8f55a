"""Post-hoc detectors that compute the energy after scaling or pruning the activations, or pruning the weights."""

from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from relood.detectors.logits import Energy
from relood.detectors.support import Support
from relood.errors import require
from relood.utils.linalg import select_top_k

# Bounds the exponent of the scale factor, which is unbounded for features with negative values.
_MAX_SCALE_EXPONENT = 60
# Prevents a division by zero in the scale factor.
_MIN_TOP_ACTIVATION_SUM = 1e-30


class _PercentileEnergy(Energy):
    """An energy detector with the option `percentile`."""

    def __init__(self, percentile: float) -> None:
        super().__init__()
        require(0 <= percentile < 100, f"`percentile` must be at least 0 and below 100, got {percentile:g}.")
        self.percentile = percentile


class Scale(_PercentileEnergy):
    """Energy of features scaled by how little of their sum is in the top activations (Xu et al. 2024).

    The features z are multiplied by exp(Σ z / Σ of the activations above `percentile`).

    Args:
        percentile: The percentile of each image's activations above which one is a top activation.
    """

    def __init__(self, percentile: float = 85.0) -> None:
        super().__init__(percentile)

    def score(self, features: Tensor) -> Tensor:
        top_activations = _select_top_activations(features, self.percentile)
        return self.compute_energy(features * _compute_scale_factors(features, top_activations))


class ASH(_PercentileEnergy):
    """Energy of the top activations, with the others set to zero (Djurisic et al. 2023).

    Args:
        percentile: The percentage of each image's activations that is set to zero.
        variant: `s` scales the top activations as `scale` does, `b` sets them to one value that preserves the sum of
            all activations, and `p` leaves them unchanged.
    """

    def __init__(self, percentile: float = 90.0, variant: Literal["s", "b", "p"] = "s") -> None:
        super().__init__(percentile)
        self.variant = variant

    def score(self, features: Tensor) -> Tensor:
        top_activations = _select_top_activations(features, self.percentile)
        is_top = features >= top_activations.amin(1, keepdim=True)
        if self.variant == "b":
            fill_values = features.sum(1, keepdim=True) / is_top.sum(1, keepdim=True)
            return self.compute_energy(is_top * fill_values)
        pruned_features = features * is_top
        if self.variant == "s":
            pruned_features.mul_(_compute_scale_factors(features, top_activations))
        return self.compute_energy(pruned_features)


class DICE(_PercentileEnergy):
    """Energy through the weights that contribute most on the support set (Sun and Li 2022).

    The contribution of the weight Wₖᵢ is Wₖᵢ μᵢ, for the mean support feature μ.

    Args:
        percentile: The percentage of the last layer's weights that is set to zero.
    """

    mask: Tensor
    """A (K, d) buffer: true for the weights that are kept."""

    def __init__(self, percentile: float = 70.0) -> None:
        super().__init__(percentile)

    def learn(self, support: Support) -> None:
        contributions = self.weight * support.compute_mean()
        threshold = float(np.percentile(contributions.cpu().numpy(), self.percentile))
        self.mask = nn.Buffer(torch.gt(contributions, threshold))

    def score(self, features: Tensor) -> Tensor:
        return self.compute_energy(features, self.mask)


def _select_top_activations(features: Tensor, percentile: float) -> Tensor:
    """Select each image's activations above `percentile`, and at least one, in no order."""
    feature_dim = features.shape[1]
    pruned_count = round(feature_dim * percentile / 100)
    return select_top_k(features, max(1, feature_dim - pruned_count))


def _compute_scale_factors(features: Tensor, top_activations: Tensor) -> Tensor:
    """Compute the (n, 1) factors exp(Σ features / Σ top_activations)."""
    top_sums = top_activations.sum(1, keepdim=True).clamp(min=_MIN_TOP_ACTIVATION_SUM)
    exponents = features.sum(1, keepdim=True) / top_sums
    return exponents.clamp(max=_MAX_SCALE_EXPONENT).exp()
