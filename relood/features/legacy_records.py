"""Reuse the feature cache records of 0.2.0, which have no content digest and do not name their decoding."""

from contextlib import suppress
from itertools import batched

import numpy as np

from relood.data.decoding import depends_on_spec, read_content
from relood.data.digests import compute_content_digest
from relood.data.readers.registry import compute_read_order
from relood.data.samples import PackedPaths
from relood.errors import UserError
from relood.features.cache import CacheLookup, FeatureStore
from relood.features.job import MAX_SHARD_SIZE

# From this many images upward, the verified records are written as new shards, so that later runs read no image.
_MIN_RECORDS_TO_REWRITE = 256


class LegacyRecordVerifier:
    """Completes such records from the images at `paths`, whose cache keys are `keys`, without decoding them."""

    def __init__(self, paths: PackedPaths, keys: np.ndarray) -> None:
        self._paths = paths
        self._keys = keys
        self._digests: dict[int, int | None] = {}

    def verify(self, lookup: CacheLookup, store: FeatureStore, feature_dim: int) -> None:
        """Fill in the digests of the unverified records of `lookup`, and turn the invalid ones into cache misses."""
        indices = np.flatnonzero(lookup.is_unverified)
        if not len(indices):
            return
        for index in indices[compute_read_order(self._paths.take(indices))].tolist():
            if index not in self._digests:
                self._digests[index] = _compute_digest(self._paths[index])
            if (digest := self._digests[index]) is None:
                lookup.shard_indices[index] = -1
            else:
                lookup.digests[index] = digest
        valid_indices = indices[~lookup.is_missing[indices]]
        if len(valid_indices) >= _MIN_RECORDS_TO_REWRITE:
            with suppress(UserError):  # a shared cache may be read-only
                self._rewrite(lookup, valid_indices, store, feature_dim)

    def _rewrite(self, lookup: CacheLookup, valid_indices: np.ndarray, store: FeatureStore, feature_dim: int) -> None:
        for indices in map(np.array, batched(valid_indices, MAX_SHARD_SIZE, strict=False)):
            store.add(
                self._keys[indices],
                lookup.read_features(indices, feature_dim),
                digest=lookup.legacy_digests[indices],
                content_digest=lookup.digests[indices],
                contrast=lookup.contrasts[indices],
            )


def _compute_digest(path: str) -> int | None:
    """Return the image's content digest, or None if it is unreadable or its pixels depend on the `DecodeSpec`."""
    with suppress(OSError, ValueError, UserError):
        content = read_content(path)
        if not depends_on_spec(path, content):
            return compute_content_digest(bytes(content))
    return None
