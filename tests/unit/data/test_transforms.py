import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms import v2

from relood.data.decoding import read_image
from relood.data.transforms import EvaluationTransform, compute_block_contrast, to_pixels
from tests.helpers.synthetic_images import create_noise_image

TORCHVISION_TRANSFORMS = {
    "squash": v2.Resize((56, 56)),
    "crop": v2.Compose([v2.Resize(64), v2.CenterCrop(56)]),
    "square": v2.Compose([v2.Resize(56), v2.CenterCrop(56)]),
}


@pytest.mark.parametrize("mode", TORCHVISION_TRANSFORMS)
@given(width=st.integers(5, 300), height=st.integers(5, 300))
def test_evaluation_transform_matches_torchvision(mode, width, height):
    image = create_noise_image(width, height)
    expected = to_pixels(TORCHVISION_TRANSFORMS[mode](image))
    assert (EvaluationTransform(mode, 56)(image).int() - expected).abs().max() <= 2


def test_evaluation_transform_is_nearly_unchanged_by_reduced_scale_decoding(real_data_directory, tmp_path):
    path = str(tmp_path / "large.jpg")
    with Image.open(min((real_data_directory / "imagenet-fullsize").iterdir())) as image:
        image.resize((4000, 3000)).save(path, quality=92)
    transform = EvaluationTransform("squash", 224)
    full_image, _ = read_image(path)
    reduced_image, _ = read_image(path, transform.min_decode_size)
    assert reduced_image.size == (1000, 750)
    assert (transform(full_image).float() - transform(reduced_image)).abs().mean() < 0.6


def test_compute_block_contrast_averages_within_blocks():
    pixels = torch.zeros(2, 3, 28, 28, dtype=torch.uint8)
    pixels[0, 1, 0, 0] = 200  # a quarter of one 2 × 2 block
    pixels[1, :, :, ::2] = 200  # half of every block
    assert compute_block_contrast(pixels).tolist() == [50, 0]
