from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import relood
from relood.data.samples import ImageList, PackedPaths
from relood.data_quality.issues import IssueRecord, IssueType
from relood.data_quality.mirrored_copies import add_mirrored_copies, find_mirrored_pairs

MIRROR = Image.Transpose.FLIP_LEFT_RIGHT


def create_images(count):
    patterns = np.random.default_rng(0).integers(256, size=(count, 8, 8, 3), dtype=np.uint8)
    return [Image.fromarray(pattern).resize((64, 48)) for pattern in patterns]


def save_images(directory, images):
    paths = [str(directory / f"{index}.jpg") for index in range(len(images))]
    for path, image in zip(paths, images, strict=True):
        image.save(path, quality=90)
    return paths


def find_pairs(directory, images):
    return find_mirrored_pairs(PackedPaths(save_images(directory, images)))


def test_find_mirrored_pairs_finds_resized_copy_in_each_orientation(tmp_path):
    originals = create_images(20)
    copies = [originals[method].transpose(method).resize((40, 40)) for method in Image.Transpose]
    assert find_pairs(tmp_path, originals + copies) == sorted(zip(Image.Transpose, range(20, 27), strict=True))


def test_find_mirrored_pairs_skips_unreadable_images(tmp_path):
    (image,) = create_images(1)
    paths = save_images(tmp_path, [image, image.transpose(MIRROR)])
    assert find_mirrored_pairs(PackedPaths([str(tmp_path / "missing.jpg"), *paths])) == [(1, 2)]


def test_find_mirrored_pairs_ignores_blank_images(tmp_path):
    assert find_pairs(tmp_path, [Image.new("RGB", (32, 32), "gray")] * 3) == []


def test_find_mirrored_pairs_ignores_similar_symmetric_images(tmp_path):
    scene, *details = create_images(4)
    symmetric_scene = Image.blend(scene, scene.transpose(MIRROR), 0.5)
    assert find_pairs(tmp_path, [Image.blend(symmetric_scene, detail, 0.1) for detail in details]) == []


def test_find_mirrored_pairs_ignores_similar_images_in_two_orientations(tmp_path):
    scene, *details = create_images(21)
    images = [Image.blend(scene, detail, 0.1) for detail in details]
    images[10:] = [image.transpose(MIRROR) for image in images[10:]]
    assert find_pairs(tmp_path, [*images, images[0].transpose(MIRROR)]) == [(0, 20)]


def test_add_mirrored_copies_lists_both_images_only_across_classes(tmp_path):
    originals = create_images(2)
    paths = save_images(tmp_path, originals + [image.transpose(MIRROR) for image in originals])
    images = ImageList.from_class_names(paths, ["ant", "ant", "ant", "bee"])
    assert add_mirrored_copies([IssueRecord(3, IssueType.LABEL_ERROR, 0, None)], images) == [
        IssueRecord(3, IssueType.LABEL_ERROR, 0, 1),
        IssueRecord(1, IssueType.NEAR_DUPLICATE, None, 3),
        IssueRecord(2, IssueType.NEAR_DUPLICATE, None, 0),
    ]


@pytest.mark.parametrize("as_embeddings", [False, True], ids=["images", "embeddings"])
def test_audit_reports_mirrored_copy(tmp_path, make_tiny_model, as_embeddings):
    images = create_images(4)
    paths = save_images(tmp_path, [*images, images[0].transpose(MIRROR)])
    support, model = (paths, ["ant", "ant", "bee", "bee", "ant"]), make_tiny_model()
    if as_embeddings:
        relood.embed(support, tmp_path / "support.npz", model)
        support = tmp_path / "support.npz"
    findings = [finding for finding in relood.audit(support, model) if finding.copy_of]
    assert [(Path(finding.path).name, Path(finding.copy_of).name) for finding in findings] == [("4.jpg", "0.jpg")]
