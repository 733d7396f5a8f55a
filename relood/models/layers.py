"""Wrappers that pool or combine the outputs of encoders, and projection layers."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Standard deviation of the pooling weights, as a fraction of the feature map's size.
_CENTER_POOLING_STD = 2 / 7


class CenterWeightedPooling(nn.Module):
    """Pools a timm network's feature map with Gaussian weights, because the subject is usually near the center."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        feature_maps = self.network.forward_features(images)
        map_size = feature_maps.shape[-1]
        coordinates = (torch.arange(map_size, device=feature_maps.device) + 0.5) / map_size - 0.5
        squared_distances = coordinates[:, None] ** 2 + coordinates**2
        weights = torch.exp(-squared_distances / (2 * _CENTER_POOLING_STD**2))
        return self.network.forward_head(feature_maps * (weights / weights.mean()))


class DistilledTokenConcat(nn.Module):
    """Concatenates a distilled transformer's class and distillation tokens, which have separate classifiers."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        return self.network.forward_features(images)[:, :2].flatten(1)


class UntracedModule(nn.Module):
    """Marks a user's module that could not be traced, and therefore cannot be optimized or saved.

    Args:
        network: The module, which runs unmodified and on contiguous inputs.
        trace_error: The reason why tracing failed.
        min_batch_size: 2 if `network` fails on a single image, or else 1.
    """

    def __init__(self, network: nn.Module, trace_error: str, min_batch_size: int = 1) -> None:
        super().__init__()
        self.network = network
        self.trace_error = trace_error
        self.min_batch_size = min_batch_size

    def forward(self, images: Tensor) -> Tensor:
        return encode_padded(self.network, images.contiguous(), self.min_batch_size)


class EncoderEnsemble(nn.Module):
    """Concatenates the L2-normalized features of several `Model` instances.

    Its input is unnormalized pixels at the largest member's size, which are resized for the other members.
    """

    def __init__(self, members: list[Any]) -> None:
        super().__init__()
        self.members: Any = nn.ModuleList(members)

    def forward(self, pixels: Tensor) -> Tensor:
        return concatenate_normalized([member(resize_pixels(pixels, member.size)) for member in self.members])


class FeatureStandardization(nn.Module):
    """Standardizes each feature vector to zero mean and unit variance: layer norm without parameters."""

    def forward(self, features: Tensor) -> Tensor:
        return F.layer_norm(features, features.shape[-1:])


class ResidualLinearProjection(nn.Module):
    """L2-normalizes and centers features, and adds a linear correction that is initialized to zero."""

    def __init__(self, feature_dim: int) -> None:
        super().__init__()
        self.centre = nn.Buffer(torch.zeros(feature_dim))  # this spelling is a state-dict key
        self.correction = nn.Parameter(torch.zeros(feature_dim, feature_dim))

    def forward(self, features: Tensor) -> Tensor:
        centered = F.normalize(features) - self.centre
        return centered + centered @ self.correction


def encode_padded(encode: Callable[[Tensor], Tensor], images: Tensor, min_batch_size: int) -> Tensor:
    """Return `encode(images)`. A single image is first repeated to `min_batch_size`, except during export."""
    if min_batch_size > 1 and not torch.compiler.is_exporting() and len(images) == 1:
        return encode(torch.cat([images] * min_batch_size))[:1]
    return encode(images)


def concatenate_normalized(features: list[Tensor]) -> Tensor:
    """L2-normalize each tensor of shape (n, feature_dim) in float32, and concatenate them along dimension 1."""
    return torch.cat([F.normalize(member_features.float()) for member_features in features], 1)


def resize_pixels(pixels: Tensor, size: int) -> Tensor:
    """Resize square `pixels` to the shape (n, 3, size, size).

    The values are rounded to integers, like the uint8 pixels that cached features are computed from. The gradient
    passes straight through the rounding.
    """
    if pixels.shape[-1] == size:
        return pixels
    interpolated = F.interpolate(pixels.float(), size, mode="bilinear", antialias=True)
    return interpolated + (interpolated.round() - interpolated).detach()
