"""Synthetic features for tests of detectors and data quality checks: Gaussian noise around class centers."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from relood.detectors import Support, create_detector

TINY_MODEL_FEATURE_DIM = 96
"""The feature dimension of the fixture `make_tiny_model`."""


class ClusterTask(NamedTuple):
    """Support features and their labels, and query features from both known and unknown classes."""

    features: Tensor
    labels: Tensor
    queries: Tensor

    @property
    def support(self):
        return Support(self.features, self.labels)

    def fit_detector(self, spec, model=None):
        return create_detector(spec, model).fit(self.support)

    def score_queries(self, spec, model=None):
        return self.fit_detector(spec, model).score_all(self.queries)


def make_anisotropic_task(seed=0, class_count=3, class_size=4, feature_dim=20):
    """Make balanced classes whose noise differs by dimension, and 30 queries from those and two unknown classes."""
    query_count = 30
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(class_count).repeat(class_size)
    centers = torch.randn(class_count + 2, feature_dim, generator=generator)
    noise_std = torch.linspace(0.2, 1, feature_dim)
    noise = noise_std * torch.randn(query_count + len(labels), feature_dim, generator=generator)
    query_labels = torch.arange(query_count) % len(centers)
    return ClusterTask(centers[labels] + noise[query_count:], labels, centers[query_labels] + noise[:query_count])


def make_isotropic_task(class_sizes, feature_dim=24, seed=0, noise_std=0.5):
    """Make classes of `class_sizes` with a common offset, and 40 queries from those and as many unknown classes."""
    generator = torch.Generator().manual_seed(seed)
    centers = 1 + torch.randn(2 * len(class_sizes), feature_dim, generator=generator)

    def sample_features(labels):
        return centers[labels] + noise_std * torch.randn(len(labels), feature_dim, generator=generator)

    labels = torch.arange(len(class_sizes)).repeat_interleave(torch.tensor(class_sizes))
    query_labels = torch.arange(40) % len(centers)
    return ClusterTask(sample_features(labels), labels, sample_features(query_labels))


def sample_class_features(rng, labels, center_std=1.0, feature_dim=64):
    """Sample a NumPy feature for each of `labels`, with unit noise around its class's center."""
    centers = center_std * rng.normal(size=(np.max(labels) + 1, feature_dim))
    return centers[labels] + rng.normal(size=(len(labels), feature_dim))
