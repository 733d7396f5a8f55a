"""The base DataModule: training batches by index, and a fixed set of validation images."""

import logging
import math
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

from relood.data.augmentation import Augmentation, PendingViews
from relood.data.datasets import Batch, ImageBatch, ImageBatchDataset, TrainingBatchDataset
from relood.data.decoding import UnreadableImageError, UnreadableImagesError, read_image
from relood.data.loader import create_dataloader, create_rank_dataloader, resolve_worker_count
from relood.data.samplers import BatchContext, BatchSampler, ShuffledBatchSampler
from relood.data.samples import ImageList, PackedPaths
from relood.data.sources import wrap_source
from relood.data.transforms import EvaluationTransform, ImageTransform
from relood.errors import UserError, require, require_choice
from relood.evaluation.datamodule import EvaluationDataModule
from relood.features.extraction import extract_features, extract_readable_features
from relood.features.feature_set import LazyFeatures
from relood.features.options import ExtractionOptions
from relood.models.model import Model
from relood.training.datamodules.splits import load_train_validation_split, take_balanced_subset
from relood.training.distributed import wait_for_all_ranks
from relood.training.hyperparameters import PlainHyperparametersMixin
from relood.training.step_loop import StepSampler, convert_validation_interval, is_step_based

MISSING_ROOT_MESSAGE = "data.root is not set; set it to the training images."

_VALIDATION_BATCH_SIZE = 64
# The validation subset has at least this many images of each of its classes, where they exist.
_VALIDATION_IMAGES_PER_CLASS = 4
# The number of training images that are decoded to estimate the median image size.
_SIZE_SAMPLE_COUNT = 32

log = logging.getLogger(__name__)


class ValidationBatchDataset(ImageBatchDataset):
    """Batches of validation images. `images` gives the module their labels."""

    def __init__(self, images: ImageList, transform: ImageTransform) -> None:
        super().__init__(images.paths, transform, _VALIDATION_BATCH_SIZE)
        self.images = images


class ImageDataModule(PlainHyperparametersMixin, pl.LightningDataModule):
    """Shuffled, augmented images. It shards them over the ranks itself.

    A training batch is a `Batch`, with uint8 `inputs` (views × batch_size, 3, size, size) and `labels` (batch_size,).

    Args:
        root: The training images: a directory of class directories, a list of `path label` lines, tar or Parquet
            shards, or ImageNet's root; in Python also a map-style Dataset of (image, label), or `(paths, labels)`.
        batch_size: Images per rank.
        val: The validation images; by default the held-out classes, or else the validation split of `root`, or else
            training images.
        held_out: The fraction of the classes that is held out for validation; at least two classes.
        max_images: Train on a class-balanced subset of at most this many images.
        val_images: The maximum number of validation images.
        augmentation: The random augmentation of each training image.
        max_unreadable: The fraction of unreadable training images above which the run stops.
        workers: Loader processes per rank; by default the rank's share of the cores.
        seed: Determines every batch, with the step and the rank; by default the seed of `seed_everything`, or 0.
        ood: A suite whose mean AUROC is logged at each validation.
        augment_on: Where images are augmented: `host` (in the loader's workers), `device` (after the loader, on the
            training device) or `auto`, which is `device` on a GPU.

    Raises:
        UserError: If an argument is out of range, or the images have too few classes or no class with two images.
    """

    non_config_arguments: ClassVar[tuple[str, ...]] = ("seed", "ood")
    """The constructor arguments that have no `data` key."""

    def __init__(
        self,
        root: str | None = None,
        batch_size: int = 64,
        val: str | None = None,
        held_out: float = 0.0,
        max_images: int | None = None,
        val_images: int = 1024,
        augmentation: Augmentation = Augmentation(),  # noqa: B008 - the parser reads the defaults of the keys here
        max_unreadable: float = 0.01,
        workers: int | None = None,
        seed: int | None = None,
        ood: EvaluationDataModule | None = None,
        augment_on: Literal["auto", "host", "device"] = "auto",
    ) -> None:
        super().__init__()
        seed = int(os.environ.get("PL_GLOBAL_SEED", 0)) if seed is None else seed
        self._save_plain_hyperparameters(ignore="ood", logger=False)
        self.hparams["seed"] = seed  # a subclass's saved arguments may lack the resolved value
        if root is None:
            raise UserError(MISSING_ROOT_MESSAGE)
        require(batch_size >= 2, f"data.batch_size must be at least 2, got {batch_size}.")
        require(max_images is None or max_images >= 8, f"data.max_images must be at least 8, got {max_images}.")
        require(val_images >= 8, f"data.val_images must be at least 8, got {val_images}.")
        require(0 <= held_out < 1, f"data.held_out must be a fraction from 0 to below 1, got {held_out}.")
        require(workers is None or workers >= 0, f"data.workers must be at least 0, got {workers}.")
        require_choice("data.augment_on", augment_on, ("auto", "host", "device"))

        self.root = wrap_source(root)
        self.batch_size = batch_size
        self.augmentation = augmentation
        self.max_unreadable = max_unreadable
        self.workers = workers
        self.seed = seed
        self.ood = ood
        self.augment_on = augment_on
        self.cached_features: list[LazyFeatures] = []
        self._unreadable_paths: set[str] = set()
        self._resumed_step = 0

        self.train, validation, self.held_out_class_count = load_train_validation_split(
            self.root, wrap_source(val), held_out
        )
        if max_images is not None:
            self.train = take_balanced_subset(self.train, max_images)
        require(len(self.train.classes) >= 2, f"Training needs at least two classes, and {self.root} has one.")
        require(len(self.train) > len(self.train.classes), f"Training needs a class with two images in {self.root}.")
        self.validation = take_balanced_subset(validation, val_images, _VALIDATION_IMAGES_PER_CLASS)

    @property
    def epoch_size(self) -> int:
        """The length of an epoch, in the unit of `batch_size`."""
        return len(self.train)

    @property
    def decodes_images(self) -> bool:
        """Whether training batches are decoded from images, and not read from cached features."""
        return not self.cached_features

    def create_batch_sampler(self) -> BatchSampler:
        """Create the sampler of each batch's images and pairs.

        Returns:
            A function of the training images, a `BatchContext` and a random generator.
        """
        return ShuffledBatchSampler(self.batch_size)

    def configure_accumulation(self, trainer: pl.Trainer) -> None:
        """Set the gradient accumulation, in a subclass that needs a number of batches per optimizer step.

        Args:
            trainer: The Trainer to modify.
        """

    def compute_global_batch_size(self, world_size: int, accumulation_steps: int) -> int:
        """Count the images of one optimizer step.

        Args:
            world_size: The number of ranks.
            accumulation_steps: Batches per optimizer step on each rank.

        Returns:
            The number of images over all ranks and accumulated batches.
        """
        sampler = self.create_batch_sampler()
        image_count = 0
        for batch_index in range(accumulation_steps):
            for rank in range(world_size):
                context = BatchContext(0, batch_index, rank, world_size, accumulation_steps)
                indices, _ = sampler(self.train, context, np.random.default_rng(0))
                image_count += len(indices)
        return image_count

    def estimate_image_size(self) -> int:
        """Estimate the size of the training images from a few of them.

        Returns:
            The median shorter side in pixels, or 0 if none is readable.
        """
        sizes = []
        for index in np.linspace(0, len(self.train) - 1, _SIZE_SAMPLE_COUNT, dtype=int):
            with suppress(UnreadableImageError):
                image, _ = read_image(self.train.paths[index])
                sizes.append(min(image.size))
        return int(np.median(sizes or [0]))

    def extract_training_features(self, model: Model, transform: ImageTransform) -> LazyFeatures:
        """Encode the training images through the feature cache, and drop unreadable ones. Every rank calls this.

        Args:
            model: The model whose encoder is applied, without its projection.
            transform: The transform from an image to its pixels.

        Returns:
            The features (images, encoder_dim), in the order of `self.train`.

        Raises:
            UserError: If more than `max_unreadable` of the images are unreadable.
        """
        features, self.train = self._extract_features(self.train, model, transform)
        return features

    def setup(self, stage: str) -> None:
        if stage == "fit":
            self._resumed_step = 0
            self.configure_accumulation(self._trainer)
            if is_step_based(self._trainer):
                convert_validation_interval(self._trainer, self._batches_per_epoch)

    def state_dict(self) -> dict[str, Any]:
        return {"step": self._trainer.global_step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._resumed_step = state_dict["step"]

    def train_dataloader(self) -> DataLoader:
        trainer = self._trainer
        module: Any = trainer.lightning_module
        device = trainer.strategy.root_device
        augments_on_device = self.augment_on == "device" or (self.augment_on == "auto" and device.type == "cuda")
        dataset = TrainingBatchDataset(
            self.train,
            self.create_batch_sampler(),
            self.augmentation,
            module.image_size,
            BatchContext(self.seed, 0, trainer.global_rank, trainer.world_size, trainer.accumulate_grad_batches),
            module.view_count,
            self.cached_features,
            augments_on_device,
        )
        worker_count = resolve_worker_count(trainer, self.workers) if self.decodes_images else 0
        return create_dataloader(dataset, worker_count, device, self._create_step_sampler(), in_trainer=True)

    def val_dataloader(self) -> DataLoader | list[DataLoader]:
        if self.ood is None:
            return self._create_validation_loader()
        self.ood.trainer = self.trainer
        return [self._create_validation_loader(), self.ood.val_dataloader()]

    def predict_dataloader(self) -> DataLoader:
        """Create a loader of the validation images.

        Returns:
            This rank's batches, each an `ImageBatch` with uint8 `pixels` (images, 3, size, size).
        """
        module: Any = self._trainer.lightning_module
        dataset = ValidationBatchDataset(self.validation, EvaluationTransform("squash", module.model.size))
        return create_rank_dataloader(dataset, self.workers, self.trainer)

    def on_before_batch_transfer(self, batch: Batch | ImageBatch, dataloader_idx: int) -> Batch | ImageBatch:
        if isinstance(batch, ImageBatch):
            if self.ood and dataloader_idx:
                return self.ood.on_before_batch_transfer(batch, dataloader_idx)
            self._record_unreadable({self.validation.paths[index]: reason for index, reason in batch.failures.items()})
            return batch
        self._record_unreadable(batch.unreadable)
        if not len(batch.inputs):
            path = next(reversed(batch.unreadable))
            raise UserError(f"Cannot read {path}, nor a replacement from its class; fix or remove those images.")
        # Dropout and CutMix use the global generators, so these too must depend only on the seed, step and rank.
        torch.manual_seed(batch.seed)
        np.random.seed(batch.seed)
        return batch

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        # Augment here: defining `on_after_batch_transfer` would make Lightning skip an objective's own.
        batch = self._trainer.lightning_module.transfer_batch_to_device(batch, device, dataloader_idx)
        if isinstance(batch, Batch) and isinstance(batch.inputs, PendingViews):
            return batch._replace(inputs=batch.inputs.augment())
        return batch

    @property
    def _trainer(self) -> pl.Trainer:
        assert self.trainer is not None
        return self.trainer

    @property
    def _batches_per_epoch(self) -> int:
        return math.ceil(self.epoch_size / (self.batch_size * self._trainer.world_size))

    def _create_step_sampler(self) -> StepSampler:
        return StepSampler(self._trainer, self._batches_per_epoch, self._resumed_step)

    def _create_validation_loader(self) -> DataLoader:
        return self.predict_dataloader()

    def _extract_features(
        self, images: ImageList, model: Model, transform: ImageTransform
    ) -> tuple[LazyFeatures, ImageList]:
        """Return the encoder's features of the readable `images`, and those images."""
        options = ExtractionOptions(workers=resolve_worker_count(self._trainer, self.workers))
        extract = partial(extract_features, model, transform=transform, options=options, project=False)
        if self._trainer.world_size > 1:
            self._fill_feature_cache(images.paths, extract)
        features, indices = extract_readable_features(images.paths, extract, self._record_unreadable)
        if features is None:
            raise UserError(f"Cannot read {images.paths[0]}, nor any other image of its set; fix those images.")
        return features, images if len(indices) == len(images) else images.take(indices)

    def _fill_feature_cache(self, paths: PackedPaths, extract: Callable[[PackedPaths], LazyFeatures]) -> None:
        """Shard the extraction over all ranks, and then over each node's ranks, in case nodes have separate caches."""
        trainer = self._trainer
        for rank, rank_count in ((trainer.global_rank, trainer.world_size), (trainer.local_rank, trainer.num_devices)):
            shard = np.array_split(np.arange(len(paths)), rank_count)[rank]
            with suppress(UnreadableImagesError):
                extract(paths.take(shard))
            wait_for_all_ranks()

    def _record_unreadable(self, failures: dict[str, str]) -> None:
        """Log each new path in `failures` with its reason, and stop the run if there are too many."""
        for path in sorted(failures.keys() - self._unreadable_paths):
            log.warning("Cannot read %s (%s); continuing without it.", path, failures[path])
            self._unreadable_paths.add(path)
        unreadable_count = len(self._unreadable_paths)
        require(
            unreadable_count <= math.ceil(self.max_unreadable * len(self.train)),
            f"{unreadable_count} images are unreadable, over {self.max_unreadable:.1%} of the training set; "
            "raise data.max_unreadable to continue, or fix them and start a new run.",
        )
