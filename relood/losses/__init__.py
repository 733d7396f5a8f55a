"""Loss modules: the pair losses of relational pre-training, and the contrastive loss of the baselines."""

from relood.losses.contrastive import Contrastive
from relood.losses.pairs import BCE, SCE, CompressedMSE, Focal, Hinge

PAIR_LOSSES = {loss.__name__: loss for loss in (BCE, SCE, Focal, CompressedMSE, Hinge)}
"""The pair loss classes, by the name that model.loss accepts."""

__all__ = ["BCE", "PAIR_LOSSES", "SCE", "CompressedMSE", "Contrastive", "Focal", "Hinge"]
