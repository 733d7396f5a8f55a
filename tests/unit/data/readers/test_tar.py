import gzip
import lzma
import os
import resource
import tarfile
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from relood.data.decoding import UnreadableImageError, read_content, read_image
from relood.data.sources import load_image_list
from relood.errors import UserError
from relood.fingerprints import get_image_sizes
from tests.helpers.packed_data import encode_tar, list_contents, write_tar

MEMBERS = {"a/1.jpg": b"x" * 700, "a/2.jpg": b"y" * 512, "b/1.jpg": b"z"}


@pytest.mark.parametrize(
    ("name", "transform", "message"),
    [
        ("s.tar.gz", gzip.compress, r"s\.tar\.gz is compressed.*decompress"),
        ("s.tar", gzip.compress, r"s\.tar is compressed.*decompress"),
        ("s.tar", lzma.compress, r"s\.tar is compressed"),
        ("s.tar", lambda content: b"<html>" * 200, r"s\.tar is not a tar file"),
        ("s.tar", lambda content: content[:1536] + b"X" + content[1537:], r"s\.tar has a damaged header at byte 1,536"),
        ("s.tar", lambda content: content[:1536] + bytes(5 << 20), r"s\.tar is truncated"),
        ("s.tar", lambda content: encode_tar({"cat.tar": content[:1536]}), r"s\.tar#cat\.tar is truncated"),
    ],
)
def test_tar_reader_names_unreadable_shard(tmp_path, name, transform, message):
    (tmp_path / name).write_bytes(transform(encode_tar(MEMBERS)))
    for source in (tmp_path / name, tmp_path):
        with pytest.raises(UserError, match=message):
            load_image_list(source)


def test_tar_reader_handles_links_and_hidden_members(tmp_path, caplog):
    members = {
        "./a": (tarfile.DIRTYPE, ""),
        "./a/1.JPG": b"1",
        "./a/._1.JPG": b"resource fork",
        "./a/forward.jpg": (tarfile.SYMTYPE, "../b/2.png"),
        "./b/2.png": b"2",
        "./b/hard.jpg": (tarfile.LNKTYPE, "./a/1.JPG"),
        "./b/outside.jpg": (tarfile.SYMTYPE, "/elsewhere/3.jpg"),
        "__MACOSX/a/1.jpg": b"resource fork",
    }
    samples = load_image_list(write_tar(tmp_path / "SET.TAR", members))
    assert list_contents(samples) == [("a", b"1"), ("a", b"2"), ("b", b"2"), ("b", b"1")]
    assert samples.paths[0] == f"{tmp_path}/SET.TAR#a/1.JPG"
    assert "Skipped 1 files" in caplog.text
    assert "outside.jpg" in caplog.text


def test_tar_reader_uses_last_of_appended_members(tmp_path):
    (tmp_path / "s.tar").write_bytes(encode_tar(MEMBERS) + encode_tar({"b/1.jpg": b"new"}))
    assert list_contents(load_image_list(tmp_path / "s.tar"))[2:] == [("b", b"new")]


@pytest.mark.parametrize("is_replaced", [False, True])
def test_tar_reader_detects_changed_shard(tmp_path, is_replaced):
    shard = write_tar(tmp_path / "s.tar", MEMBERS)
    assert read_content(f"{shard}#b/1.jpg") == b"z"
    write_tar(tmp_path / "new.tar" if is_replaced else shard, {"b/1.jpg": b"changed", "c/1.jpg": b"x" * 20_000})
    if is_replaced:
        (tmp_path / "new.tar").replace(shard)
    assert read_content(f"{shard}#b/1.jpg") == b"changed"
    with pytest.raises(UnreadableImageError, match="no such image"):
        read_image(f"{shard}#a/1.jpg")
    os.truncate(shard, 1024)
    with pytest.raises(UnreadableImageError, match="is truncated"):
        read_image(f"{shard}#b/1.jpg")


def test_tar_reader_stays_under_descriptor_limit_in_threads(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = 2 * len(os.listdir("/dev/fd")) + 40  # noqa: PTH208
    expected = {}
    for index in range(limit + 10):
        shard = write_tar(tmp_path / f"{index}.tar", {"1.jpg": b"%d" % index})
        expected[f"{shard}#1.jpg"] = b"%d" % index
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limits[1]))
    try:
        with mock.patch("os.fsync"), ThreadPoolExecutor(4) as pool:
            assert list(pool.map(read_content, [*expected] * 3)) == [*expected.values()] * 3
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_get_image_sizes_stats_each_shard_once(tmp_path):
    paths = load_image_list(write_tar(tmp_path / "s.tar", MEMBERS)).paths
    with mock.patch("os.stat", wraps=os.stat) as stat:
        assert get_image_sizes(paths).tolist() == [700, 512, 1]
    assert stat.call_count == 1


def test_read_content_prefers_file_named_like_member(tmp_path):
    (tmp_path / "old.tar#1.jpg").write_bytes(b"file")
    assert read_content(f"{tmp_path}/old.tar#1.jpg") == b"file"
