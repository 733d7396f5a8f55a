import json
from pathlib import Path

import timm
import torch
import torchvision
from safetensors.torch import save_file
from torchvision.transforms.functional import normalize

import relood
from relood.models.encoders.factory import create_encoder
from tests.helpers.networks import (
    CLASS_NAMES,
    IMAGENET_INPUTS,
    PIXELS,
    assert_logits_close,
    perturb_weights,
    round_trip_model,
)


def test_timm_encoder_has_mean_of_its_weights():
    with torch.device("meta"):
        assert create_encoder("vit_tiny_patch16_224", pretrained=False).mean == (0.5, 0.5, 0.5)


def test_dinov2_defaults_to_224_px():
    with torch.device("meta"):
        assert create_encoder("vit_small_patch14_dinov2.lvd142m", pretrained=False).size == 224


def test_torchvision_weights_load_by_tag(tmp_path, monkeypatch):
    network = torchvision.models.mobilenet_v2().eval().requires_grad_(False)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    file_name = torchvision.models.MobileNet_V2_Weights.IMAGENET1K_V1.url.rpartition("/")[2]
    (tmp_path / "hub/checkpoints").mkdir(parents=True)
    torch.save(network.state_dict(), tmp_path / "hub/checkpoints" / file_name)
    assert_logits_close(relood.load_model("torchvision:mobilenet_v2:IMAGENET1K_V1"), network(IMAGENET_INPUTS))


def test_timm_hub_model_is_rebuilt_without_download(monkeypatch):
    network = perturb_weights(timm.create_model("test_vit", num_classes=3, img_size=32, depth=1))
    hub_config = {
        "architecture": "test_vit",
        "num_classes": 3,
        "label_names": CLASS_NAMES,
        "model_args": {"depth": 1},
        "pretrained_cfg": network.pretrained_cfg | {"input_size": (3, 32, 32), "std": (0.25,) * 3},
    }
    Path("config.json").write_text(json.dumps(hub_config))
    save_file(network.state_dict(), "model.safetensors")
    monkeypatch.setattr("timm.models._hub.hf_hub_download", lambda _="", filename="", **__: filename)
    model = relood.load_model("hf-hub:someone/animals")
    monkeypatch.setattr("timm.models._hub.hf_hub_download", None)
    assert model.heads.classes == CLASS_NAMES
    assert_logits_close(round_trip_model(model), network(normalize(PIXELS / 255, 0.5, 0.25)))
