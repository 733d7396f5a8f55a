"""Indexes of packed data, stored under RELOOD_CACHE so that a shard is scanned once."""

import hashlib
import json
import logging
import re
import zlib
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from relood.errors import UserError
from relood.files import acquire_lock, atomic_write
from relood.files.paths import get_cache_directory
from relood.files.writers import remove_partial_files

# Increment when an entry's layout changes, or when the rules for listing a shard change.
_FORMAT_VERSION = 2
_ENTRY_NAME = re.compile(r"[0-9a-f]{32}\.(index|lock)")
_CHECKSUM_BYTES = 4

log = logging.getLogger(__name__)


class IndexEntry(NamedTuple):
    """JSON-serializable `metadata`, and named `arrays`."""

    metadata: Any
    arrays: dict[str, np.ndarray]


def get_index_directory() -> Path:
    return get_cache_directory() / "indexes"


def load_or_build_index(key: Any, version: Any, build: Callable[[], IndexEntry], lock: bool = False) -> IndexEntry:
    """Return the entry stored under `key`. If it is missing, damaged or of another `version`, build and store it.

    With `lock`, processes that start together wait for the first one's result instead of repeating its work.
    """
    file = get_index_directory() / f"{_hash_value([_FORMAT_VERSION, key])}.index"
    version = _hash_value(version)
    if entry := _read_entry(file, version):
        return entry
    with ExitStack() as stack:
        if lock:
            with suppress(UserError):  # the cache is read-only
                stack.enter_context(acquire_lock(file.with_suffix(".lock")))
            if entry := _read_entry(file, version):
                return entry
        entry = build()
        _write_entry(file, version, entry)
        return entry


def get_index_bytes() -> int:
    """Return the total size of the stored indexes."""
    total_bytes = 0
    for file in _list_entry_files():
        with suppress(OSError):
            total_bytes += file.stat().st_size
    return total_bytes


def clear_indexes() -> int:
    """Delete the stored indexes, and return the bytes freed."""
    initial_bytes = get_index_bytes()
    remove_partial_files(get_index_directory())
    for file in _list_entry_files():
        with suppress(OSError):
            file.unlink()
    with suppress(OSError):
        get_index_directory().rmdir()
    return initial_bytes - get_index_bytes()


def _list_entry_files() -> list[Path]:
    # RELOOD_CACHE may also contain the user's files.
    return [file for file in get_index_directory().glob("*") if _ENTRY_NAME.fullmatch(file.name)]


def _hash_value(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def _compute_checksum(content: bytes, version: str) -> bytes:
    """Return the prefix of an entry's file, which detects both a stale version and damaged content."""
    return version.encode() + zlib.crc32(content).to_bytes(_CHECKSUM_BYTES)


def _read_entry(file: Path, version: str) -> IndexEntry | None:
    try:
        with file.open("rb", buffering=0) as stream:
            checksum = stream.read(len(version) + _CHECKSUM_BYTES)
            content = stream.readall()
    except OSError:
        return None
    if checksum != _compute_checksum(content, version):
        return None
    arrays = safetensors.numpy.load(content)
    return IndexEntry(json.loads(arrays.pop("metadata").tobytes()), arrays)


def _write_entry(file: Path, version: str, entry: IndexEntry) -> None:
    metadata = np.frombuffer(json.dumps(entry.metadata).encode(), np.uint8)
    content = safetensors.numpy.save(entry.arrays | {"metadata": metadata})
    try:
        with atomic_write(file) as stream:
            stream.write(_compute_checksum(content, version))
            stream.write(content)
    except UserError:
        _warn_unwritable(file.parent)


@cache  # once for each directory, not for each shard
def _warn_unwritable(directory: Path) -> None:
    log.warning("Cannot store indexes in %s, so each run builds them; set RELOOD_CACHE to a writable path.", directory)
