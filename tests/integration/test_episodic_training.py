"""Training of the episodic head, with `relood.train` and with a plain Trainer."""

import csv
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from sklearn.metrics import roc_auc_score

import relood
from relood import UserError
from relood.data.episodes import QUERIES_PER_SIDE
from relood.detectors import create_detector
from relood.losses import SCE
from relood.training import EpisodeDataModule, EpisodicModule, OptimizerConfig


class Runs(NamedTuple):
    """The directories of two runs of six steps, and the summary of the one that was resumed at step 3."""

    uninterrupted: Path
    resumed: Path
    resumed_summary: dict


def compute_mean_auroc(scores):
    is_known = np.arange(2 * QUERIES_PER_SIDE) < QUERIES_PER_SIDE
    return np.mean([roc_auc_score(is_known, episode_scores) for episode_scores in scores.detach()])


def compute_head_scores(module, batch):
    """Return the known logit minus the unknown one, without the pool."""
    logits, _ = module.head(batch.relations._replace(to_pool=None))
    return logits[..., 0] - logits[..., 1]


@pytest.fixture(scope="module")
def second_domain(write_class_images, tmp_path_factory):
    """Images that share two classes with the support set of `color_dataset`."""
    return write_class_images(tmp_path_factory.mktemp("second_domain"), ["Ant", "bee", "fox"], seed=5)


@pytest.fixture(scope="module")
def overrides(fast_training_overrides, color_dataset, second_domain):
    return fast_training_overrides | {
        "model.encoder": "test_resnet+test_vit",
        "model.optimizer.schedule": "constant",
        "model.optimizer.warmup": 0,
        "data.sets": [[str(color_dataset / "support"), str(second_domain)]],
        "data.episodes": 12,
        "data.batch_size": 4,
    }


@pytest.fixture(scope="module")
def runs(overrides, tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs")
    relood.train("relood", directory / "uninterrupted", overrides=overrides | {"trainer.max_steps": 6})
    relood.train("relood", directory / "resumed", overrides=overrides | {"trainer.max_steps": 3})
    summary = relood.train("relood", directory / "resumed", overrides=overrides | {"trainer.max_steps": 6})
    return Runs(directory / "uninterrupted", directory / "resumed", summary)


@pytest.fixture(scope="module")
def trained_model(runs):
    return relood.load_model(runs.resumed)


def test_episodic_run_resumes_exactly(runs, trained_model):
    expected = relood.load_model(runs.uninterrupted).state_dict()
    torch.testing.assert_close(trained_model.state_dict(), expected, rtol=0, atol=0)


def test_episodic_run_summary_has_query_count_and_metrics(runs):
    assert runs.resumed_summary["images"] == 6 * 4 * 48
    assert {"episode_auroc", "r2"} <= runs.resumed_summary["metrics"].keys()


def test_episodic_run_logs_each_step_once(runs):
    rows = csv.DictReader((runs.resumed / "metrics.csv").read_text().splitlines())
    assert [int(row["step"]) for row in rows] == list(range(7))


def test_fitted_detector_uses_trained_head(runs, trained_model, color_dataset, tmp_path):
    relood.fit(color_dataset / "support", tmp_path / "detector", runs.resumed)
    head = relood.load(tmp_path / "detector").detector.head
    torch.testing.assert_close(head.state_dict(), trained_model.episodic.state_dict())


def test_auto_detector_of_ensemble_uses_trained_head(runs, trained_model):
    detector = create_detector("auto", relood.load_model(f"{runs.resumed}+{runs.uninterrupted}"))
    torch.testing.assert_close(detector.head.state_dict(), trained_model.episodic.state_dict())


def test_r2_of_episodic_run_is_measured_on_episodes(runs, color_dataset):
    (result,) = relood.r2(runs.resumed, color_dataset / "train", pairs=480)
    assert (result.on, result.count) == ("episodes", 480)
    assert 0 < result.r2 < 1


def test_episodic_run_does_not_resume_after_additional_set_changes(runs, overrides, second_domain, tmp_path):
    moved_image = (second_domain / "fox/0.png").rename(tmp_path / "0.png")
    try:
        with pytest.raises(UserError, match=r"data\.root .*images.*resumed"):
            relood.train("relood", runs.resumed, overrides=overrides | {"trainer.max_steps": 7})
    finally:
        moved_image.rename(second_domain / "fox/0.png")


def test_train_rejects_domains_without_shared_classes(overrides, color_dataset, second_domain, tmp_path):
    sets = [[str(color_dataset / "train"), str(second_domain)]]
    with pytest.raises(UserError, match=r"share.* two classes"):
        relood.train("relood", tmp_path / "run", overrides=overrides | {"data.sets": sets})


@pytest.fixture(scope="module")
def fitted_trainer(color_dataset):
    torch.manual_seed(0)
    optimizer = OptimizerConfig("adamw", lr=0.01, warmup=0)
    module = EpisodicModule(SCE(), encoder="test_resnet", pretrained=False, size=32, optimizer=optimizer)
    trainer = pl.Trainer(
        accelerator="cpu",
        max_steps=40,
        val_check_interval=40,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(module, EpisodeDataModule(root=color_dataset / "train", episodes=16, seed=0))
    return trainer


def test_episodic_module_improves_on_whitened_baseline(fitted_trainer):
    batch = fitted_trainer.train_dataloader.dataset.source.get_batch(range(16))
    head_error = 1 - compute_mean_auroc(compute_head_scores(fitted_trainer.lightning_module, batch))
    baseline_error = 1 - compute_mean_auroc(batch.base)
    assert head_error < 0.8 * baseline_error


def test_episodic_module_validation_metrics_match_scikit_learn(fitted_trainer):
    batch = fitted_trainer.val_dataloaders.dataset[0]
    expected = {
        "episode_auroc": compute_mean_auroc(compute_head_scores(fitted_trainer.lightning_module, batch)),
        "whitened_auroc": compute_mean_auroc(batch.base),
    }
    actual = {name: float(fitted_trainer.callback_metrics[name]) for name in expected}
    assert actual == pytest.approx(expected, abs=1e-3)
