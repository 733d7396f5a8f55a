import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

from relood.data.readers import registry, tar
from relood.data.readers.index_cache import IndexEntry, get_index_directory, load_or_build_index
from relood.data.sources import load_image_list
from tests.helpers.packed_data import list_contents, write_tar

EXPECTED = [("a", b"1"), ("b", b"2")]


@pytest.fixture
def shard(tmp_path, monkeypatch):
    monkeypatch.setenv("RELOOD_CACHE", str(tmp_path / "cache"))
    return write_tar(tmp_path / "s.tar", {"b/1.jpg": b"2", "a/1.jpg": b"1"})


def count_scans(shard, expected=EXPECTED):
    """Load the shard as a new process would."""
    registry._readers.clear()
    with mock.patch.object(tar, "scan_tar", wraps=tar.scan_tar) as scan:
        assert list_contents(load_image_list(shard)) == expected
    return scan.call_count


def test_index_cache_scans_shard_once_for_each_version(shard):
    assert [count_scans(shard), count_scans(shard)] == [1, 0]
    entry_count = len(list(get_index_directory().iterdir()))
    write_tar(shard, {"c/1.jpg": b"3" * 20_000, "a/1.jpg": b"1"})
    assert count_scans(shard, [("a", b"1"), ("c", b"3" * 20_000)]) == 1
    assert len(list(get_index_directory().iterdir())) == entry_count


@pytest.mark.parametrize("damage", [lambda data: data[:-3], lambda data: data[:-1] + b"\x7f", lambda data: b""])
def test_index_cache_rebuilds_damaged_entries(shard, damage):
    count_scans(shard)
    for file in get_index_directory().glob("*.index"):
        file.write_bytes(damage(file.read_bytes()))
    assert [count_scans(shard), count_scans(shard)] == [1, 0]


def test_index_cache_works_when_unwritable(shard, tmp_path, caplog):
    (tmp_path / "cache").touch()  # unlike permissions, this stops root too
    assert count_scans(shard) == 1
    assert caplog.text.count("Cannot store indexes") == 1


def test_load_or_build_index_builds_once_for_concurrent_callers(shard):
    build = mock.Mock(side_effect=lambda: time.sleep(0.1) or IndexEntry("built", {"values": np.arange(3)}))
    with ThreadPoolExecutor(3) as pool:
        entries = list(pool.map(lambda _: load_or_build_index("key", 1, build, lock=True), range(3)))
    assert build.call_count == 1
    assert [(entry.metadata, entry.arrays["values"].tolist()) for entry in entries] == [("built", [0, 1, 2])] * 3


def test_cache_clear_removes_only_indexes(shard, run_cli):
    count_scans(shard)
    (get_index_directory() / "mine.index").touch()
    assert "shard indexes" in run_cli("cache")[1]
    assert run_cli("cache", "clear")[0] == 0
    assert [file.name for file in get_index_directory().iterdir()] == ["mine.index"]
