from types import SimpleNamespace

import onnxruntime
import pytest
import torch

import relood
from relood.training import ImageDataModule
from tests.helpers.training import (
    CONSTANT_SCHEDULE,
    MODULE_FACTORIES,
    NO_VALIDATION,
    assert_identical,
    create_trainer,
    list_changed_submodules,
    load_weights,
)

pytestmark = pytest.mark.slow

TRAINED_SUBMODULES = {"test_resnet": "encoder", "test_vit": "projection"}


@pytest.fixture(scope="module", params=TRAINED_SUBMODULES)
def style_runs(request, fast_training_overrides, tmp_path_factory):
    """Runs of the `style` preset: of no steps, of four steps, and of four steps with a resume after two."""
    directory = tmp_path_factory.mktemp("style")
    overrides = fast_training_overrides | CONSTANT_SCHEDULE | NO_VALIDATION
    overrides |= {"model.encoder": request.param, "model.train_size": 64}
    for name, steps in (("initial", 0), ("uninterrupted", 4), ("resumed", 2), ("resumed", 4)):
        relood.train("style", directory / name, overrides=overrides | {"trainer.max_steps": steps})
    return SimpleNamespace(encoder=request.param, **{path.name: path for path in directory.iterdir()})


def test_style_preset_tunes_cnn_and_maps_transformer(style_runs):
    changed = list_changed_submodules(load_weights(style_runs.initial), load_weights(style_runs.uninterrupted))
    assert changed == {TRAINED_SUBMODULES[style_runs.encoder]}


def test_style_preset_resumes_exactly(style_runs):
    assert_identical(load_weights(style_runs.resumed), load_weights(style_runs.uninterrupted))


def test_style_model_exports_to_onnx(style_runs, color_dataset, tmp_path):
    detector = relood.fit(color_dataset / "support", tmp_path / "detector", style_runs.uninterrupted)
    session = onnxruntime.InferenceSession(relood.export(tmp_path / "detector", tmp_path / "detector.onnx"))
    pixels = torch.randint(256, (3, 3, 32, 32), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    expected = [prediction.score for prediction in detector.score(pixels)]
    assert session.run(["score"], {"pixels": pixels.numpy()})[0] == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize(("file_size", "expected_size"), [(200, 128), (64, 64)])
def test_style_module_loads_images_at_most_at_train_size(write_class_images, tmp_path, file_size, expected_size):
    root = write_class_images(tmp_path, ["a", "b"], 4, 0, file_size)
    trainer = create_trainer(max_steps=1, limit_val_batches=0, enable_checkpointing=False)
    trainer.fit(MODULE_FACTORIES["tuned"](), ImageDataModule(root=root, batch_size=8))
    assert trainer.train_dataloader.dataset[0].inputs.shape[2:] == (expected_size, expected_size)
