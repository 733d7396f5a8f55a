import pytest
import timm
import torch
import torchvision
from torch import nn

import relood
from relood import UserError
from tests.helpers.networks import (
    CENTERED_INPUTS,
    CENTERED_OVERRIDES,
    IMAGENET_INPUTS,
    assert_features_close,
    assert_logits_close,
    create_small_resnet,
    perturb_weights,
    round_trip_model,
)


@pytest.fixture(scope="module")
def shufflenet():
    """A torchvision network with 1,024 features and no head."""
    torch.manual_seed(0)
    network = torchvision.models.shufflenet_v2_x0_5()
    network.fc = nn.Identity()
    return perturb_weights(network)


def load_with_head(shufflenet, head):
    torch.save(shufflenet.state_dict() | head.state_dict(prefix="fc."), "w.pt")
    return round_trip_model(relood.load_model("torchvision:shufflenet_v2_x0_5:w.pt"))


@pytest.mark.parametrize(
    "create_head",
    [lambda: nn.Linear(1024, 3, bias=False), lambda: nn.Sequential(nn.Dropout(), nn.Linear(1024, 3))],
    ids=["no_bias", "dropout"],
)
def test_replaced_linear_head_becomes_classifier(shufflenet, create_head):
    head = perturb_weights(create_head())
    assert_logits_close(load_with_head(shufflenet, head), head(shufflenet(IMAGENET_INPUTS)))


def test_weights_without_head_have_no_classifier(shufflenet):
    model = load_with_head(shufflenet, nn.Identity())
    assert model.classifier is None
    assert_features_close(model, shufflenet(IMAGENET_INPUTS))


def test_mlp_head_is_ignored_with_warning(shufflenet, caplog):
    model = load_with_head(shufflenet, nn.Sequential(nn.Linear(1024, 8), nn.Tanh(), nn.Linear(8, 3)))
    assert "no classifier: fc.0.weight and 3 more" in caplog.text
    assert model.classifier is None
    assert_features_close(model, shufflenet(IMAGENET_INPUTS))


def test_squeezenet_head_is_ignored_with_warning(caplog):
    torch.save(torchvision.models.squeezenet1_1(num_classes=3).state_dict(), "w.pt")
    assert relood.load_model("torchvision:squeezenet1_1:w.pt").classifier is None
    assert "classifier.1.weight" in caplog.text


def test_distilled_heads_become_one_classifier():
    network = perturb_weights(timm.create_model("pit_ti_distilled_224", num_classes=3, img_size=32))
    torch.save(network.state_dict(), "w.pt")
    model = relood.load_model("timm:pit_ti_distilled_224:w.pt", **CENTERED_OVERRIDES)
    assert_logits_close(model, network(CENTERED_INPUTS))


def test_wrapper_with_numbered_layers_and_own_classifier_loads(caplog):
    backbone = nn.Sequential(*list(create_small_resnet().children())[:-1])
    classifier = perturb_weights(nn.Linear(96, 3))
    wrapper = nn.ModuleDict({"backbone": backbone, "classifier": classifier, "loss": nn.NLLLoss(torch.ones(3))})
    torch.save(wrapper.state_dict(), "w.pt")
    model = relood.load_model("timm:test_resnet:w.pt", **CENTERED_OVERRIDES)
    assert_logits_close(model, classifier(backbone(CENTERED_INPUTS)))
    assert "ignored: loss.weight" in caplog.text


@pytest.fixture
def saved_vit():
    """A ViT for 48 px, whose weights are in w.pt."""
    network = perturb_weights(timm.create_model("test_vit", num_classes=3, img_size=48, dynamic_img_size=True))
    torch.save(network.state_dict(), "w.pt")
    return network


def test_vit_size_is_inferred_from_position_embeddings(saved_vit):
    assert relood.load_model("timm:test_vit:w.pt").size == 48


def test_vit_position_embeddings_are_resampled_for_another_size(saved_vit):
    model = relood.load_model("timm:test_vit:w.pt", **CENTERED_OVERRIDES)
    assert_logits_close(round_trip_model(model), saved_vit(CENTERED_INPUTS))


@pytest.mark.parametrize(
    "arguments",
    [{"global_pool": "avg"}, {"global_pool": "avg", "class_token": False}, {"global_pool": "map"}],
    ids=["average", "no_class_token", "attention"],
)
def test_vit_pooling_is_inferred_from_weights(arguments):
    network = perturb_weights(timm.create_model("test_vit", num_classes=3, img_size=32, **arguments))
    torch.save({"model": network.state_dict()}, "w.pt")
    model = relood.load_model("timm:test_vit:w.pt")
    assert_logits_close(round_trip_model(model), network(CENTERED_INPUTS))


def test_masked_autoencoder_loads_without_its_decoder(saved_vit, caplog):
    saved_vit.reset_classifier(0)
    decoder = nn.ModuleDict({"decoder_blocks": saved_vit.blocks, "decoder_pred": nn.Linear(64, 768)})
    torch.save(saved_vit.state_dict() | decoder.state_dict() | {"mask_token": torch.zeros(1, 1, 64)}, "w.pt")
    assert_features_close(relood.load_model("timm:test_vit:w.pt", **CENTERED_OVERRIDES), saved_vit(CENTERED_INPUTS))
    assert "decoder_blocks" in caplog.text


@pytest.mark.parametrize(
    ("architecture", "changes", "pattern"),
    [
        ("test_resnet", {"bn1.bias": None}, r"w\.pt .*missing .*bn1\.bias"),
        ("test_resnet", {"layer1.extra": torch.zeros(1)}, r"w\.pt .*unexpected .*layer1\.extra"),
        ("test_resnet", {"bn1.bias": torch.zeros(5)}, r"w\.pt, bn1\.bias .*\(5,\)"),
        ("test_vit", {}, r"w\.pt .*no weights of test_vit"),
    ],
)
def test_mismatched_weights_are_rejected(architecture, changes, pattern):
    state_dict = create_small_resnet().state_dict() | changes
    torch.save({key: tensor for key, tensor in state_dict.items() if tensor is not None}, "w.pt")
    with pytest.raises(UserError, match=pattern):
        relood.load_model(f"timm:{architecture}:w.pt")
