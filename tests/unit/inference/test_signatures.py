import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from relood.inference.signatures import compute_signatures, match_signatures


@given(feature_dim=st.integers(16, 200), log_scale=st.integers(-4, 4), offset=st.sampled_from([0, 1000]))
def test_match_signatures_finds_only_same_images(feature_dim, log_scale, offset):
    rng = np.random.default_rng(feature_dim)
    stored, new = rng.normal(offset, 1, (2, 100, feature_dim))
    queries = np.concatenate([stored + rng.normal(0, 0.01, stored.shape), new])
    signatures = (compute_signatures((features * 10.0**log_scale).astype("f4")) for features in (queries, stored))
    assert match_signatures(*signatures).tolist() == [*range(100), *[-1] * 100]


def test_signature_projection_is_pinned():
    """Detector files store signatures. These are the first values of NumPy's legacy generator for seed 0."""
    assert compute_signatures(np.eye(1, 4, dtype="f4"))[0, :2].tolist() == pytest.approx([1.7640523, 0.4001572])
