"""Fingerprints as release 0.2.0 computes them. Stored files contain them, so never edit a value to pass a test."""

import struct

import pytest
import torch

import relood
from relood.data.sources import load_image_list
from relood.fingerprints import compute_dataset_fingerprint, compute_model_fingerprint, compute_run_fingerprint
from relood.models.encoders.factory import create_encoder
from relood.models.model import HeadsConfig, Model, ProjectionConfig
from relood.models.relation import HeadShape
from relood.training.config import TrainingConfig

RUN_FINGERPRINTS = {
    "relood": "6aece9e6aa57d30a",
    "style": "d1e8eaa38cc3d698",
    "resend": "ac2d23ecf1441cef",
    "resend-h": "885e0ac97fd3462e",
    "small": "5cb9fc766a36c15b",
    "small-tuned": "1d1e69ef41bef89a",
    "resnet": "43707b71de7beda7",
    "vit": "22e1bc89d8005996",
    "cutmix": "f3cc4f0119f4ef9d",
    "simclr": "d39b0530e466365e",
    "supclr": "43795f340ea54a3c",
    "csi": "3c3cfed6c55da827",
    "supcsi": "b1cdda95d8e491eb",
    "cifar": "7ec02bc06b20a000",
    "demo": "26ab9f37a6cccb6c",
}


@pytest.fixture
def image_directory(tmp_path):
    """Three classes of 8 px BMP files, written byte by byte so that no encoder's version matters."""
    header = struct.pack("<2sI4xIIiiHH24x", b"BM", 54 + 192, 54, 40, 8, 8, 1, 24)
    for label, name in enumerate(["ant", "bee", "cat"]):
        (tmp_path / "images" / name).mkdir(parents=True)
        for index in range(2):
            pixels = bytes((offset * (label + 1) + index) % 256 for offset in range(192))
            (tmp_path / "images" / name / f"{index}.bmp").write_bytes(header + pixels)
    return tmp_path / "images"


@pytest.fixture
def model():
    """A model with every kind of head, whose weights come from no random generator."""
    heads = HeadsConfig(ProjectionConfig("map", 512), HeadShape(16, 1, 2, 8), classes=["ant", "bee", "cat"], episodic=8)
    model = Model(create_encoder("resnet18_cifar", pretrained=False), heads).eval()
    for tensor in model.state_dict().values():
        tensor.copy_((torch.arange(tensor.numel()) % 7 + 1).reshape(tensor.shape) / 4096)
    return model


def test_dataset_fingerprint_is_pinned(image_directory):
    assert compute_dataset_fingerprint(load_image_list(image_directory)) == "dcdef1d8a017e92f"


def test_model_fingerprint_is_pinned(model):
    assert compute_model_fingerprint(model) == ("893c0ab29ffb6950", "06b5d794747c716d")


@pytest.mark.parametrize("preset", RUN_FINGERPRINTS)
def test_run_fingerprint_is_pinned(preset):
    metadata = {"data": "0123456789abcdef", "held_out": [], "global_batch": 64, "precision": "32-true", "step": 10}
    assert compute_run_fingerprint(TrainingConfig(preset).values, metadata) == RUN_FINGERPRINTS[preset]


def test_feature_cache_directory_name_is_pinned(model, image_directory, monkeypatch, tmp_path):
    monkeypatch.setenv("RELOOD_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # the name depends on the device type
    relood.embed(image_directory, model=model, precision="float32")
    assert [path.name for path in (tmp_path / "cache/features").iterdir()] == ["62d19331dd4437f4a4c1472d19b7152e"]
