"""Datasets whose items are complete batches, and the types of those batches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from relood.data.augmentation import Augmentation, PendingViews, ViewCollector
from relood.data.decoding import DEPENDS_ON_SPEC, UnreadableImageError, read_image
from relood.data.digests import compute_content_digest, compute_legacy_digest
from relood.data.samplers import BatchContext, BatchSampler, IndependentPairSampler, count_distinct_pairs
from relood.data.samples import ImageList, PackedPaths
from relood.data.transforms import ImageTransform, stack_pixels

# At most this many images of the same class are tried as the replacement for an unreadable training image.
_MAX_REPLACEMENT_ATTEMPTS = 20


class BatchIndices(NamedTuple):
    """A batch's `indices`, `labels` and `pairs` as NumPy arrays, which Lightning leaves on the host."""

    indices: np.ndarray
    labels: np.ndarray
    pairs: np.ndarray


class Batch(NamedTuple):
    """A training batch of n images.

    Attributes:
        inputs: uint8 pixels (view_count × n, 3, size, size) in view-major order, or cached features (n, feature_dim).
            With augmentation on the device, this is a `PendingViews` until after the transfer.
        indices: (n,) Each image's index in the training set.
        labels: (n,) Each image's class.
        pairs: (pair_count, 2) Indices into the batch.
        distinct_pair_count: The number of distinct unordered pairs of images in `pairs`.
        unreadable: The reason for each image that was replaced, by path.
        host_indices: `indices`, `labels` and `pairs` on the host, where reading them does not synchronize a GPU.
        seed: The seed for the training step's other random draws.
        has_variable_size: Whether the run's batches differ in size.
    """

    inputs: Tensor
    indices: Tensor
    labels: Tensor
    pairs: Tensor
    distinct_pair_count: int
    unreadable: dict[str, str]
    host_indices: BatchIndices
    seed: int = 0
    has_variable_size: bool = False


@dataclass(eq=False)
class TrainingBatchDataset(Dataset[Batch]):
    """Training batches. Each is a function of (seed, batch index, rank), so a run resumes exactly at any step.

    Args:
        samples: The training images.
        sampler: Selects each batch's images and pairs.
        augmentation: The augmentation of each view.
        size: The height and width of a view.
        context: The seed, rank, world size and gradient accumulation. Its `batch_index` is ignored.
        view_count: The number of augmented views of each image.
        cached_features: The features of all `samples` for each cached view. If there are any, no image is read.
        defer_augmentation: Whether to return `PendingViews`, for augmentation on the device.
    """

    samples: ImageList
    sampler: BatchSampler
    augmentation: Augmentation
    size: int
    context: BatchContext
    view_count: int = 1
    cached_features: Sequence = field(default_factory=list)
    defer_augmentation: bool = False

    def __getitem__(self, batch_index: int) -> Batch:
        context = self.context._replace(batch_index=batch_index)
        rng = np.random.default_rng([context.seed, batch_index, context.rank])
        indices, pairs = self.sampler(self.samples, context, rng)
        labels = self.samples.labels[indices]
        unreadable: dict[str, str] = {}
        if self.cached_features:
            inputs: Any = self._gather_features(indices, rng)
        else:
            inputs = self._load_views(indices, rng, unreadable)
        return Batch(
            inputs=inputs,
            indices=torch.tensor(indices),
            labels=torch.tensor(labels),
            pairs=torch.tensor(pairs),
            distinct_pair_count=count_distinct_pairs(indices[pairs]),
            unreadable=unreadable,
            host_indices=BatchIndices(indices, labels, pairs),
            seed=_derive_step_seed(context),
            has_variable_size=(
                isinstance(self.sampler, IndependentPairSampler) and self.sampler.has_variable_batch_size(context)
            ),
        )

    def _gather_features(self, indices: np.ndarray, rng: np.random.Generator) -> Tensor:
        """Return the features of one random cached view of each image."""
        views = rng.integers(len(self.cached_features), size=len(indices))
        by_view = [features[indices[views == view]] for view, features in enumerate(self.cached_features)]
        inverse_order = np.argsort(np.argsort(views, kind="stable"))
        return torch.cat(by_view)[inverse_order]

    def _load_views(
        self, indices: np.ndarray, rng: np.random.Generator, unreadable: dict[str, str]
    ) -> Tensor | PendingViews:
        """Return the augmented views, or an empty tensor if an unreadable image has no replacement.

        The main process then raises the error, because a DataLoader rewrites the message of one raised in a worker.
        """
        collector = ViewCollector(self.augmentation, self.view_count * len(indices), self.size, rng)
        for position, index in enumerate(indices.tolist()):
            image = self._try_read_image(index, unreadable) or self._read_replacement(index, indices, rng, unreadable)
            if image is None:
                return torch.empty(0)
            for view in range(self.view_count):
                collector.add(view * len(indices) + position, image)
        views = collector.collect()
        return views if self.defer_augmentation else views.augment()

    def _read_replacement(
        self, index: int, batch_indices: np.ndarray, rng: np.random.Generator, unreadable: dict[str, str]
    ) -> Image.Image | None:
        """Return a readable image of the same class as image `index`, preferably one that is not in the batch."""
        label = self.samples.labels[index]
        candidates = self.samples.indices_by_class.sample_class(label, _MAX_REPLACEMENT_ATTEMPTS, rng)
        is_in_batch = np.isin(candidates, batch_indices)
        for candidate in candidates[np.argsort(is_in_batch, kind="stable")]:
            if image := self._try_read_image(candidate, unreadable):
                return image
        return None

    def _try_read_image(self, index: int, unreadable: dict[str, str]) -> Image.Image | None:
        """Return image `index`, or record the reason in `unreadable` and return None."""
        min_size = self.augmentation.get_min_decode_size(self.size)
        try:
            return read_image(self.samples.paths[index], min_size, allow_rgbx=True)[0]
        except UnreadableImageError as error:
            unreadable[error.path] = error.reason
            return None


class ImageBatch(NamedTuple):
    """An evaluation batch, with n readable images.

    Attributes:
        pixels: uint8 (n, 3, size, size).
        indices: (n,) Each image's index in the dataset's paths.
        digests: (n,) Each image's content digest.
        failures: The reason for each unreadable image, by index.
        legacy_digests: Each image's legacy digest.
        depends_on_spec: Whether each image's pixels depend on the `DecodeSpec`.
    """

    pixels: Tensor
    indices: Tensor
    digests: Tensor
    failures: dict[int, str]
    legacy_digests: Sequence[int] = ()
    depends_on_spec: Sequence[bool] = ()


class ImageBatchDataset(Dataset[ImageBatch]):
    """Batches of `paths` in order. An index past the end gives an empty batch."""

    def __init__(self, paths: PackedPaths, transform: ImageTransform, batch_size: int) -> None:
        self.paths = paths
        self.transform = transform
        self.batch_size = batch_size

    def __len__(self) -> int:
        return math.ceil(len(self.paths) / self.batch_size)

    def __getitem__(self, batch_index: int) -> ImageBatch:
        images: list[Tensor] = []
        indices: list[int] = []
        digests: list[int] = []
        legacy_digests: list[int] = []
        depends_on_spec: list[bool] = []
        failures: dict[int, str] = {}
        start = batch_index * self.batch_size
        for index in range(start, min(start + self.batch_size, len(self.paths))):
            try:
                image, content = read_image(
                    self.paths[index], self.transform.min_decode_size, self.transform.decode_spec
                )
            except UnreadableImageError as error:
                failures[index] = error.reason
                continue
            legacy_digest = compute_legacy_digest(content)
            images.append(self.transform(image, legacy_digest))
            indices.append(index)
            digests.append(compute_content_digest(content))
            legacy_digests.append(legacy_digest)
            depends_on_spec.append(DEPENDS_ON_SPEC in image.info)
        pixels = stack_pixels(images) if images else torch.empty(0, dtype=torch.uint8)
        index_tensor = torch.tensor(indices, dtype=torch.long)
        return ImageBatch(pixels, index_tensor, torch.tensor(digests), failures, legacy_digests, depends_on_spec)


def _derive_step_seed(context: BatchContext) -> int:
    optimizer_step, accumulation_index = divmod(context.batch_index, context.accumulation_steps)
    seed_sequence = np.random.SeedSequence([context.seed, optimizer_step, context.rank, accumulation_index])
    return int(seed_sequence.generate_state(1)[0])
