"""The on-disk feature cache: one directory of immutable shards for each encoder, transform and precision.

A shard is written atomically under a unique name, so any number of processes can share the cache, and an interrupted
one keeps its completed shards. The name ends in a checksum, which detects corruption. This module imports no torch.
"""

import errno
import hashlib
import json
import logging
import os
import re
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import TypedDict, cast
from uuid import uuid4
from weakref import WeakSet
from zipfile import BadZipFile

import numpy as np

from relood.errors import UserError, require
from relood.files import atomic_write, write_json
from relood.files.paths import get_cache_directory
from relood.files.writers import remove_partial_files

KEY_DTYPE = np.dtype("S16")
ANY_DECODING = 0
"""The `decoding` of a record whose pixels do not depend on the `DecodeSpec`."""
CACHE_CLEARED_MESSAGE = "The feature cache was cleared during this run; run it again."

# Increment this whenever an image file would be decoded to other pixels with the same `DecodeSpec`.
_FORMAT_VERSION = 2
_DEFAULT_LIMIT_GIGABYTES = "20"
# A record's columns before its features. `digest` is the legacy digest; shards of 0.2.0 have only the first three.
_COLUMNS = [("key", KEY_DTYPE), ("digest", "i8"), ("contrast", "f4"), ("content_digest", "i8"), ("decoding", "i8")]
_METADATA_FILE = "about.json"
_STORE_NAME_PATTERN = re.compile("[0-9a-f]{32}")
_SHARD_NAME_PATTERN = re.compile(r"[0-9a-f]{32}-[0-9a-f]{8}\.npy")
# What NumPy's header parser, a header that describes other records, and a checksum mismatch raise.
_CORRUPTION_ERRORS = (ValueError, TypeError, LookupError, EOFError, SyntaxError, OverflowError, TokenError, BadZipFile)
# These system errors would recur while recomputing a shard.
_RESOURCE_ERRNOS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)

log = logging.getLogger(__name__)


class StoreMetadata(TypedDict, total=False):
    """Everything that a store's content depends on. Its JSON, with the keys in this order, names the directory.

    Attributes:
        model: The encoder's name.
        weights: The encoder's fingerprint.
        view: The transform's cache key, or for a compiled encoder its input size and compiler.
        precision: The encoder's precision.
        device: The device type. A compiled encoder has none.
        format: The cache's format version, which the store adds.
    """

    model: str
    weights: str
    view: str
    precision: str
    device: str
    format: int


@dataclass(frozen=True, eq=False)
class CacheLookup:
    """The location of n images in a `FeatureStore`. While it is referenced, `trim_cache` keeps its shards.

    Attributes:
        shard_paths: The shards that hold any of the images.
        shard_indices: (n,) Each image's index into `shard_paths`, or -1 for a cache miss.
        offsets: (n,) Each image's record index in its shard.
        digests: (n,) Each image's content digest.
        legacy_digests: (n,) Each image's legacy digest.
        contrasts: (n,) Each image's block contrast.
        is_unverified: (n,) Whether each image's record is from 0.2.0. It then has no content digest, and is valid
            only if the image does not depend on the `DecodeSpec`.
    """

    shard_paths: list[Path]
    shard_indices: np.ndarray
    offsets: np.ndarray
    digests: np.ndarray
    legacy_digests: np.ndarray
    contrasts: np.ndarray
    is_unverified: np.ndarray

    @property
    def is_missing(self) -> np.ndarray:
        """(n,) Whether each image is a cache miss."""
        return self.shard_indices < 0

    def read_features(self, indices: np.ndarray, feature_dim: int) -> np.ndarray:
        """Read the float32 features (len(indices), feature_dim) of the images at `indices`."""
        features = np.empty((len(indices), feature_dim), np.float32)
        shard_indices = self.shard_indices[indices]
        for shard_index in np.unique(shard_indices):
            is_in_shard = shard_indices == shard_index
            try:
                # Mapping the shard on each call keeps open files and resident pages from accumulating.
                records = np.load(self.shard_paths[shard_index], mmap_mode="r")
            except FileNotFoundError as error:
                raise UserError(CACHE_CLEARED_MESSAGE) from error
            features[is_in_shard] = records["features"][self.offsets[indices[is_in_shard]]]
        return features


@dataclass(frozen=True)
class CacheEntry:
    """One store, as `relood cache` lists it."""

    directory: Path
    metadata: StoreMetadata
    byte_count: int


_live_lookups: WeakSet[CacheLookup] = WeakSet()


class _Store:
    """A directory of shards, named by the hash of `metadata`."""

    def __init__(self, metadata: StoreMetadata) -> None:
        self.metadata: StoreMetadata = {**metadata, "format": _FORMAT_VERSION}
        directory_name = hashlib.sha256(json.dumps(self.metadata).encode()).hexdigest()[:32]
        self.directory = get_feature_cache_directory() / directory_name
        self._verified_shards: set[Path] = set()

    def write(self, records: np.ndarray) -> None:
        """Write `records` as a new shard."""
        shard_path = self.directory / f"{uuid4().hex}-{_compute_checksum(records)}.npy"
        metadata_path = self.directory / _METADATA_FILE
        try:
            if not metadata_path.exists():
                write_json(metadata_path, self.metadata)
            with atomic_write(shard_path) as file:
                np.save(file, records)
        except UserError as error:
            raise UserError(f"{str(error).removesuffix('.')}; set RELOOD_CACHE to another directory.") from error
        self._verified_shards.add(shard_path)

    def _verify_and_touch(self, shard_path: Path, records: np.ndarray) -> None:
        """Verify the shard's checksum on its first use, and mark it as recently used for `trim_cache`."""
        if shard_path not in self._verified_shards and not shard_path.stem.endswith(_compute_checksum(records)):
            raise ValueError("checksum mismatch")
        self._verified_shards.add(shard_path)
        with suppress(OSError):  # a shared cache may be read-only
            os.utime(shard_path)
            # The kernel's clock ties within some milliseconds, but only the owner may set a precise time.
            os.utime(shard_path, ns=(time.time_ns(), time.time_ns()))


class GraphStore(_Store):
    """A compiled encoder, stored as one shard of bytes."""

    def read(self) -> np.ndarray | None:
        """Return the memory-mapped bytes, or None on a cache miss."""
        for shard_path in _list_shards(self.directory):
            with _skip_if_unreadable(shard_path):
                content = np.load(shard_path, mmap_mode="c")
                self._verify_and_touch(shard_path, content)
                return content
        return None


class FeatureStore(_Store):
    """One encoder's features. Each shard is a structured array with one record for each image."""

    def add(self, keys: np.ndarray, features: np.ndarray, **columns: np.ndarray) -> None:
        """Write `keys` (n,), `features` (n, feature_dim) and the other `columns` (n,) as a new shard."""
        records = np.zeros(len(keys), [*_COLUMNS, ("features", "f4", features.shape[1:])])
        for name, values in {"key": keys, "features": features, **columns}.items():
            records[name] = values
        self.write(records)

    def look_up(self, keys: np.ndarray, decoding: int = ANY_DECODING) -> CacheLookup:
        """Find each of `keys` (n,) among the valid records that apply to `decoding`, in the current layout if any."""
        unique_keys, inverse = np.unique(keys, return_inverse=True)
        shard_indices, offsets, digests, legacy_digests = np.full((4, len(unique_keys)), -1, np.int64)
        contrasts = np.zeros(len(unique_keys), np.float32)
        is_unverified = np.zeros(len(unique_keys), bool)
        shard_paths: list[Path] = []
        for shard_path in _list_shards(self.directory):
            with _skip_if_unreadable(shard_path):
                records = np.load(shard_path, mmap_mode="r")
                key_indices = np.searchsorted(unique_keys, records["key"]).clip(max=len(unique_keys) - 1)
                record_indices = np.flatnonzero(unique_keys[key_indices] == records["key"])
                hits = key_indices[record_indices]
                is_current = "decoding" in records.dtype.names
                is_usable = shard_indices[hits] < 0
                if is_current:
                    is_usable |= is_unverified[hits]
                    is_usable &= np.isin(records["decoding"][record_indices], (ANY_DECODING, decoding))
                if not is_usable.any():
                    continue
                self._verify_and_touch(shard_path, records)
                record_indices, hits = record_indices[is_usable], hits[is_usable]
                shard_indices[hits] = len(shard_paths)
                offsets[hits] = record_indices
                legacy_digests[hits] = records["digest"][record_indices]
                contrasts[hits] = records["contrast"][record_indices]
                is_unverified[hits] = not is_current
                if is_current:
                    digests[hits] = records["content_digest"][record_indices]
                shard_paths.append(shard_path)
        columns = (shard_indices, offsets, digests, legacy_digests, contrasts, is_unverified)
        lookup = CacheLookup(shard_paths, *(column[inverse] for column in columns))
        _live_lookups.add(lookup)
        return lookup


def get_feature_cache_directory() -> Path:
    return get_cache_directory() / "features"


def get_cache_limit() -> float:
    """Return the cache's size limit in bytes, from RELOOD_CACHE_GB."""
    gigabytes = os.environ.get("RELOOD_CACHE_GB") or _DEFAULT_LIMIT_GIGABYTES
    require(
        re.fullmatch(r"\d*\.?\d+(e-?\d+)?", gigabytes),
        f"RELOOD_CACHE_GB must be a number such as 50, got '{gigabytes}'.",
    )
    return float(gigabytes) * 1e9


def compute_image_key(path: str, version: str) -> bytes:
    """Return the cache key of the image at `path`, whose `version` changes whenever the image does."""
    return hashlib.blake2b(os.fsencode(f"{version}:{path}"), digest_size=KEY_DTYPE.itemsize).digest()


def list_cache_entries() -> list[CacheEntry]:
    entries = []
    for directory in _list_store_directories():
        byte_count = sum(stat.st_size for stat in _stat_shards(directory).values())
        entries.append(CacheEntry(directory, _read_metadata(directory), byte_count))
    return entries


def trim_cache(max_bytes: float) -> None:
    """Evict the least recently used shards until at most `max_bytes` remain, except those that this process reads."""
    shard_stats: dict[Path, os.stat_result] = {}
    for directory in _list_store_directories():
        remove_partial_files(directory)
        shard_stats |= _stat_shards(directory)
    excess_bytes = sum(stat.st_size for stat in shard_stats.values()) - max_bytes
    shards_in_use = {path for lookup in _live_lookups for path in lookup.shard_paths}
    for path in sorted(shard_stats.keys() - shards_in_use, key=lambda path: shard_stats[path].st_mtime_ns):
        if excess_bytes <= 0:
            break
        _delete_shards(path.parent, [path])
        excess_bytes -= shard_stats[path].st_size


def clear_cache() -> int:
    """Delete all cached features and compiled encoders, and return the number of bytes freed."""
    entries = list_cache_entries()
    for entry in entries:
        remove_partial_files(entry.directory)
        _delete_shards(entry.directory, _list_shards(entry.directory))
    remaining_bytes = sum(entry.byte_count for entry in list_cache_entries())
    return sum(entry.byte_count for entry in entries) - remaining_bytes


def _compute_checksum(records: np.ndarray) -> str:
    dtype_checksum = zlib.crc32(str(records.dtype).encode())
    return f"{zlib.crc32(records.view(np.uint8).data, dtype_checksum):08x}"


@contextmanager
def _skip_if_unreadable(shard_path: Path) -> Iterator[None]:
    """Suppress the errors of a shard that is gone, unreadable or corrupt. Delete it only if it is corrupt."""
    try:
        yield
    except FileNotFoundError:  # another process evicted it
        pass
    except OSError as error:
        if error.errno in _RESOURCE_ERRNOS:
            raise
        log.warning("Cannot read the cache entry %s (%s); it will be recomputed.", shard_path, error.strerror)
    except _CORRUPTION_ERRORS:
        log.warning("The cache entry %s is damaged; it will be recomputed.", shard_path)
        with suppress(OSError):  # a shared cache may be read-only
            shard_path.unlink()


def _delete_shards(directory: Path, shard_paths: list[Path]) -> None:
    """Delete `shard_paths`, and their `directory` too if that leaves it empty."""
    with suppress(OSError):
        for path in shard_paths:
            path.unlink(missing_ok=True)
        if not _list_shards(directory):
            (directory / _METADATA_FILE).unlink(missing_ok=True)
            directory.rmdir()


def _list_store_directories() -> list[Path]:
    """List only directories that a store wrote, since RELOOD_CACHE may also contain the user's files."""
    return [
        directory
        for directory in sorted(get_feature_cache_directory().glob("*/"))
        if _STORE_NAME_PATTERN.fullmatch(directory.name) and (_read_metadata(directory) or _list_shards(directory))
    ]


def _read_metadata(directory: Path) -> StoreMetadata:
    """Return the store's metadata, or an empty dictionary if the file is missing or invalid."""
    with suppress(OSError, ValueError):
        metadata = json.loads((directory / _METADATA_FILE).read_bytes())
        if isinstance(metadata, dict) and {"weights", "view", "format"} <= metadata.keys():
            return cast(StoreMetadata, metadata)
    return {}


def _list_shards(directory: Path) -> list[Path]:
    return sorted(path for path in directory.glob("*.npy") if _SHARD_NAME_PATTERN.fullmatch(path.name))


def _stat_shards(directory: Path) -> dict[Path, os.stat_result]:
    stats = {}
    for path in _list_shards(directory):
        with suppress(FileNotFoundError):  # another process may be evicting shards too
            stats[path] = path.stat()
    return stats
