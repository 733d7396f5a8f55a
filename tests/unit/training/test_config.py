import re

import pytest

from relood.cli import main
from relood.losses import PAIR_LOSSES
from relood.training import OptimizerConfig
from relood.training.config import TrainingConfig


@pytest.mark.parametrize(
    ("preset", "loss", "init_args"), [("resend", "CompressedMSE", {"c": 10}), ("resend-h", "Hinge", {"delta": 0.01})]
)
def test_resend_preset_has_published_recipe(preset, loss, init_args):
    values = TrainingConfig(preset).values
    assert values["model"]["loss"] == {"class_path": f"relood.losses.{loss}", "init_args": init_args}
    assert values["trainer"]["max_steps"] == 33_000
    assert values["data"]["different_per_same"] == 20
    optimizer = OptimizerConfig(**values["model"]["optimizer"])
    learning_rates = [optimizer.lr * optimizer.compute_lr_multiplier(step, 33_000) for step in (249, 499, 32_999)]
    assert learning_rates == [0.004, 0.008, 0.008]


@pytest.fixture
def help_text(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["train", "--help"])
    return capsys.readouterr().out


def test_train_help_lists_losses_and_presets(help_text):
    assert [name for name in (*PAIR_LOSSES, "resend-h", "supcsi") if name not in help_text] == []


def test_train_help_lists_only_existing_keys(help_text):
    configs = [TrainingConfig(preset).values for preset in ("small", "relood")]
    listed_keys = re.findall(r"^  --(data|model|monitor)\.(\w+)", help_text, re.MULTILINE)
    assert ("data", "root") in listed_keys
    for section, key in listed_keys:
        assert any(key in config[section] for config in configs), f"{section}.{key}"
