import numpy as np
import pytest
from PIL import Image

from relood.data.samples import ImageList
from relood.data_quality.issues import IssueRecord, IssueType
from relood.data_quality.pixel_verification import verify_duplicates_by_pixels


@pytest.fixture
def paths(tmp_path):
    """Two different images, a resized copy of the first, and a cropped copy of the second."""
    rng = np.random.default_rng(0)
    first, second = (Image.fromarray(rng.integers(256, size=(8, 8), dtype=np.uint8)).resize((64, 64)) for _ in range(2))
    images = [first, second, first.resize((40, 40)), second.crop((1, 1, 64, 64))]
    paths = [str(tmp_path / f"{index}.jpg") for index in range(len(images))]
    for path, image in zip(paths, images, strict=True):
        image.save(path)
    return paths


def verify_as_duplicates_of_first(paths, class_names):
    """Return the verified `duplicate_index` of each image whose features match those of image 0."""
    issues = [IssueRecord(index, IssueType.NEAR_DUPLICATE, None, duplicate_index=0) for index in range(1, len(paths))]
    verified_issues = verify_duplicates_by_pixels(issues, ImageList.from_class_names(paths, class_names))
    return {issue.image_index: issue.duplicate_index for issue in verified_issues}


def test_verify_duplicates_keeps_only_images_with_matching_pixels(paths):
    assert verify_as_duplicates_of_first(paths, ["ant"] * 4) == {2: 0, 3: 1}


def test_verify_duplicates_prefers_match_in_other_class(paths):
    assert verify_as_duplicates_of_first([paths[0], paths[0], paths[2]], ["ant", "ant", "bee"]) == {1: 2, 2: 0}
