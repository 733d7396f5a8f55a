"""Other projects' layouts, with random weights. tests/regression/test_resend_checkpoints.py covers ReSeND's."""

import copy

import pytest
import torch
import torchvision
from torch import nn

import relood
from relood import UserError
from tests.helpers.networks import (
    CENTERED_INPUTS,
    IMAGENET_INPUTS,
    PIXELS,
    add_prefix,
    assert_features_close,
    create_small_resnet,
    perturb_weights,
)


def create_headless_resnet(architecture):
    torch.manual_seed(0)
    resnet = torchvision.models.get_model(architecture)
    resnet.fc = nn.Identity()
    return perturb_weights(resnet)


@pytest.fixture(scope="module")
def resnet18():
    return create_headless_resnet("resnet18")


@pytest.fixture(scope="module")
def resnet50():
    return create_headless_resnet("resnet50")


def create_simclr_head(input_dim, hidden_dim, output_dim, bias):
    return nn.Sequential(
        *(nn.Linear(input_dim, hidden_dim, bias), nn.BatchNorm1d(hidden_dim), nn.ReLU()),
        *(nn.Linear(hidden_dim, hidden_dim, bias), nn.BatchNorm1d(hidden_dim), nn.ReLU()),
        *(nn.Linear(hidden_dim, output_dim, bias=False), nn.BatchNorm1d(output_dim)),
    )


def create_csi_head(input_dim, hidden_dim, output_dim):
    return nn.Sequential(nn.Linear(input_dim, hidden_dim), nn.ReLU(), nn.Linear(hidden_dim, output_dim))


def to_simclr_v2_state_dict(resnet):
    """Return the weights of a torchvision ResNet-50 with the keys of SimCLRv2's PyTorch port."""
    layers = {"net.0.0": resnet.conv1, "net.0.1.0": resnet.bn1, "fc": nn.Linear(2048, 2)}
    for stage in range(1, 5):
        for index, block in enumerate(resnet.get_submodule(f"layer{stage}")):
            block_layers = {"net.0": block.conv1, "net.1.0": block.bn1, "net.2": block.conv2, "net.3.0": block.bn2}
            block_layers |= {"net.4": block.conv3, "net.5.0": block.bn3}
            if block.downsample:
                block_layers |= {"projection.shortcut": block.downsample[0], "projection.bn.0": block.downsample[1]}
            layers |= add_prefix(f"net.{stage}.blocks.{index}.", block_layers)
    return {f"{path}.{key}": tensor for path, layer in layers.items() for key, tensor in layer.state_dict().items()}


@torch.no_grad()
def test_cutmix_checkpoint_matches_torchvision_logits(resnet50):
    classifier = nn.Linear(2048, 1000)
    state_dict = resnet50.state_dict() | classifier.state_dict(prefix="fc.")
    torch.save({"epoch": 3, "state_dict": add_prefix("module.", state_dict)}, "cutmix.pth.tar")
    model = relood.load_model("cutmix.pth.tar")
    expected = classifier(resnet50(IMAGENET_INPUTS))
    torch.testing.assert_close(model.classifier(model(PIXELS)), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("head_name", ["layers", "simclr_layer"])
@torch.no_grad()
def test_contrastive_checkpoint_matches_projection_output(resnet18, head_name):
    head = create_simclr_head(512, 64, 128, bias=True) if head_name == "layers" else create_csi_head(512, 64, 128)
    perturb_weights(head)
    state_dict = resnet18.state_dict(prefix="base_model.") | head.state_dict(prefix=f"contrastive_head.{head_name}.")
    torch.save(state_dict, "contrastive.pth")
    torch.testing.assert_close(relood.load_model("contrastive.pth")(PIXELS), head(resnet18(IMAGENET_INPUTS)))


def test_csi_cifar_checkpoint_matches_projection_output(resnet18):
    resnet = copy.deepcopy(resnet18)
    resnet.conv1 = nn.Conv2d(3, 64, 3, 1, 1, bias=False).requires_grad_(False)
    resnet.maxpool = nn.Identity()
    head = perturb_weights(create_csi_head(512, 512, 128))
    state_dict = {key.replace("downsample", "shortcut"): tensor for key, tensor in resnet.state_dict().items()}
    state_dict |= head.state_dict(prefix="simclr_layer.")
    for prefix in ("linear.", "shift_cls_layer.", "joint_distribution_layer."):
        state_dict |= nn.Linear(512, 4).state_dict(prefix=prefix)
    torch.save(state_dict, "last.model")
    model = relood.load_model("last.model")
    assert model.size == 32
    assert_features_close(model, head(resnet(CENTERED_INPUTS)))


def test_simclr_v2_checkpoint_matches_projection_output(resnet50):
    head = perturb_weights(create_simclr_head(2048, 16, 8, bias=False))
    checkpoint = {"resnet": to_simclr_v2_state_dict(resnet50), "head": head.state_dict(prefix="layers.")}
    torch.save(checkpoint, "r50_1x_sk0.pth")
    assert_features_close(relood.load_model("r50_1x_sk0.pth"), head(resnet50(PIXELS / 255)))


def test_unknown_layout_error_asks_for_architecture():
    torch.save(create_small_resnet().state_dict(), "w.pt")
    with pytest.raises(UserError, match=r"timm:ARCHITECTURE:w\.pt"):
        relood.load_model("w.pt")
