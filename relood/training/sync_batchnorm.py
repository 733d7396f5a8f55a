"""Synchronized batch normalization for timm encoders."""

from pytorch_lightning.plugins import TorchSyncBatchNorm
from timm.layers import convert_sync_batchnorm
from torch import nn


class TimmSyncBatchNorm(TorchSyncBatchNorm):
    """Converts with timm, since torch's conversion drops the activation that many timm norm layers contain."""

    def apply(self, model: nn.Module) -> nn.Module:
        return convert_sync_batchnorm(model).train(model.training)

    def revert(self, model: nn.Module) -> nn.Module:
        return model  # outside training, the synchronized layers behave as plain ones
