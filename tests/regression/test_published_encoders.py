"""Published weights from the Hugging Face Hub, compared with timm's own networks."""

import pytest
import timm
import torch
import torch.nn.functional as F

import relood
from relood.models.optimization import optimize_for_inference
from tests.helpers.networks import IMAGENET_INPUTS, PIXELS

pytestmark = pytest.mark.slow

# A multiple of DINOv2's patch size.
IMAGE_SIZE = 70


@pytest.fixture(scope="module", params=["resnet18.tv_in1k", "vit_small_patch14_dinov2.lvd142m"])
def model_name(request):
    return request.param


@pytest.fixture(scope="module")
def optimized_model(model_name):
    return optimize_for_inference(relood.load_model(model_name, size=IMAGE_SIZE))


@pytest.fixture(scope="module")
def timm_features(model_name):
    size_arguments = {"img_size": IMAGE_SIZE} if model_name.startswith("vit") else {}
    network = timm.create_model(model_name, pretrained=True, num_classes=0, **size_arguments).eval()
    with torch.no_grad():
        return network(F.interpolate(IMAGENET_INPUTS, IMAGE_SIZE))


def test_optimized_model_matches_timm_features(optimized_model, timm_features):
    features = optimized_model(F.interpolate(PIXELS, IMAGE_SIZE))
    torch.testing.assert_close(features, timm_features, atol=1e-3, rtol=1e-3)


def test_optimized_model_matches_timm_features_in_bfloat16(optimized_model, timm_features):
    with torch.autocast("cpu", torch.bfloat16):
        features = optimized_model(F.interpolate(PIXELS, IMAGE_SIZE))
    assert torch.cosine_similarity(features.float(), timm_features).min() > 0.995


def test_load_model_records_resolved_weights_tag():
    assert relood.load_model("resnet18").provenance.resolved == "resnet18.a1_in1k"
