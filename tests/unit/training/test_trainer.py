"""The Trainer that `relood train` builds, with Lightning's own callbacks and loggers."""

from unittest import mock

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from relood import UserError
from relood.files import read_yaml
from tests.helpers.fake_cuda import fake_cuda
from tests.helpers.training import NO_VALIDATION, build_callback_config, read_metric_by_step

pytestmark = pytest.mark.slow

LEARNING_RATE_MONITOR = {"trainer.callbacks": [build_callback_config("LearningRateMonitor")]}


def test_model_checkpoint_keeps_best_step_across_resume(train, tmp_path):
    callback = build_callback_config(
        "ModelCheckpoint", monitor="pair_auroc", mode="max", dirpath=str(tmp_path / "best"), filename="{step}"
    )
    overrides = {"trainer.val_check_interval": 1, "trainer.callbacks": [callback], "model.optimizer.lr": 0.05}
    for steps in (5, 9):
        train(overrides | {"trainer.max_steps": steps}, preset="demo")
    aurocs = read_metric_by_step(tmp_path / "run", "pair_auroc")
    best_step = max(range(1, 10), key=aurocs.get)
    assert [path.name for path in (tmp_path / "best").iterdir()] == [f"step={best_step}.ckpt"]


def test_early_stopping_finishes_run_permanently(train):
    callback = build_callback_config("EarlyStopping", monitor="pair_auroc", mode="max", patience=1, min_delta=5.0)
    overrides = {"trainer.val_check_interval": 1, "trainer.max_steps": 9, "trainer.callbacks": [callback]}
    summary = train(overrides, preset="demo")
    assert (summary["steps"], summary["finished"]) == (2, True)
    assert train(overrides, preset="demo") == summary


@pytest.mark.parametrize("class_name", ["EarlyStopping", "ModelCheckpoint"])
def test_unknown_monitor_error_lists_logged_metrics(train, class_name):
    with pytest.raises(UserError, match=r"pair_aurok.*pair_auroc"):
        train({"trainer.callbacks": [build_callback_config(class_name, monitor="pair_aurok")]}, preset="demo")


def test_tensorboard_gets_each_step_once_across_resume(train, tmp_path):
    log_directory = str(tmp_path / "tensorboard")
    logger = {"class_path": "TensorBoardLogger", "init_args": {"save_dir": log_directory, "name": "", "version": ""}}
    overrides = LEARNING_RATE_MONITOR | {"trainer.logger": logger, "trainer.val_check_interval": 2}
    for steps in (2, 4):
        train(overrides | {"trainer.max_steps": steps}, preset="demo")

    events = EventAccumulator(log_directory).Reload()
    for name, steps in (("loss", [1, 2, 3, 4]), ("pair_auroc", [2, 4])):
        expected = read_metric_by_step(tmp_path / "run", name)
        assert [event.step + 1 for event in events.Scalars(name)] == steps
        assert [event.value for event in events.Scalars(name)] == pytest.approx([expected[step] for step in steps])
    # The preset's learning rate of 0.0005 has a warm-up of 20 steps.
    learning_rates = [event.value for event in events.Scalars("lr-AdamW/pg2")]
    assert learning_rates == pytest.approx([2.5e-5, 5e-5, 7.5e-5, 1e-4])


def test_learning_rate_monitor_reaches_metrics_file_without_logger(train, tmp_path):
    train(LEARNING_RATE_MONITOR | {"trainer.val_check_interval": 2}, preset="demo")
    assert read_metric_by_step(tmp_path / "run", "lr-AdamW/pg2")[4] == pytest.approx(1e-4)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, True),
        ({"trainer.benchmark": False}, False),
        ({"trainer.deterministic": "warn"}, False),
        ({"trainer.accelerator": "cpu"}, False),
    ],
)
@pytest.mark.usefixtures("restored_environment")
def test_trainer_enables_cudnn_autotuning_on_cuda(train, monkeypatch, tmp_path, overrides, expected):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    monkeypatch.setattr(torch, "use_deterministic_algorithms", mock.Mock())
    values_during_fit = []

    def interrupt_fit(*_, **__):
        values_during_fit.append(torch.backends.cudnn.benchmark)
        raise KeyboardInterrupt

    monkeypatch.setattr("pytorch_lightning.Trainer.fit", interrupt_fit)
    with fake_cuda(), pytest.raises(KeyboardInterrupt):
        train({"trainer.accelerator": "auto"} | overrides, preset="demo")
    assert values_during_fit == [expected] and not torch.backends.cudnn.benchmark
    assert read_yaml(tmp_path / "run/config.yaml")["trainer"]["benchmark"] is overrides.get("trainer.benchmark")


@pytest.mark.parametrize(
    ("overrides", "expected_image_count"), [({}, 2 * 4096), ({"trainer.accumulate_grad_batches": 2}, 2 * 600)]
)
def test_resend_accumulates_to_4096_pairs_unless_accumulation_is_set(train, overrides, expected_image_count):
    cached_features = {"model.freeze_encoder": True, "data.cached_views": 1}
    one_step = {"data.batch_size": 600, "trainer.max_steps": 1}
    summary = train(NO_VALIDATION | cached_features | one_step | overrides, preset="resend")
    assert summary["images"] == expected_image_count
