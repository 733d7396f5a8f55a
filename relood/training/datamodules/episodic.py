"""The DataModule for the episodic head: episodes from one or several image sets, on cached features."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, Dataset

from relood.data.datasets import ImageBatch
from relood.data.episodes import QUERIES_PER_SIDE, EpisodeSamplingConfig
from relood.data.loader import create_dataloader
from relood.data.samplers import RankBatchSampler
from relood.data.samples import ImageList
from relood.data.sources import Source, load_image_list, wrap_sources
from relood.data.transforms import EvaluationTransform
from relood.errors import require
from relood.features.episodes import EpisodeBatch, EpisodeGenerator
from relood.models.model import Model
from relood.training.datamodules.image import ImageDataModule
from relood.training.datamodules.splits import resolve_training_path, take_balanced_subset

# Every training episode stays in memory once it has been generated.
_MAX_EPISODE_COUNT = 100_000
_MAX_VALIDATION_EPISODE_COUNT = 64
# Outside the range of training seeds, so that validation episodes are independent of every run's.
_VALIDATION_SEED = 2**32


class EpisodeBatchDataset(Dataset[EpisodeBatch]):
    """Training batches of one rank. Each has `batch_size` random episodes of the first `episode_count` in `source`."""

    def __init__(self, source: EpisodeGenerator, episode_count: int, batch_size: int, rank: int) -> None:
        self.source = source
        self.episode_count = episode_count
        self.batch_size = batch_size
        self.rank = rank

    def __getitem__(self, batch_index: int) -> EpisodeBatch:
        rng = np.random.default_rng([self.source.seed, batch_index, self.rank, 1])
        return self.source.get_batch(rng.integers(self.episode_count, size=self.batch_size).tolist())


class ValidationEpisodeDataset(Dataset[EpisodeBatch]):
    """The fixed validation episodes. Item `rank` is that rank's shard, which is never empty."""

    def __init__(self, source: EpisodeGenerator, episode_count: int, world_size: int) -> None:
        self.source = source
        self.episode_count = max(episode_count, world_size)
        self.world_size = world_size

    def __getitem__(self, rank: int) -> EpisodeBatch:
        return self.source.get_batch(range(rank, self.episode_count, self.world_size))


class EpisodeDataModule(ImageDataModule):
    """Batches of episodes. Each episode uses one image set, and a subset of the model's encoders.

    Args:
        sets: More image sets, beside `root`. A list among them is one set in several styles (domains), which share
            their classes.
        episodes: The number of distinct episodes that the steps sample from. Each is generated once, and kept in
            memory.
        batch_size: Episodes per rank.
        max_images: Use a class-balanced subset of at most this many images of each set and style.
        variety: The probabilities of the episode types.
        **options: The other arguments of `ImageDataModule`, such as `root`.

    Raises:
        UserError: If `episodes` is out of range, or the styles of a set share fewer than two classes.
    """

    non_config_arguments = (*ImageDataModule.non_config_arguments, "augmentation")

    def __init__(
        self,
        sets: list[str | list[str]] | None = None,
        episodes: int = 2000,
        batch_size: int = 16,
        max_images: int | None = None,
        variety: EpisodeSamplingConfig = EpisodeSamplingConfig(),  # noqa: B008 - the parser reads the defaults of the keys here
        **options: Any,
    ) -> None:
        super().__init__(batch_size=batch_size, max_images=max_images, **options)
        require(
            1 <= episodes <= _MAX_EPISODE_COUNT,
            f"data.episodes must be from 1 to {_MAX_EPISODE_COUNT:,}, got {episodes}.",
        )
        self.episodes = episodes
        self.variety = variety
        extra_sets = [wrap_sources(entry) for entry in sets or []]
        require(all(extra_sets), "data.sets contains an empty list; remove it.")
        self._set_sources = [[self.root], *extra_sets]
        extra_images = [[_load_style(source, max_images) for source in sources] for sources in extra_sets]
        self.train = _concatenate_sets([[self.train], *extra_images])
        self._generators: dict[str, EpisodeGenerator] = {}

    @property
    def epoch_size(self) -> int:
        return self.episodes

    @property
    def decodes_images(self) -> bool:
        return False

    def compute_global_batch_size(self, world_size: int, accumulation_steps: int) -> int:
        return 2 * QUERIES_PER_SIDE * self.batch_size * world_size * accumulation_steps

    def setup(self, stage: str) -> None:
        super().setup(stage)
        module: Any = self._trainer.lightning_module
        self._generators = {}
        if stage == "fit":
            self._generators["train"] = self._create_training_generator(module.model)
        if stage != "predict":
            self._generators["val"] = self._create_validation_generator(module.model)

    def train_dataloader(self) -> DataLoader:
        trainer = self._trainer
        dataset = EpisodeBatchDataset(self._generators["train"], self.episodes, self.batch_size, trainer.global_rank)
        return create_dataloader(dataset, 0, trainer.strategy.root_device, self._create_step_sampler())

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        return super().on_before_batch_transfer(batch, dataloader_idx) if isinstance(batch, ImageBatch) else batch

    def _create_validation_loader(self) -> DataLoader:
        trainer = self._trainer
        episode_count = min(self.episodes, _MAX_VALIDATION_EPISODE_COUNT)
        dataset = ValidationEpisodeDataset(self._generators["val"], episode_count, trainer.world_size)
        sampler = RankBatchSampler(range(trainer.global_rank, trainer.global_rank + 1))
        return create_dataloader(dataset, 0, trainer.strategy.root_device, sampler)

    def _create_training_generator(self, model: Model) -> EpisodeGenerator:
        features = self.extract_training_features(model, EvaluationTransform("squash", model.size))
        layout = _build_label_layout(self.train.classes)
        generator = EpisodeGenerator(features, self.train.labels, model.feature_dims, layout, self.variety, self.seed)
        for image_set, sources in zip(generator.image_sets, self._set_sources, strict=True):
            require(
                image_set.can_sample_episode(),
                f"Episodes need two classes, and a class with two images, in {sources[0]}.",
            )
        return generator

    def _create_validation_generator(self, model: Model) -> EpisodeGenerator:
        transform = EvaluationTransform("squash", model.size)
        features, self.validation = self._extract_features(self.validation, model, transform)
        return EpisodeGenerator(features, self.validation.labels, model.feature_dims, seed=_VALIDATION_SEED)


def _load_style(source: Source, max_images: int | None) -> ImageList:
    images = load_image_list(resolve_training_path(source))
    return take_balanced_subset(images, max_images) if max_images else images


def _concatenate_sets(sets: list[list[ImageList]]) -> ImageList:
    """Return the images of every style of every set, in classes named `set_index/style_index/class_name`."""
    paths: list[str] = []
    class_names: list[str] = []
    for set_index, styles in enumerate(sets):
        reference = styles[0]
        for style_index, images in enumerate(styles):
            reference_labels = images.map_labels(reference.classes)
            shared_class_count = len(set(reference_labels[reference_labels >= 0]))
            require(
                style_index == 0 or shared_class_count >= 2,
                f"{images.paths[0]} and {reference.paths[0]} are in styles of one set of data.sets, which must share "
                "two classes.",
            )
            paths += images.paths
            for reference_label, label in zip(reference_labels, images.labels, strict=True):
                # Class names match after normalization, so a shared class takes the first style's spelling.
                name = reference.classes[reference_label] if reference_label >= 0 else images.classes[label]
                class_names.append(f"{set_index}/{style_index}/{name}")
    return ImageList.from_class_names(paths, class_names)


def _build_label_layout(classes: Sequence[str]) -> list[np.ndarray]:
    """Return the labels (styles, classes) of each set of `_concatenate_sets`, with −1 for a missing class."""
    labels_by_set: dict[int, dict[str, dict[str, int]]] = {}
    for label, qualified_name in enumerate(classes):
        set_index, style_index, name = qualified_name.split("/", 2)
        labels_by_style = labels_by_set.setdefault(int(set_index), {})
        labels_by_style.setdefault(style_index, {})[name] = label
    layout = []
    for _, labels_by_style in sorted(labels_by_set.items()):
        names = sorted({name for labels in labels_by_style.values() for name in labels})
        layout.append(np.array([[labels.get(name, -1) for name in names] for labels in labels_by_style.values()]))
    return layout
