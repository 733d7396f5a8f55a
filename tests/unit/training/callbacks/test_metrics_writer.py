import pytest
import torch
from pytorch_lightning.plugins import MixedPrecision

from relood import UserError
from tests.helpers.training import NO_VALIDATION, read_metric_by_step

pytestmark = pytest.mark.slow


class CallCountLoss(torch.nn.Module):
    """Its value is the number of its calls, but infinite `overflow_count` times from the second call on."""

    def __init__(self, overflow_count: int = 0):
        super().__init__()
        self.overflowing_calls = range(2, 2 + overflow_count)
        self.call_count = 0

    def forward(self, scores, labels):
        self.call_count += 1
        if self.call_count in self.overflowing_calls:
            return scores.sigmoid().mean() * torch.inf
        return 0 * scores.float().sum() + self.call_count


class CpuScalerPrecision(MixedPrecision):
    """The gradient scaler of float16 on a GPU, around float32 arithmetic."""

    def __init__(self):
        super().__init__("16-mixed", "cpu", torch.amp.GradScaler("cpu"))

    def autocast_context_manager(self):
        return torch.autocast("cpu", enabled=False)


@pytest.fixture
def scaler_overrides(monkeypatch):
    # The plugin must take precedence over the default precision.
    monkeypatch.setattr("relood.training.trainer.has_fast_bfloat16", lambda _: True)
    return NO_VALIDATION | {
        "model.loss": f"{__name__}.CallCountLoss",
        "trainer.plugins": [f"{__name__}.CpuScalerPrecision"],
        "trainer.log_every_n_steps": 2,
    }


def test_logged_loss_is_mean_over_accumulated_batches_and_steps(train, tmp_path):
    overrides = {"trainer.accumulate_grad_batches": 3, "trainer.log_every_n_steps": 2, "trainer.max_steps": 3}
    train(NO_VALIDATION | overrides | {"model.loss": f"{__name__}.CallCountLoss"})
    # The means of the calls 1 to 6, and 7 to 9.
    assert read_metric_by_step(tmp_path / "run", "loss") == pytest.approx({2: 3.5, 3: 8})


def test_overflow_that_scaler_skips_is_excluded_from_logged_loss(train, scaler_overrides, tmp_path):
    assert train(scaler_overrides | {"model.loss.overflow_count": 1})["steps"] == 4
    assert read_metric_by_step(tmp_path / "run", "loss") == pytest.approx({2: 1, 4: 3.5})


def test_more_than_20_consecutive_overflows_stop_run(train, scaler_overrides):
    with pytest.raises(UserError, match="inf at step 22"):
        train(scaler_overrides | {"model.loss.overflow_count": 99, "trainer.max_steps": 30})
