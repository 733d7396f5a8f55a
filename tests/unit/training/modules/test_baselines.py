import pytest

import relood
from tests.helpers.training import NO_VALIDATION, read_metric_by_step

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("preset", ["resnet", "cutmix", "vit", "cifar", "simclr", "supclr", "csi", "supcsi"])
def test_baseline_preset_reduces_loss_and_detects_ood(train, tmp_path, color_dataset, preset):
    overrides = {
        "model.encoder": "test_vit" if preset == "vit" else "test_resnet",
        "model.optimizer": {"name": "adamw", "warmup": 0},
        "data.augmentation": {"jitter_probability": 0, "greyscale": 0, "rand_augment": 0},
    }
    train(overrides | {"model.optimizer.lr": 0.003, "trainer.max_steps": 30}, "trained", preset)
    train(overrides | NO_VALIDATION | {"model.optimizer.lr": 0, "trainer.max_steps": 15}, "untrained", preset)

    losses, untrained_losses = (
        list(read_metric_by_step(tmp_path / name, "loss").values()) for name in ("trained", "untrained")
    )
    assert sum(losses[-5:]) < 0.95 * sum(losses[:5])
    assert sum(losses[10:15]) < 0.97 * sum(untrained_losses[10:15])  # on the same batches
    results = relood.evaluate(
        tmp_path / "trained", support=color_dataset / "support", test=color_dataset / "test", detector="prototype"
    )
    assert results.means[0].auroc > 0.6
