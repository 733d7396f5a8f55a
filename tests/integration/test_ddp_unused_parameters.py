"""Two ranks with an encoder whose output leaves some parameters unused."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch

from relood.training import Objective
from tests.helpers.training import assert_identical, format_flags

pytestmark = [pytest.mark.slow, pytest.mark.release]


class MaskTokenObjective(Objective):
    """Uses a parameter that the encoder's output does not, with a different gradient on each rank."""

    def loss_of(self, batch):
        mask_token = self.model.encoder.network.embeddings.mask_token
        return self(batch.inputs).square().mean() + (self.global_rank + 1) * mask_token.sum()


class ParameterWriter(pl.Callback):
    def on_train_end(self, trainer, module):
        torch.save(dict(module.state_dict()), Path(trainer.default_root_dir, f"rank{trainer.global_rank}.pt"))


def test_ddp_averages_gradient_of_parameter_that_only_loss_uses(
    fast_training_overrides, tiny_dinov2_spec, monkeypatch, tmp_path
):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    overrides = fast_training_overrides | {
        "objective": f"{__name__}.MaskTokenObjective",
        "model.encoder": tiny_dinov2_spec,
        "model.optimizer": json.dumps({"name": "sgd", "lr": 0.125, "momentum": 0, "weight_decay": 0, "warmup": 0}),
        "trainer.callbacks": f"[{__name__}.ParameterWriter]",
        "trainer.devices": 2,
        "trainer.accumulate_grad_batches": 2,
    }
    (tmp_path / "empty.yaml").write_text("name: test")
    command = [sys.executable, "-m", "relood", "train", f"--config={tmp_path}/empty.yaml", f"--out={tmp_path}/run"]
    subprocess.run([*command, *format_flags(overrides)], check=True, timeout=180)
    first, second = (torch.load(tmp_path / f"run/rank{rank}.pt") for rank in range(2))
    assert_identical(first, second)
    # Four steps from zero, with a mean gradient of 1.5.
    assert first["model.encoder.network.embeddings.mask_token"].unique().tolist() == [-4 * 0.125 * 1.5]
