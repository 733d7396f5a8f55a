import errno
import os

import pytest
import torch

from relood import UserError
from tests.helpers.training import NO_VALIDATION, load_weights

pytestmark = pytest.mark.slow


class DivergingLoss(torch.nn.Module):
    """From its third call on, its value or only its gradient is NaN."""

    def __init__(self, only_gradient: bool = False):
        super().__init__()
        self.only_gradient = only_gradient
        self.call_count = 0

    def forward(self, scores, labels):
        self.call_count += 1
        if self.call_count < 3:
            return (-labels * scores).exp().mean()
        return (scores * 0).sqrt().sum() if self.only_gradient else scores.sum() * torch.nan


@pytest.mark.parametrize("only_gradient", [False, True])
def test_checkpoint_is_not_replaced_after_nan(train, tmp_path, only_gradient):
    loss = {"class_path": f"{__name__}.DivergingLoss", "init_args": {"only_gradient": only_gradient}}
    with pytest.raises(UserError, match=r"(?i)nan.* at step 3"):
        train(NO_VALIDATION | {"model.loss": loss, "monitor.checkpoint_every": 1})
    assert torch.load(tmp_path / "run/last.ckpt")["global_step"] == 2
    assert all(tensor.isfinite().all() for tensor in load_weights(tmp_path / "run").values())


@pytest.mark.parametrize("error_code", [errno.ENOSPC, errno.EROFS, errno.EACCES])
def test_checkpoint_is_not_replaced_by_failed_write(finished_run, train, monkeypatch, error_code):
    def fail_for_large_file(descriptor):
        if os.fstat(descriptor).st_size > 100_000:
            raise OSError(error_code, os.strerror(error_code))

    expected = (finished_run / "last.ckpt").read_bytes()
    monkeypatch.setattr(os, "fsync", fail_for_large_file)
    with pytest.raises(UserError, match=f"last.ckpt: {os.strerror(error_code)}"):
        train(NO_VALIDATION | {"trainer.max_steps": 5})
    assert (finished_run / "last.ckpt").read_bytes() == expected
    assert not list(finished_run.rglob("*.partial"))
