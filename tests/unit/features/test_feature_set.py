from dataclasses import replace

import numpy as np
import torch

from relood.features.feature_set import LazyFeatures


def create_features(values):
    """Return images whose single feature, digest and contrast all equal their entry in `values`."""
    values = np.array(values)
    return LazyFeatures.from_tensor(torch.tensor(values).float()[:, None], values, values.astype(np.float32))


def test_lazy_features_take_selects_features_and_metadata():
    selected = create_features([10, 11, 12, 13]).take(np.array([3, 0, 2])).take(np.array([2, 0]))
    assert selected[:].flatten().tolist() == selected.digests.tolist() == selected.contrasts.tolist() == [12, 13]


def test_lazy_features_concatenate_preserves_requested_order():
    combined = create_features([10, 11]).concatenate(create_features([20, 21, 22]))
    assert combined.digests.tolist() == combined.contrasts.tolist() == [10, 11, 20, 21, 22]
    assert combined[np.array([4, 0, 2, 1])].flatten().tolist() == [22, 10, 20, 11]


def test_lazy_features_match_digests_accepts_current_and_legacy_digests():
    features = replace(create_features([10, 11, 12]), legacy_digests=np.array([20, 21, 22]))
    is_stored, is_matched = features.take(np.array([2, 1, 0])).match_digests(np.array([10, 99, 21, 21]))
    assert is_stored.tolist() == [False, True, True]
    assert is_matched.tolist() == [True, False, True, True]
