"""Precomputed embeddings, in .npz or .npy files or in memory. Row 3 of `train.npz` has the path `train.npz#3`."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from hashlib import sha256
from numbers import Real
from pathlib import Path
from typing import Any, TypedDict, cast

import numpy as np

from relood.data.readers.in_memory import in_memory_sources, register_source
from relood.data.readers.split_columns import Columns, has_split_title, select_categorical_columns
from relood.data.samples import UNLABELED, PackedPaths
from relood.errors import UserError, require, summarize_error

_ROW_PATH = re.compile(r"(?is)(.*\.np[yz])#(\d+)")
_MAX_FEATURE_DIM = 65_536
# NumPy's dtype kinds: float, signed integer, unsigned integer and boolean.
_NUMERIC_KINDS = "fiub"
_STANDARD_KEYS = ("features", "labels", "paths", "relood")
# An array with more bytes for each row, beyond its header, is not loaded to look for split names.
_MAX_COLUMN_ROW_BYTES = 1024
_SAVE_REMEDY = "save them as in numpy.savez(file, features=…, labels=…)"


class EmbeddingMetadata(TypedDict, total=False):
    """What `relood embed` stores under the key `relood`. Embeddings from elsewhere have none of it.

    Attributes:
        model: The model's resolved name.
        weights: The model's fingerprint.
        widths: The feature dimension of each of its encoders.
        intensity_windows: The windows that scaled the images to 8 bits.
    """

    model: str
    weights: str
    widths: list[int]
    intensity_windows: dict[str, list[float]] | None


@dataclass(frozen=True, eq=False)
class EmbeddingTable:
    """Embeddings that are used instead of images.

    Attributes:
        name: The file's path, or a name in the registry of in-memory sources.
        features: Finite float32 values of shape (images, feature_dim).
        labels: Each row's class name, if they are known.
        image_paths: The image that each row was computed from, if they are known.
        metadata: The model that computed them, if it is known.
        columns: The other arrays that could name each row's split.
    """

    name: str
    features: np.ndarray
    labels: list[str] | None
    image_paths: list[str] | None
    metadata: EmbeddingMetadata
    columns: Columns = field(default_factory=dict)

    def __str__(self) -> str:
        return self.name

    def list_members(self, require_labels: bool) -> tuple[list[str], list[str]]:
        """Return each row's path and class name."""
        require(self.labels or not require_labels, f"{self} has no 'labels'; {_SAVE_REMEDY}.")
        paths = self._list_row_paths()
        return paths, self.labels or [UNLABELED] * len(paths)

    def get_row_names(self) -> Sequence[str | None]:
        """Return the path that each row's prediction reports: its image's, else its own, or None for an array."""
        if self.image_paths:
            return self.image_paths
        if in_memory_sources.get(self.name) is self:
            return [None] * len(self.features)
        return self._list_row_paths()

    def _list_row_paths(self) -> list[str]:
        return [f"{self}#{row}" for row in range(len(self.features))]


def is_embeddings_file(path: Path) -> bool:
    return path.suffix.lower() in (".npz", ".npy") and path.is_file()


def is_embedding(path: str) -> bool:
    """Return whether `path` names a row of an `EmbeddingTable`."""
    return "#" in path and bool(_ROW_PATH.fullmatch(path))


def wrap_embeddings(source: Any) -> Any:
    """Convert features, `(features, labels)` or a mapping with those keys to a registered `EmbeddingTable`.

    Any other `source` is returned unchanged.
    """
    if isinstance(source, tuple) and len(source) == 2 and _is_matrix(source[0]):
        source = {"features": source[0], "labels": source[1]}
    elif hasattr(source, "__array__") and np.ndim(source) == 2:
        source = {"features": source}
    if not isinstance(source, Mapping):
        return source
    table = _build_table("the array", source)
    digest = sha256(table.features.data)
    digest.update(json.dumps([table.features.shape, table.labels, table.image_paths, table.metadata]).encode())
    if table.columns:
        digest.update(json.dumps(table.columns).encode())
    return register_source(replace(table, name=f"array-{digest.hexdigest()[:12]}.npz"))


def read_embeddings(name: str) -> EmbeddingTable:
    """Return the table in the file `name`, or the in-memory table of that name."""
    if table := in_memory_sources.get(name):
        return table
    try:
        return _read_cached(name, Path(name).stat().st_ctime_ns)
    except UserError:
        raise
    except MemoryError as error:
        raise UserError(
            f"{name} does not fit in memory; save fewer rows, of at most {_MAX_FEATURE_DIM:,} dimensions."
        ) from error
    except Exception as error:  # a damaged zip file or array header can raise anything
        if "pickle" in str(error):
            raise UserError(
                f"{name} contains Python objects, which could execute code; "
                "save strings as numpy.array(labels, dtype=str)."
            ) from error
        raise UserError(f"Cannot read {name} as NumPy arrays: {summarize_error(error)}.") from error


def group_by_table(paths: PackedPaths) -> dict[EmbeddingTable, np.ndarray]:
    """Return an array of shape (2, n) for each table that `paths` name: the indices in `paths`, and the rows."""
    pairs_by_name: dict[str, list[tuple[int, int]]] = {}
    if paths.may_contain("#"):
        for index, path in enumerate(paths):
            if match := _ROW_PATH.fullmatch(path):
                pairs_by_name.setdefault(match[1], []).append((index, int(match[2])))
    return {read_embeddings(name): np.array(pairs).T for name, pairs in pairs_by_name.items()}


def get_source_image_path(path: str) -> str:
    """Return the image that the embedding at `path` was computed from, or `path` if there is no such record."""
    if "#" not in path or not (match := _ROW_PATH.fullmatch(path)):
        return path
    image_paths = read_embeddings(match[1]).image_paths
    return image_paths[int(match[2])] if image_paths else path


def _is_matrix(values: Any) -> bool:
    if isinstance(values, list | tuple):  # its rows may differ in length, which is reported later
        return bool(values) and _is_vector(values[0])
    return hasattr(values, "__array__") and np.ndim(values) == 2


def _is_vector(values: Any) -> bool:
    if isinstance(values, list | tuple):
        return all(isinstance(value, Real) or getattr(value, "ndim", None) == 0 for value in values)
    return getattr(values, "ndim", None) == 1


@lru_cache(maxsize=8)
def _read_cached(path: str, ctime_ns: int) -> EmbeddingTable:
    """Read the file at `path`. `ctime_ns` is only part of the cache key."""
    content = np.load(path)
    if isinstance(content, np.ndarray):
        return _build_table(path, {"features": content})
    with content:
        return _build_table(path, content)


def _build_table(name: str, arrays: Mapping[str, Any]) -> EmbeddingTable:
    keys = {str(key).lower(): key for key in arrays}
    require("features" in keys, f"{name} has no 'features', only {', '.join(keys) or 'nothing'}; {_SAVE_REMEDY}.")
    features = _convert_features(arrays[keys["features"]], name)

    def read_strings(key: str) -> list[str] | None:
        return _convert_strings(arrays[keys[key]], len(features), f"'{key}' in {name}") if key in keys else None

    metadata = _parse_metadata(arrays[keys["relood"]], name) if "relood" in keys else {}
    columns = _read_columns(name, arrays, len(features))
    return EmbeddingTable(name, features, read_strings("labels"), read_strings("paths"), metadata, columns)


def _read_columns(name: str, arrays: Mapping[str, Any], row_count: int) -> Columns:
    """Return the other arrays that have one string or integer for each row, and few distinct ones."""
    members = arrays.zip.infolist() if isinstance(arrays, np.lib.npyio.NpzFile) and arrays.zip else []
    max_bytes = (row_count + 1) * _MAX_COLUMN_ROW_BYTES
    large_keys = {member.filename.removesuffix(".npy") for member in members if member.file_size > max_bytes}
    columns = {}
    for key in arrays:
        if str(key).lower() in _STANDARD_KEYS or key in large_keys:
            continue
        try:
            columns[str(key)] = _convert_strings(arrays[key], row_count, f"'{key}' in {name}")
        except UserError:
            continue
        except ValueError:  # pickled objects, which are never loaded
            if has_split_title(str(key)):
                raise
    return select_categorical_columns(columns)


def _parse_metadata(text: Any, name: str) -> EmbeddingMetadata:
    with suppress(ValueError):
        if isinstance(metadata := json.loads(str(text)), dict):
            return cast(EmbeddingMetadata, metadata)
    raise UserError(f"'relood' in {name} is not the JSON object that `relood embed` writes; remove that key.")


def _convert_features(values: Any, name: str) -> np.ndarray:
    """Validate `values`, and return them as contiguous float32 of shape (images, feature_dim)."""
    features = _to_numpy(values, f"The features in {name}")
    if set(features.shape[2:]) == {1}:  # a pooling layer's output, (images, feature_dim, 1, 1)
        features = features.reshape(features.shape[:2])
    require(
        features.ndim == 2 and features.size and features.dtype.kind in _NUMERIC_KINDS,
        f"The features in {name} must be numbers of shape (images, feature_dim), "
        f"got {features.dtype} {features.shape}.",
    )
    require(
        features.shape[1] <= _MAX_FEATURE_DIM,
        f"The features in {name} must have at most {_MAX_FEATURE_DIM:,} dimensions, got {features.shape[1]:,}.",
    )
    features = np.ascontiguousarray(features, np.float32)
    invalid_rows = np.flatnonzero(~np.isfinite(features.sum(axis=1)))
    if len(invalid_rows):
        raise UserError(
            f"{len(invalid_rows)} rows of {name} have NaN or infinite features; the first is row {invalid_rows[0]}."
        )
    return features


def _convert_strings(values: Any, row_count: int, description: str) -> list[str]:
    """Validate one label or path for each row, and return them as strings."""
    array = _to_numpy(values, description)
    if array.shape == (row_count, 1):
        array = array[:, 0]
    require(
        array.shape == (row_count,),
        f"{description} must have one entry for each of the {row_count} rows, got shape {array.shape}.",
    )
    if array.dtype.kind == "f":
        is_integer = np.isfinite(array) & (array == array.round())
        require((is_integer | np.isnan(array)).all(), f"{description} must be strings or integers.")
    return list(map(_format_value, array.tolist()))


def _format_value(value: Any) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return UNLABELED
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return (value.decode(errors="replace") if isinstance(value, bytes) else str(value)).strip()


def _to_numpy(values: Any, description: str) -> np.ndarray:
    if hasattr(values, "detach"):  # a tensor, which may be on a GPU or have a dtype that NumPy does not support
        values = values.detach().cpu()
        if values.is_floating_point():
            values = values.float()
    try:
        return np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise UserError(
            f"{description} must be one array, with rows of equal length: {summarize_error(error)}."
        ) from error
