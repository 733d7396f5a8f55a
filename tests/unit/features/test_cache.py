import errno
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from relood.features.cache import ANY_DECODING, KEY_DTYPE, FeatureStore

KEYS = np.array([b"a", b"b"], KEY_DTYPE)


def open_store():
    return FeatureStore({"model": "test"})


@pytest.fixture
def shard_path(monkeypatch, tmp_path):
    monkeypatch.setenv("RELOOD_CACHE", str(tmp_path))
    store = open_store()
    store.add(KEYS, np.eye(2), decoding=np.array([ANY_DECODING, 7]))
    return next(store.directory.glob("*.npy"))


@pytest.mark.parametrize(("decoding", "expected"), [(7, [False, False]), (8, [False, True])])
def test_look_up_matches_decoding(shard_path, decoding, expected):
    assert open_store().look_up(KEYS, decoding).is_missing.tolist() == expected


@pytest.mark.parametrize(
    "error", [OSError(errno.EMFILE, ""), OSError(errno.EIO, ""), PermissionError(errno.EACCES, ""), MemoryError()]
)
def test_look_up_keeps_valid_shard_after_system_error(shard_path, error):
    with mock.patch("numpy.load", side_effect=error), suppress(type(error)):
        open_store().look_up(KEYS)
    assert not open_store().look_up(KEYS, 7).is_missing.any()


def test_look_up_deletes_shard_with_damage_at_any_offset(shard_path):
    content = shard_path.read_bytes()
    header_end = content.index(b"}")
    damaged_contents = [content[:size] for size in range(0, len(content), 16)]
    damaged_contents += [content[:index] + b"(" + content[index + 1 :] for index in range(0, header_end, 3)]
    for damaged in {*damaged_contents, content[:-1] + b"\xff", b"PK\x03\x04"} - {content}:
        shard_path.write_bytes(damaged)
        assert open_store().look_up(KEYS, 7).is_missing.all()
        assert not shard_path.exists()


def test_look_up_skips_damaged_shard_in_read_only_cache(shard_path):
    shard_path.write_bytes(b"damaged")
    with mock.patch.object(Path, "unlink", side_effect=OSError(errno.EROFS, "")):
        assert open_store().look_up(KEYS).is_missing.all()
