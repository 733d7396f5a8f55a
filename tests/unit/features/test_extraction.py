import zlib
from functools import partial

import pytest
import torch

from relood.data.samples import PackedPaths
from relood.data.transforms import EvaluationTransform
from relood.features.extraction import extract_features, extract_readable_features
from relood.features.options import ExtractionOptions


@pytest.fixture(scope="module")
def extract(make_tiny_model):
    transform = EvaluationTransform("squash", 32)
    return partial(extract_features, make_tiny_model(), transform=transform, options=ExtractionOptions(workers=0))


def test_extract_readable_features_skips_missing_and_corrupt_images(extract, color_dataset, tmp_path):
    first, second = (str(color_dataset / f"test/{name}/0.png") for name in ("ant", "bee"))
    missing, corrupt = str(tmp_path / "missing.png"), str(tmp_path / "corrupt.png")
    (tmp_path / "corrupt.png").write_bytes(b"corrupt")
    failures = {}
    features, indices = extract_readable_features(
        PackedPaths([missing, first, corrupt, second]), extract, failures.update
    )
    assert indices.tolist() == [1, 3]
    assert failures.keys() == {missing, corrupt}
    assert torch.equal(features[:], extract(PackedPaths([first, second]))[:])


def test_extract_readable_features_returns_none_without_readable_images(extract, tmp_path):
    features, indices = extract_readable_features(PackedPaths([str(tmp_path / "missing.png")]), extract, {}.update)
    assert features is None
    assert indices.tolist() == []


def test_extract_features_distinguishes_files_with_equal_size_and_crc(extract, tmp_path):
    paths = []
    for index, value in enumerate([10, 200, 10]):
        content = b"P5 4 4 255\n" + bytes([value] * 16)
        paths.append(tmp_path / f"{index}.pgm")
        # Any content that ends in its own CRC-32 has the same CRC-32.
        paths[-1].write_bytes(content + zlib.crc32(content).to_bytes(4, "little"))
    features = extract(PackedPaths(map(str, paths)))
    assert features.legacy_digests.tolist() == [31 << 32 | 0x2144DF1C] * 3
    assert features.digests[0] == features.digests[2] != features.digests[1]
