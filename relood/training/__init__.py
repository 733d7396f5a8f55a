"""LightningModules and LightningDataModules for pre-training, and the `relood train` command that runs them."""

from relood.training.datamodules.episodic import EpisodeDataModule
from relood.training.datamodules.image import ImageDataModule
from relood.training.datamodules.pair import PairDataModule
from relood.training.modules.base import Objective
from relood.training.modules.baselines import ClassifierModule, ContrastiveModule
from relood.training.modules.episodic import EpisodicModule
from relood.training.modules.pair import PairModule
from relood.training.modules.style import MappedStyleModule, StyleModule, TunedStyleModule
from relood.training.optimizer import OptimizerConfig

__all__ = [
    "ClassifierModule",
    "ContrastiveModule",
    "EpisodeDataModule",
    "EpisodicModule",
    "ImageDataModule",
    "MappedStyleModule",
    "Objective",
    "OptimizerConfig",
    "PairDataModule",
    "PairModule",
    "StyleModule",
    "TunedStyleModule",
]
