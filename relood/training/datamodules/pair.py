"""The DataModule for relational pre-training: batches of images, with pairs among them."""

import math
from typing import Any, Literal

import numpy as np
import pytorch_lightning as pl

from relood.data.augmentation import SeededAugmentation
from relood.data.samplers import BatchContext, BatchSampler, InBatchPairSampler, IndependentPairSampler
from relood.errors import require
from relood.training.datamodules.image import ImageDataModule


class PairDataModule(ImageDataModule):
    """Batches of images with same-class and different-class pairs among them.

    A training batch is a `Batch` whose `pairs` (pairs, 2) are indices into its `inputs` and `labels`.

    Args:
        pairing: `batch` encodes a class-balanced batch once and scores many pairs from it; `independent` loads two
            images for each pair, as published.
        images_per_class: Images of each class in a batch, for `batch` pairing; at most half of the batch.
        different_per_same: Different-class pairs per same-class pair. With None, `batch` pairing uses every pair.
        pairs_per_step: Pairs per optimizer step, over all ranks, reached by gradient accumulation.
        cached_views: For a frozen encoder: encode this many augmented views of each image once, and train on their
            features.
        **options: The arguments of `ImageDataModule`, such as `root` and `batch_size`.

    Raises:
        UserError: If an argument is out of range.
    """

    def __init__(
        self,
        pairing: Literal["batch", "independent"] = "batch",
        images_per_class: int = 4,
        different_per_same: float | None = 20.0,
        pairs_per_step: int | None = None,
        cached_views: int = 0,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        require(images_per_class >= 2, f"data.images_per_class must be at least 2, got {images_per_class}.")
        require(
            pairs_per_step is None or pairs_per_step >= 1,
            f"data.pairs_per_step must be at least 1, got {pairs_per_step}.",
        )
        if different_per_same is None:
            require(pairing == "batch", f"data.different_per_same must be set for data.pairing {pairing}.")
        else:
            require(different_per_same > 0, f"data.different_per_same must be above 0, got {different_per_same}.")
        require(
            pairing != "batch" or self.batch_size >= 4,
            f"data.batch_size must be at least 4, for two images of two classes, got {self.batch_size}.",
        )
        self.pairing = pairing
        self.images_per_class = min(images_per_class, self.batch_size // 2)
        self.different_per_same = different_per_same
        self.pairs_per_step = pairs_per_step
        self.cached_views = cached_views

    def create_batch_sampler(self) -> BatchSampler:
        return self._create_pair_sampler(self.pairs_per_step)

    def configure_accumulation(self, trainer: pl.Trainer) -> None:
        """Accumulate gradients to reach `pairs_per_step`, unless the Trainer has an accumulation of its own.

        Args:
            trainer: The Trainer whose `accumulate_grad_batches` and `val_check_interval` are set.
        """
        if self.pairs_per_step is None:
            return
        full_batch_sampler = self._create_pair_sampler(pairs_per_step=None)
        _, pairs = full_batch_sampler(self.train, BatchContext(0, 0), np.random.default_rng(0))
        accumulation_steps = math.ceil(self.pairs_per_step / (len(pairs) * trainer.world_size))
        if trainer.accumulate_grad_batches == 1:
            trainer.accumulate_grad_batches = accumulation_steps
            if isinstance(trainer.val_check_interval, int):  # it counts batches, and was set for one batch per step
                trainer.val_check_interval *= accumulation_steps
        elif trainer.accumulate_grad_batches != accumulation_steps:
            self.pairs_per_step = None

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage == "fit" and self.cached_views:
            module: Any = self._trainer.lightning_module
            require(
                module.freeze_encoder, "data.cached_views needs a frozen encoder; set model.freeze_encoder to true."
            )
            transforms = [
                SeededAugmentation(self.augmentation, module.model.size, view_index)
                for view_index in range(self.cached_views)
            ]
            self.cached_features = [self.extract_training_features(module.model, transform) for transform in transforms]

    def _create_pair_sampler(self, pairs_per_step: int | None) -> BatchSampler:
        if self.pairing == "batch":
            return InBatchPairSampler(self.batch_size, self.images_per_class, self.different_per_same, pairs_per_step)
        assert self.different_per_same is not None
        return IndependentPairSampler(self.batch_size, self.different_per_same, pairs_per_step)
