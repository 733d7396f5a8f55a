import pytest
import torch
from torch import nn

import relood
from relood.models.encoders.factory import Encoder
from relood.models.model import HeadsConfig, Model
from relood.training.callbacks.unused_parameters import find_unused_parameters
from tests.helpers.training import assert_identical


@pytest.fixture
def process_group(restored_environment):
    """Clean up after DDP on one rank, whose reducer waits for every gradient as it does on several."""
    yield
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


class NoisyEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm2d(3)
        self.unused = nn.Linear(1, 1)
        self.frozen = nn.Linear(1, 1).requires_grad_(False)

    def forward(self, images):
        return self.norm(images).mean((2, 3)) + torch.rand(3)


def test_find_unused_parameters_changes_no_state():
    encoder = NoisyEncoder()
    model = Model(Encoder("noisy", encoder, 3, 16), HeadsConfig()).train()
    encoder.unused.eval()
    generator_state = torch.get_rng_state()
    assert set(find_unused_parameters(model)) == set(encoder.unused.parameters())
    assert torch.equal(torch.get_rng_state(), generator_state)
    assert encoder.norm.num_batches_tracked == 0 and encoder.norm.weight.grad is None
    assert encoder.norm.training and not encoder.unused.training


@pytest.mark.slow
@pytest.mark.parametrize("encoder_fixture", ["tiny_dinov2_spec", "tiny_clip_spec"])
@pytest.mark.usefixtures("process_group")
def test_ddp_resumes_single_process_run_with_unused_parameters(request, train, tmp_path, encoder_fixture):
    overrides = {"model.encoder": request.getfixturevalue(encoder_fixture), "model.pretrained": True}
    train(overrides, "uninterrupted", "demo")
    train(overrides | {"trainer.max_steps": 1}, "resumed", "demo")
    train(overrides | {"trainer.strategy": "ddp"}, "resumed", "demo")
    expected, actual = (relood.load_model(tmp_path / name).state_dict() for name in ("uninterrupted", "resumed"))
    assert_identical(actual, expected)
