from pathlib import Path

import pytest

from relood.data.samples import UNLABELED
from relood.data.sources import list_distinct_images, list_images_in_read_order, load_image_list, load_image_lists
from relood.errors import UserError
from tests.helpers.file_trees import list_relative_images, touch_files
from tests.helpers.packed_data import write_tar


@pytest.fixture
def partly_labeled_shard(tmp_path):
    return write_tar(tmp_path / "s.tar", {"a.jpg": b"", "a.cls": b"cat", "b.jpg": b""})


@pytest.mark.parametrize(("stored", "typed"), [("café", "cafe\u0301"), ("cafe\u0301", "café")])
def test_load_image_list_matches_unicode_form_on_disk(tmp_path, stored, typed):
    touch_files(tmp_path, f"{stored}/{stored}.png")
    (tmp_path / "list.txt").write_text(f"{typed}/{typed}.png a")
    for source in ("list.txt", typed):
        assert list(load_image_list(tmp_path / source).paths) == [f"{tmp_path}/{stored}/{stored}.png"]


def test_load_image_list_rejects_name_of_released_dataset():
    with pytest.raises(UserError, match=r"ImageDataset-0\.dataset .* in memory; pass it from Python again"):
        load_image_list("ImageDataset-0.dataset")


@pytest.mark.parametrize("labels", ["required", "all_or_none"])
def test_load_image_list_rejects_missing_label(partly_labeled_shard, labels):
    with pytest.raises(UserError, match=r"s\.tar#b\.jpg has no label"):
        load_image_list(partly_labeled_shard, labels=labels)


@pytest.mark.parametrize(("labels", "class_name"), [("optional", "cat"), ("best_effort", UNLABELED)])
def test_load_image_list_tolerates_missing_label(partly_labeled_shard, tmp_path, labels, class_name):
    samples = load_image_list(partly_labeled_shard, labels=labels)
    assert list_relative_images(samples, tmp_path) == [("s.tar#b.jpg", UNLABELED), ("s.tar#a.jpg", class_name)]


def test_load_image_list_accepts_unlabeled_shard_with_all_or_none(tmp_path):
    samples = load_image_list(write_tar(tmp_path / "s.tar", {"a.jpg": b""}), labels="all_or_none")
    assert list_relative_images(samples, tmp_path) == [("s.tar#a.jpg", UNLABELED)]


def test_load_image_lists_accepts_single_image(tmp_path):
    touch_files(tmp_path, "single.jpg", "set/a/1.jpg")
    image_lists = load_image_lists(["single.jpg", "set"], tmp_path, "best_effort")
    images = [list_relative_images(samples, tmp_path) for samples in image_lists]
    assert images == [[("single.jpg", UNLABELED)], [("set/a/1.jpg", "a")]]


def test_list_distinct_images_selects_evenly_without_repeats(tmp_path):
    touch_files(tmp_path, *(f"{index}.jpg" for index in range(5)))
    paths = list_distinct_images([tmp_path, tmp_path / "0.jpg"], None, max_count=3)
    assert [Path(path).name for path in paths] == ["0.jpg", "2.jpg", "4.jpg"]


def test_list_images_in_read_order_keeps_relative_and_missing_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    touch_files(tmp_path, "set/b/1.jpg", "set/a.jpg")
    assert list(list_images_in_read_order("set")) == ["set/a.jpg", "set/b/1.jpg"]
    assert list(list_images_in_read_order("missing.jpg")) == ["missing.jpg"]


@pytest.mark.parametrize(
    "text", ["b.jpg\na.jpg\n", "b.jpg Dog\na.jpg dog\n", "path,width,height\nb.jpg,3,4\na.jpg,5,6\n"]
)
def test_list_images_in_read_order_reads_list_file(tmp_path, text):
    (tmp_path / "list").write_text(text)
    assert list(list_images_in_read_order(tmp_path / "list")) == [str(tmp_path / "b.jpg"), str(tmp_path / "a.jpg")]


@pytest.mark.parametrize("content", [b"\xff\xd8\xff\xe1\0\0original.jpg ", b"Notes\n"])
def test_list_images_in_read_order_returns_other_file_as_image(tmp_path, content):
    (tmp_path / "upload").write_bytes(content)
    assert list(list_images_in_read_order(tmp_path / "upload")) == [str(tmp_path / "upload")]
