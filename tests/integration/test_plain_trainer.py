"""The modules and DataModules under a user's own Lightning Trainer."""

from types import SimpleNamespace

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint

import relood
from relood.data.augmentation import Augmentation
from relood.evaluation.datamodule import EvaluationDataModule
from relood.losses import BCE
from relood.models.relation import HeadShape
from relood.training import ImageDataModule, OptimizerConfig, PairDataModule, PairModule, StyleModule
from relood.training.config import TrainingConfig
from tests.helpers.training import (
    MODULE_FACTORIES,
    TINY_ENCODER,
    TINY_HEAD,
    TINY_HEAD_OVERRIDES,
    assert_identical,
    compute_reference_metrics,
    create_trainer,
    load_pixels,
    read_metric_by_step,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("restored_environment")]


class TrainingRecorder(pl.Callback):
    def __init__(self):
        self.batch_sizes = []
        self.gradient_norms = []
        self.pair_aurocs = {}

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.batch_sizes.append(len(batch.inputs))
        gradients = [parameter.grad for parameter in module.parameters()]
        self.gradient_norms.append(float(torch.nn.utils.get_total_norm(gradients)))

    def on_validation_end(self, trainer, module):
        self.pair_aurocs[trainer.global_step] = float(trainer.callback_metrics["pair_auroc"])


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def ood_sets(color_dataset):
    return {"support": color_dataset / "support", "test": color_dataset / "test"}


@pytest.fixture(scope="module", params=MODULE_FACTORIES)
def fitted(request, color_dataset, ood_sets, tmp_path_factory):
    """Each objective after three steps, and its copy from the Trainer's default checkpoint."""
    torch.manual_seed(0)
    module = MODULE_FACTORIES[request.param]()
    datamodule = module.datamodule_class(
        root=color_dataset / "train", batch_size=16, seed=0, ood=EvaluationDataModule(**ood_sets)
    )
    trainer = create_trainer(max_steps=3, default_root_dir=tmp_path_factory.mktemp(request.param))
    trainer.fit(module, datamodule)
    checkpoint = trainer.checkpoint_callback.best_model_path
    module_class = StyleModule if isinstance(module, StyleModule) else type(module)
    return SimpleNamespace(
        module=module,
        datamodule=datamodule,
        metrics={name: float(value) for name, value in trainer.callback_metrics.items()},
        checkpoint=checkpoint,
        loaded_module=module_class.load_from_checkpoint(checkpoint),
    )


def test_fit_logs_metrics_that_match_reference_implementation(fitted):
    expected = compute_reference_metrics(fitted.module.model, fitted.datamodule.validation)
    assert {name: fitted.metrics[name] for name in expected} == pytest.approx(expected, abs=1e-3)
    assert fitted.metrics["r2"] == pytest.approx(expected["r2"], rel=0.01)
    assert 0 < fitted.metrics["loss"] < float("inf")


def test_load_from_checkpoint_restores_class_and_hyperparameters(fitted):
    assert type(fitted.loaded_module) is type(fitted.module)
    assert fitted.loaded_module.hparams == fitted.module.hparams


def test_validate_after_loading_repeats_last_metrics(fitted):
    datamodule = type(fitted.datamodule).load_from_checkpoint(fitted.checkpoint)
    (metrics,) = create_trainer().validate(fitted.loaded_module, datamodule, verbose=False)
    assert metrics.keys() == fitted.metrics.keys() - {"loss", "ood_auroc"}
    assert metrics == pytest.approx({name: fitted.metrics[name] for name in metrics})


def test_ood_auroc_of_fit_and_validate_matches_evaluate(fitted, ood_sets):
    detector = "resend" if isinstance(fitted.module, PairModule) else "auto"
    expected = relood.evaluate(fitted.checkpoint, detector=detector, **ood_sets).means[0].auroc
    datamodule = EvaluationDataModule(**ood_sets, batch_size=7)
    (metrics,) = create_trainer().validate(fitted.loaded_module, datamodule, verbose=False)
    assert [fitted.metrics["ood_auroc"], metrics["ood_auroc"]] == pytest.approx([expected] * 2, abs=0.01)


def test_predict_returns_features_of_loaded_model(fitted, ood_sets):
    datamodule = EvaluationDataModule(**ood_sets, batch_size=7)
    features = torch.cat(create_trainer().predict(fitted.loaded_module, datamodule))
    expected = relood.load_model(fitted.checkpoint)(load_pixels(datamodule.suite.image_paths))
    torch.testing.assert_close(features, expected, atol=1e-4, rtol=1e-4)


def test_validate_without_fit_matches_reference_implementation(color_dataset):
    module = PairModule(head=TINY_HEAD, **TINY_ENCODER)
    datamodule = PairDataModule(root=color_dataset / "train")
    (metrics,) = create_trainer().validate(module, datamodule, verbose=False)
    expected = compute_reference_metrics(module.model, datamodule.validation)
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=1e-3)


def test_fit_matches_train_command(fast_training_overrides):
    pairing = {"data.pairing": "independent", "data.batch_size": 8, "data.pairs_per_step": 14, "model.replay": 16}
    length = {"trainer.val_check_interval": 2, "trainer.max_steps": 5}
    overrides = fast_training_overrides | TINY_HEAD_OVERRIDES | pairing | length
    relood.train("demo", "run", 3, overrides)

    config = TrainingConfig("demo", overrides).values
    pl.seed_everything(3)
    optimizer = OptimizerConfig(**config["model"]["optimizer"])
    module = PairModule(BCE(), HeadShape(**config["model"]["head"]), replay=16, optimizer=optimizer, **TINY_ENCODER)
    datamodule = PairDataModule(**config["data"] | {"augmentation": Augmentation(**config["data"]["augmentation"])})
    recorder = TrainingRecorder()
    create_trainer(max_steps=5, val_check_interval=2, callbacks=[recorder]).fit(module, datamodule)

    assert_identical(module.model.state_dict(), relood.load_model("run").state_dict())
    assert recorder.pair_aurocs == read_metric_by_step("run", "pair_auroc")
    assert list(recorder.pair_aurocs) == [0, 2, 4, 5]
    assert max(recorder.batch_sizes) == 8 and sum(recorder.batch_sizes) == 5 * 2 * 14


@pytest.mark.parametrize("length", [{"max_steps": 8}, {"max_epochs": 2}])
@pytest.mark.filterwarnings("ignore:You're resuming")
def test_fit_resumes_exactly_from_model_checkpoint(color_dataset, length):
    def fit_classifier(checkpoint=None):
        torch.manual_seed(0)
        module = MODULE_FACTORIES["classifier"]()
        callback = ModelCheckpoint("checkpoints", "{step}", every_n_train_steps=3, save_top_k=-1)
        trainer = create_trainer(**length, callbacks=[callback])
        datamodule = ImageDataModule(root=color_dataset / "train", batch_size=16, workers=1)
        trainer.fit(module, datamodule, ckpt_path=checkpoint)
        assert trainer.global_step == 8
        return module.state_dict()

    expected = fit_classifier()
    assert_identical(fit_classifier("checkpoints/step=3.ckpt"), expected)


def test_early_stopping_counts_passes_over_images_in_step_based_run(color_dataset):
    callback = EarlyStopping(monitor="pair_auroc", mode="max", patience=1, min_delta=5.0)
    trainer = create_trainer(max_steps=99, callbacks=[callback])
    trainer.fit(MODULE_FACTORIES["pairs"](), PairDataModule(root=color_dataset / "train", batch_size=16))
    assert trainer.global_step == 2 * 64 / 16


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_fit_clips_gradients(color_dataset, precision):
    recorder = TrainingRecorder()
    trainer = create_trainer(
        max_steps=2, limit_val_batches=0, precision=precision, gradient_clip_val=1e-3, callbacks=[recorder]
    )
    trainer.fit(MODULE_FACTORIES["pairs"](), PairDataModule(root=color_dataset / "train", batch_size=8))
    assert recorder.gradient_norms == pytest.approx([1e-3] * 2, rel=0.01)
