import json
import shutil
from pathlib import Path

import open_clip
import pytest
import torch
from torchvision.transforms.functional import normalize

import relood
from relood import UserError
from relood.models.encoders.clip import require_explicit_activation
from tests.helpers.networks import PIXELS, round_trip_model

OPENAI = {"quick_gelu": True, "hf_hub": "someone/quick/"}
LAION = {"hf_hub": "someone/plain/"}
SIGLIP = {"mean": (0.5,) * 3, "std": (0.5,) * 3}


@pytest.fixture
def publish_weights(monkeypatch):
    """A function that registers the settings of tiny-clip's published weights."""

    def publish(*configs):
        tags = {f"tag{index}": config for index, config in enumerate(configs)}
        monkeypatch.setitem(open_clip.pretrained._PRETRAINED, "tiny-clip", tags)

    return publish


@pytest.fixture
def weights_path(tiny_clip_spec):
    return tiny_clip_spec.split(":", 2)[2]


@torch.no_grad()
def assert_matches_open_clip(model, weights_path, settings):
    clip = open_clip.create_model("tiny-clip", weights_path, force_quick_gelu=settings.get("quick_gelu", False)).eval()
    mean, std = settings.get("mean", open_clip.OPENAI_DATASET_MEAN), settings.get("std", open_clip.OPENAI_DATASET_STD)
    expected = clip.encode_image(normalize(PIXELS / 255, mean, std))
    torch.testing.assert_close(round_trip_model(model)(PIXELS), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("settings", [OPENAI, SIGLIP], ids=["activation", "normalization"])
def test_file_gets_settings_that_all_published_weights_share(publish_weights, weights_path, settings):
    publish_weights(settings, settings)
    assert_matches_open_clip(relood.load_model(f"open_clip:tiny-clip:{weights_path}"), weights_path, settings)


def test_file_with_ambiguous_activation_is_rejected(publish_weights, weights_path):
    publish_weights(OPENAI, LAION)
    with pytest.raises(UserError, match=r"clip\.pt .*tiny-clip-quickgelu:.*tiny-clip-gelu:"):
        relood.load_model(f"open_clip:tiny-clip:{weights_path}")


@pytest.mark.parametrize(("suffix", "settings"), [("quickgelu", OPENAI), ("gelu", SIGLIP)])
def test_architecture_suffix_selects_activation(publish_weights, weights_path, suffix, settings):
    publish_weights(OPENAI, SIGLIP)
    assert_matches_open_clip(relood.load_model(f"open_clip:tiny-clip-{suffix}:{weights_path}"), weights_path, settings)


def test_file_with_ambiguous_normalization_requires_mean_and_std(publish_weights, weights_path):
    publish_weights(LAION, SIGLIP)
    name = f"open_clip:tiny-clip:{weights_path}"
    with pytest.raises(UserError, match="`mean` and `std`"):
        relood.load_model(name)
    assert_matches_open_clip(relood.load_model(name, **SIGLIP), weights_path, SIGLIP)


def test_file_in_hub_cache_gets_settings_of_its_repository(publish_weights, weights_path):
    publish_weights(OPENAI, LAION)
    Path("models--someone--quick").mkdir()
    path = shutil.copy(weights_path, "models--someone--quick")
    assert_matches_open_clip(relood.load_model(f"open_clip:tiny-clip:{path}"), weights_path, OPENAI)


def test_file_gets_settings_of_configuration_beside_it(publish_weights, weights_path):
    publish_weights(OPENAI, LAION)
    Path("open_clip_config.json").write_text(json.dumps({"model_cfg": {"quick_gelu": True}, "preprocess_cfg": SIGLIP}))
    path = shutil.copy(weights_path, "open_clip_pytorch_model.bin")
    assert_matches_open_clip(relood.load_model(f"open_clip:tiny-clip:{path}"), weights_path, OPENAI | SIGLIP)


def test_stored_plain_architecture_is_rebuilt_with_gelu(publish_weights, weights_path):
    model = relood.load_model(f"open_clip:tiny-clip:{weights_path}")
    publish_weights(OPENAI)
    assert_matches_open_clip(model, weights_path, LAION)


def test_require_explicit_activation_rejects_plain_name_of_quick_gelu_weights(publish_weights, weights_path):
    publish_weights(OPENAI)
    require_explicit_activation(f"resnet18+open_clip:tiny-clip-quickgelu:{weights_path}")
    with pytest.raises(UserError, match="tiny-clip-quickgelu:"):
        require_explicit_activation(f"resnet18+open_clip:tiny-clip:{weights_path}")
