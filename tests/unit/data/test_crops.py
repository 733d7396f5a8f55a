import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms import v2

from relood.data import crops
from relood.data.crops import CropPacker, resize_crops
from relood.data.transforms import to_pixels
from tests.helpers.device_parameters import GPU_DEVICES, use_device
from tests.helpers.synthetic_images import create_noise_image


@pytest.mark.parametrize("device_name", ["cpu", *GPU_DEVICES])
@given(
    sizes=st.lists(st.tuples(st.integers(1, 70), st.integers(1, 70)), min_size=1, max_size=5), seed=st.integers(0, 99)
)
def test_resize_crops_matches_pillow(device_name, sizes, seed):
    rng = np.random.default_rng(seed)
    packer = CropPacker(len(sizes), 24)
    expected = {}
    for index in rng.permutation(len(sizes)):
        width, height = sizes[index]
        left, top = rng.integers(4, size=2).tolist()
        image = create_noise_image(width + 5, height + 5, seed)
        packer.add(index, image, (left, top, width, height))
        expected[index] = to_pixels(v2.functional.resized_crop(image, top, left, height, width, (24, 24)))
    packed = packer.pack()
    with use_device(device_name) as device, pytest.MonkeyPatch.context() as patch:
        patch.setattr(crops, "_MAX_PADDED_PIXELS", 10_000)  # so that some batches take several chunks
        resized = resize_crops(packed._replace(pixels=packed.pixels.to(device)), 24).cpu().clone()
    assert max((resized[index].int() - pixels).abs().max() for index, pixels in expected.items()) <= 1


def test_crop_packer_reduces_large_crop():
    image = create_noise_image(9, 7).resize((2000, 1500), Image.Resampling.BICUBIC)
    packer = CropPacker(1, 32)
    packer.add(0, image, (100, 50, 1800, 1400))
    packed = packer.pack()
    expected = to_pixels(v2.functional.resized_crop(image, 50, 100, 1400, 1800, (32, 32)))
    assert len(packed.pixels) < 12 * 32**2
    assert (resize_crops(packed, 32)[0].float() - expected).abs().mean() < 2
