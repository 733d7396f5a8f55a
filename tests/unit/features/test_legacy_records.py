from contextlib import suppress
from functools import partial

import numpy as np
import pytest
from numpy.lib.recfunctions import drop_fields

from relood import UserError
from relood.data.samples import PackedPaths
from relood.data.transforms import EvaluationTransform
from relood.features import legacy_records
from relood.features.cache import FeatureStore
from relood.features.extraction import extract_features
from relood.features.options import ExtractionOptions
from tests.helpers.synthetic_images import GRAY_GRADIENT, write_samples

STALE_FEATURE = 5


@pytest.fixture
def extract(make_tiny_model, monkeypatch, tmp_path):
    """Extracts an 8-bit and a 16-bit image, from a cache that has both in the layout of 0.2.0 with `STALE_FEATURE`."""
    monkeypatch.setenv("RELOOD_CACHE", str(tmp_path / "cache"))
    paths = PackedPaths(write_samples(tmp_path, [GRAY_GRADIENT, GRAY_GRADIENT + np.uint16(29300)]))
    arguments = make_tiny_model(), paths, EvaluationTransform("squash", 32), ExtractionOptions(workers=0)
    write = FeatureStore.write

    def write_legacy_records(store, records):
        records["features"] = STALE_FEATURE
        write(store, drop_fields(records, ["content_digest", "decoding"]))

    with monkeypatch.context() as patch, suppress(UserError):  # the 16-bit image remains a cache miss
        patch.setattr(FeatureStore, "write", write_legacy_records)
        extract_features(*arguments, project=False)
    return partial(extract_features, *arguments, project=False)


def test_extract_features_reuses_only_8_bit_legacy_records(extract):
    assert (extract()[:] == STALE_FEATURE).all(1).tolist() == [True, False]


def test_extract_features_rewrites_many_legacy_records_once(extract, monkeypatch):
    monkeypatch.setattr(legacy_records, "_MIN_RECORDS_TO_REWRITE", 1)
    expected = extract()
    monkeypatch.setattr(legacy_records, "read_content", None)
    actual = extract()
    assert actual[:].equal(expected[:])
    assert actual.digests.tolist() == expected.digests.tolist()
    assert actual.legacy_digests.tolist() == expected.legacy_digests.tolist()
