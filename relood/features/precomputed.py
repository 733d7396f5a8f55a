"""Precomputed features (embeddings) that the user provides in place of images."""

from collections.abc import Callable
from hashlib import blake2b

import numpy as np

from relood.data.readers.embeddings import EmbeddingTable, group_by_table
from relood.data.samples import PackedPaths
from relood.detectors.support import FeatureArray
from relood.errors import require
from relood.features.feature_set import LazyFeatures
from relood.fingerprints import compute_model_fingerprint
from relood.models.loading import DEFAULT_MODEL, ModelSource
from relood.models.model import Model, PrecomputedFeaturesModel


def get_default_model(paths: PackedPaths) -> ModelSource:
    """Return the model to use if the user names none: one without an encoder if any of `paths` is an embedding."""
    table = next(iter(group_by_table(paths)), None)
    if table is None:
        return DEFAULT_MODEL
    feature_dims = table.metadata.get("widths", [table.features.shape[1]])
    model = PrecomputedFeaturesModel(feature_dims, table.metadata.get("weights"))
    if "model" in table.metadata:
        model.provenance.resolved += f" of {table.metadata['model']}"
    return model


def load_precomputed_features(
    model: Model,
    paths: PackedPaths,
    tables: dict[EmbeddingTable, np.ndarray],
    extract: Callable[[PackedPaths], LazyFeatures],
) -> LazyFeatures:
    """Return the features of `paths`: from `tables`, which `group_by_table` returns, or from `extract` for images."""
    sources: list[FeatureArray] = [table.features for table in tables]
    image_source_index = len(tables)
    source_indices = np.full(len(paths), image_source_index)
    row_indices = np.empty(len(paths), np.int64)
    digests = np.empty(len(paths), np.int64)
    contrasts = np.full(len(paths), np.inf, np.float32)  # an embedding never counts as a blank image
    for source_index, (table, (path_indices, table_rows)) in enumerate(tables.items()):
        require_matching_model(model, table)
        source_indices[path_indices] = source_index
        row_indices[path_indices] = table_rows
        digests[path_indices] = _compute_row_digests(table, table_rows)

    legacy_digests = digests.copy()  # an embedding has only one digest
    image_indices = np.flatnonzero(source_indices == image_source_index)
    if len(image_indices):
        image_features = extract(paths.take(image_indices))
        sources.append(image_features)
        row_indices[image_indices] = np.arange(len(image_indices))
        digests[image_indices] = image_features.digests
        legacy_digests[image_indices] = image_features.legacy_digests
        contrasts[image_indices] = image_features.contrasts
    return LazyFeatures.from_sources(sources, source_indices, row_indices, digests, contrasts, legacy_digests)


def compute_embedding_digests(paths: PackedPaths) -> np.ndarray | None:
    """Return the content digests of the embeddings among `paths`, or None if all are images."""
    digests = []
    for table, (_, table_rows) in group_by_table(paths).items():
        digests += _compute_row_digests(table, table_rows)
    return np.array(digests) if digests else None


def require_encoder(model: Model, image: object) -> None:
    """Raise UserError, naming `image`, if `model` has no encoder."""
    require(
        not isinstance(model, PrecomputedFeaturesModel),
        f"Embeddings cannot be compared with an image, such as {image}; pass only embeddings, "
        "or fit or evaluate with `model` set to the model that computed them.",
    )


def require_matching_model(model: Model, table: EmbeddingTable) -> None:
    """Raise UserError if the feature dimension or the recorded fingerprint of `table` is not that of `model`."""
    feature_dim = table.features.shape[1]
    require(
        feature_dim == model.feature_dim,
        f"The features in {table} have dimension {feature_dim}, and the other features {model.feature_dim}; "
        "compute all of them with one model.",
    )
    table_fingerprint = table.metadata.get("weights")
    if not table_fingerprint:
        return
    if isinstance(model, PrecomputedFeaturesModel):
        expected_fingerprint = model.source_fingerprint
    else:
        expected_fingerprint = compute_model_fingerprint(model).full
    require(
        expected_fingerprint in (table_fingerprint, None),
        f"{table} was embedded with {table.metadata['model']}, and the other features come from other weights; "
        "compute all of them with one model.",
    )


def _compute_row_digests(table: EmbeddingTable, rows: np.ndarray) -> list[int]:
    return [int.from_bytes(blake2b(table.features[row].data, digest_size=8).digest(), signed=True) for row in rows]
