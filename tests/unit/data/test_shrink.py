import io
import json
import os
import shutil
import tarfile
from unittest import mock

import numpy as np
import pytest
from PIL import Image

import relood
from relood.data.decoding import read_image
from relood.data.sources import load_image_list
from relood.data.writers import webdataset
from relood.errors import UserError
from tests.helpers.packed_data import ImageDataset, list_contents, pack_directory, write_parquet, write_tar
from tests.helpers.synthetic_images import COLOR_GRADIENT, read_pixels


def list_pixels(source):
    samples = load_image_list(source)
    return samples.classes, samples.labels.tolist(), [read_image(path)[0].tobytes() for path in samples.paths]


def get_file_version(path):
    return path.stat().st_ino, path.stat().st_ctime_ns


def get_image_heights(directory):
    return {path.relative_to(directory).as_posix(): len(read_pixels(path)) for path in directory.rglob("*.jpg")}


@pytest.fixture(scope="module", autouse=True)
def small_shards_and_one_worker():
    """One worker is a thread, which saves the fork. The tests of worker processes request `two_workers`."""
    with mock.patch.object(webdataset, "IMAGES_PER_SHARD", 10), mock.patch("os.process_cpu_count", return_value=1):
        yield


@pytest.fixture
def two_workers(monkeypatch):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 2)


@pytest.fixture(scope="module")
def original_directory(write_class_images, tmp_path_factory):
    """33 images, which fill four shards."""
    return write_class_images(tmp_path_factory.mktemp("original"), ["10", "9", "sea lion"], count=11)


@pytest.fixture(scope="module")
def shrunk_directory(original_directory, tmp_path_factory):
    return relood.shrink(original_directory, tmp_path_factory.mktemp("shrunk"), 16)


@pytest.fixture
def source(original_directory, tmp_path):
    """A copy of the images that the test may change."""
    return shutil.copytree(original_directory, tmp_path / "source")


@pytest.fixture
def small_source(write_class_images, tmp_path):
    return write_class_images(tmp_path / "source", ["a", "b"], count=1, image_size=64)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_shrink_writes_readable_images_and_reports_unreadable_ones(tmp_path, out, two_workers):
    (tmp_path / "source/a").mkdir(parents=True)
    for name in ("x.png", "x.bmp"):
        Image.fromarray(COLOR_GRADIENT).resize((480, 320)).save(tmp_path / "source/a" / name)
    (tmp_path / "source/a/empty.jpg").touch()
    with pytest.raises(UserError, match=r"empty\.jpg"):
        relood.shrink(tmp_path / "source", out, side=32)
    outputs = sorted((out / "a").iterdir())
    assert [path.name for path in outputs] == ["x.bmp.jpg", "x.png.jpg"]
    assert all(np.abs(read_pixels(path) - COLOR_GRADIENT).mean() < 3 for path in outputs)


def test_shrink_rejects_output_inside_source(small_source):
    with pytest.raises(UserError, match=r"source/small.*overlap.*`out`"):
        relood.shrink(small_source, small_source / "small")


def test_shrink_mirrors_directory(small_source, out):
    relood.shrink(small_source, out, 32)
    assert get_image_heights(out) == {"a/0.png.jpg": 32, "b/0.png.jpg": 32}


def test_shrink_rewrites_outputs_when_side_changes(small_source, out):
    relood.shrink(small_source, out, 32)
    relood.shrink(small_source, out, 48)
    assert get_image_heights(out) == {"a/0.png.jpg": 48, "b/0.png.jpg": 48}


def test_shrink_deletes_orphaned_outputs(small_source, out):
    relood.shrink(small_source, out, 48)
    (small_source / "b/0.png").rename(small_source / "a/1.png")
    relood.shrink(small_source, out, 48)
    assert get_image_heights(out) == {"a/0.png.jpg": 48, "a/1.png.jpg": 48}
    assert not (out / "b").exists()


def test_shrink_rewrites_only_changed_image(small_source, out):
    relood.shrink(small_source, out, 48)
    version = get_file_version(out / "a/0.png.jpg")
    Image.new("RGB", (20, 20)).save(small_source / "b/0.png")
    relood.shrink(small_source, out, 48)
    assert get_image_heights(out) == {"a/0.png.jpg": 48, "b/0.png.jpg": 20}
    assert get_file_version(out / "a/0.png.jpg") == version


def test_shrink_rejects_outputs_of_another_source(small_source, write_class_images, tmp_path, out):
    relood.shrink(small_source, out, 48)
    other_source = write_class_images(tmp_path / "other", ["a"], count=2, seed=1)
    with pytest.raises(UserError, match=r"a/0\.png\.jpg .*other.*`out`"):
        relood.shrink(other_source, out, 48)
    assert get_image_heights(out) == {"a/0.png.jpg": 48, "b/0.png.jpg": 48}


def test_shrink_accepts_outputs_of_moved_source(small_source, tmp_path, out):
    relood.shrink(small_source, out, 48)
    relood.shrink(small_source.rename(tmp_path / "moved"), out, 48)
    assert get_image_heights(out) == {"a/0.png.jpg": 48, "b/0.png.jpg": 48}


def test_shrink_does_not_overwrite_foreign_image(small_source, out):
    relood.shrink(small_source, out, 48)
    Image.new("RGB", (9, 9)).save(out / "a/0.png.jpg")
    with pytest.raises(UserError, match=r"a/0\.png\.jpg .*`out`"):
        relood.shrink(small_source, out, 48)
    assert get_image_heights(out)["a/0.png.jpg"] == 9


def test_shrink_does_not_fsync_each_image(small_source, out):
    with mock.patch("os.fsync") as fsync:
        relood.shrink(small_source, out, 16)
    fsync.assert_not_called()


def test_shrink_repairs_truncated_images(source, out):
    relood.shrink(source, out, 16)
    expected = list_contents(load_image_list(out))
    os.truncate(out / "9/0.png.jpg", 0)
    os.truncate(out / "9/1.png.jpg", 200)
    relood.shrink(source, out, 16)
    assert list_contents(load_image_list(out)) == expected


@pytest.mark.parametrize("shards", [False, True])
@pytest.mark.parametrize("layout", ["nested", "parquet"])
def test_shrink_reads_packed_source(original_directory, shrunk_directory, tmp_path, out, two_workers, layout, shards):
    relood.shrink(pack_directory(original_directory, tmp_path / "packed", layout), out, 16, shards)
    assert list_pixels(out) == list_pixels(shrunk_directory)


def test_shrink_reads_dataset(original_directory, shrunk_directory, out, two_workers):
    relood.shrink(ImageDataset(original_directory), out, 16, shards=True)
    assert list_pixels(out) == list_pixels(shrunk_directory)


@pytest.fixture
def parquet_with_path_like_names(original_directory, tmp_path):
    class_names = ["..", "T-shirt / top", f"{tmp_path}/escaped"]
    rows = [("../../x.png", (original_directory / "9/0.png").read_bytes(), label) for label in range(3)]
    return write_parquet(tmp_path / "source.parquet", rows, class_names), class_names


def test_shrink_keeps_class_directories_inside_output(parquet_with_path_like_names, tmp_path):
    parquet_path, _ = parquet_with_path_like_names
    output_directory = relood.shrink(parquet_path, tmp_path / "parent/out")
    assert [path.parent.parent for path in tmp_path.rglob("*.jpg")] == [output_directory] * 3


def test_shrink_shards_keep_path_like_class_names(parquet_with_path_like_names, out):
    parquet_path, class_names = parquet_with_path_like_names
    relood.shrink(parquet_path, out, shards=True)
    assert load_image_list(out).classes == tuple(sorted(class_names))


def test_shrink_shards_equal_shrunk_directory(original_directory, shrunk_directory, out, run_cli):
    status, _, _ = run_cli("data", "shrink", original_directory, "--out", out, "--side", 16, "--shards")
    assert status == 0
    assert list_contents(load_image_list(out)) == list_contents(load_image_list(shrunk_directory))


def test_shrink_shards_are_standard_webdataset(original_directory, out):
    relood.shrink(original_directory, out, 16, shards=True)
    shard_paths = sorted(out.iterdir())
    assert [path.name for path in shard_paths] == [f"shard-0000{index}-of-00004.tar" for index in range(4)]
    with tarfile.open(shard_paths[-1]) as archive:
        members = [(*member.name.split(".", 1), archive.extractfile(member).read()) for member in archive]
    keys, suffixes, contents = zip(*members, strict=True)
    assert suffixes == ("jpg", "cls", "json") * 3
    assert keys[::3] == keys[1::3] == keys[2::3]
    assert Image.open(io.BytesIO(contents[0])).size == (16, 16)
    assert contents[1] == b"2"
    assert json.loads(contents[2]) == {"label": 2, "class_name": "sea lion"}


def test_shrink_shards_fail_to_load_when_one_is_missing(original_directory, out):
    relood.shrink(original_directory, out, 16, shards=True)
    max(out.iterdir()).unlink()
    with pytest.raises(UserError, match="3 of the 4 shards"):
        load_image_list(out)


def test_shrink_rewrites_only_outdated_shards(source, out):
    relood.shrink(source, out, 16, shards=True)
    shard_paths = sorted(out.iterdir())
    versions = {path: get_file_version(path) for path in shard_paths}
    shard_paths[1].unlink()
    os.truncate(shard_paths[2], 2000)
    Image.new("RGB", (20, 20)).save(source / "sea lion/9.png")
    relood.shrink(source, out, 16, shards=True)
    assert [get_file_version(path) == versions[path] for path in shard_paths] == [True, False, False, False]


def test_shrink_replaces_shards_when_their_count_changes(source, tmp_path, out):
    relood.shrink(source, out, 16, shards=True)
    for path in (source / "9").glob("?.png"):
        path.unlink()
    relood.shrink(source, out, 16, shards=True)
    assert list_pixels(out) == list_pixels(relood.shrink(source, tmp_path / "expected", 16))


def test_shrink_shards_report_unreadable_image_on_every_run(source, out):
    (source / "9/0.png").write_bytes(b"corrupt")
    for _ in range(2):
        with pytest.raises(UserError, match=r"9/0\.png"):
            relood.shrink(source, out, 16, shards=True)
        assert len(load_image_list(out)) == 32


@pytest.mark.parametrize("name", ["shard-00000-of-00004.tar", "other.tar", "image.jpg"])
def test_shrink_shards_do_not_overwrite_foreign_file(original_directory, out, name):
    content = write_tar(out / name, {"1.jpg": b"foreign"}).read_bytes()
    with pytest.raises(UserError, match=f"{name} .*`out`"):
        relood.shrink(original_directory, out, 16, shards=True)
    assert [path.read_bytes() for path in out.iterdir()] == [content]


def test_shrink_rejects_shards_of_another_source(original_directory, small_source, out):
    relood.shrink(original_directory, out, 16, shards=True)
    with pytest.raises(UserError, match=r"-of-00004\.tar .*/source.*`out`"):
        relood.shrink(small_source, out, 16, shards=True)
    assert len(load_image_list(out)) == 33


def test_shrink_accepts_shards_of_moved_source(source, tmp_path, out):
    relood.shrink(source, out, 16, shards=True)
    relood.shrink(source.rename(tmp_path / "moved"), out, 16, shards=True)
    assert len(load_image_list(out)) == 33
