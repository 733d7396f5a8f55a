import shutil

import pytest
import torch

from relood import UserError
from relood.training import PairModule
from tests.helpers.training import NO_VALIDATION

pytestmark = pytest.mark.slow


class InputRecordingModule(PairModule):
    recorded_inputs = None

    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.recorded_inputs.append(batch.inputs.clone())
        return batch


@pytest.fixture
def full_batch_overrides(color_dataset, tmp_path):
    """Overrides that put all 64 images of a modifiable copy into each batch."""
    root = shutil.copytree(color_dataset / "train", tmp_path / "images")
    return {"data.root": root, "data.held_out": 0, "data.batch_size": 64, "trainer.max_steps": 2}


def test_unreadable_image_is_replaced_and_logged_once(train, full_batch_overrides, tmp_path, caplog):
    (tmp_path / "images/class0/0.png").write_text("")
    assert train(full_batch_overrides)["images"] == 2 * 64
    assert caplog.text.count("class0/0.png") == 1


def test_unreadable_images_over_limit_stop_run(train, full_batch_overrides, tmp_path):
    for class_name in ("class0", "class1"):
        (tmp_path / "images" / class_name / "0.png").write_text("")
    with pytest.raises(UserError, match=r"2 images.*data\.max_unreadable"):
        train(full_batch_overrides)


def test_objective_hook_gets_same_pixels_from_host_and_device_augmentation(train, monkeypatch):
    overrides = {"objective": f"{__name__}.InputRecordingModule", "data.augmentation.jitter_probability": 0.5}
    runs = []
    for augment_on, workers in (("host", 1), ("device", 0), ("device", 2)):
        monkeypatch.setattr(InputRecordingModule, "recorded_inputs", [])
        loading = {"data.augment_on": augment_on, "data.workers": workers}
        train(NO_VALIDATION | overrides | loading, f"{augment_on}-{workers}", "demo")
        runs.append(torch.stack(InputRecordingModule.recorded_inputs))
    host_inputs, *device_runs = runs
    assert host_inputs.shape == (4, 16, 3, 32, 32) and not torch.equal(host_inputs[0], host_inputs[1])
    assert all(torch.equal(host_inputs, device_inputs) for device_inputs in device_runs)
