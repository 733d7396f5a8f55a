import copy

import pytest
import timm
import torch
import torchvision
from torch import nn

import relood
from relood.models.encoders.classifier import remove_last_linear_layer, split_custom_module
from relood.models.model import Model
from relood.models.optimization import optimize_for_inference
from tests.helpers.networks import CENTERED_INPUTS, perturb_weights


@pytest.fixture
def created_networks(monkeypatch):
    """Replaces downloads by random weights. The list receives a copy of the first network, with its head."""
    networks = []
    create_timm_model = timm.create_model
    create_torchvision_model = torchvision.models.get_model
    load_state_dict = nn.Module.load_state_dict

    def record(network):
        if not networks:
            networks.append(copy.deepcopy(perturb_weights(network, scale=0.02)))
        return network

    def load_unless_downloaded(module, state_dict, **options):
        return state_dict and load_state_dict(module, state_dict, **options)

    monkeypatch.setattr(timm, "create_model", lambda name, pretrained, **kw: record(create_timm_model(name, **kw)))
    monkeypatch.setattr(
        torchvision.models, "get_model", lambda name, **kw: record(create_torchvision_model(name, **kw))
    )
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: None)
    monkeypatch.setattr(nn.Module, "load_state_dict", load_unless_downloaded)
    return networks


# Each size is small, but leaves a final feature map of more than one position.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("resnetv2_50x1_bit.goog_distilled_in1k", 64),
        ("dpn68", 64),
        ("levit_128s", 128),
        ("levit_conv_128s", 128),
        ("repvit_m0_9", 64),
        ("deit_tiny_distilled_patch16_224", 64),
        ("pit_ti_distilled_224", 64),
        ("efficientformerv2_s0", 64),
        ("mobilenetv3_small_050", None),
        ("convnext_atto", 64),
        ("test_vit", None),
        ("torchvision:googlenet:IMAGENET1K_V1", 64),
        ("torchvision:inception_v3:IMAGENET1K_V1", 107),
    ],
)
@torch.no_grad()
def test_classifier_reproduces_original_logits_before_and_after_saving(created_networks, tmp_path, name, size):
    model = Model.from_pretrained(name, size).eval()
    pixels = torch.randint(256, (2, 3, model.size, model.size), dtype=torch.uint8)
    expected = created_networks[0]((pixels / 255 - model.mean) / model.std)
    metadata = {"format": 2, "model": model.get_serializable_config()}
    torch.save({"state_dict": model.state_dict(prefix="model."), "relood": metadata}, tmp_path / "last.ckpt")
    reloaded = optimize_for_inference(relood.load_model(tmp_path))
    for candidate in (model, reloaded):
        logits = candidate.classifier(candidate(pixels))
        torch.testing.assert_close(logits, expected, rtol=1e-3, atol=1e-3 * float(expected.std()))


def test_clip_projection_is_not_a_classifier(created_networks):
    assert Model.from_pretrained("vit_xsmall_patch16_clip_224.tinyclip_yfcc15m").classifier is None


def test_remove_last_linear_layer_skips_convolutions():
    last_linear = nn.Linear(4, 2)
    network = nn.Sequential(nn.Linear(3, 4), nn.Sequential(last_linear), nn.Conv2d(2, 2, 1))
    assert remove_last_linear_layer(network) == ("1.0", last_linear)
    assert isinstance(network[1][0], nn.Identity)


@torch.no_grad()
def test_split_custom_module_finds_no_classifier_before_nonlinearity():
    network = nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 3), nn.Tanh())
    extractor, layer = split_custom_module(network, CENTERED_INPUTS)
    assert layer is None
    torch.testing.assert_close(extractor(CENTERED_INPUTS), network(CENTERED_INPUTS))
