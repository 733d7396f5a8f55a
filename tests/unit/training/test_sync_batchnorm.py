import torch
from torch import nn

from relood.training import PairModule
from relood.training.sync_batchnorm import TimmSyncBatchNorm
from tests.helpers.training import TINY_HEAD


def test_timm_sync_batchnorm_keeps_activations_and_frozen_statistics():
    torch.manual_seed(0)
    module = PairModule(head=TINY_HEAD, encoder="test_efficientnet", pretrained=False, freeze_statistics=True)
    pixels = torch.randint(256, (2, 3, 32, 32))
    expected = module(pixels)
    converted = TimmSyncBatchNorm().apply(module)
    assert isinstance(converted.model.encoder.bn1, nn.SyncBatchNorm)
    torch.testing.assert_close(converted(pixels), expected, rtol=1e-4, atol=0)
