import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.transforms import v2

from relood.data.photometric import blur_images, convert_to_grayscale, get_hue_positions, jitter_colors
from relood.data.transforms import to_pixels
from tests.helpers.synthetic_images import create_noise_image

TORCHVISION_ADJUSTMENTS = (
    v2.functional.adjust_brightness,
    v2.functional.adjust_contrast,
    v2.functional.adjust_saturation,
    v2.functional.adjust_hue,
)


@given(seed=st.integers(0, 1000), max_factor=st.sampled_from([1.8, 5]))
def test_jitter_colors_matches_torchvision_for_each_image(seed, max_factor):
    rng = np.random.default_rng(seed)
    pixels = rng.integers(256, size=(6, 3, 8, 8))
    pixels[:, :, 0] = pixels[:, :1, 0]  # gray, which has no hue
    pixels[:, 1, 1] = pixels[:, 2, 1]  # equal green and blue
    pixels[:, :, 2] = 255 * rng.integers(2, size=(6, 3, 8))  # the corners of the RGB cube
    amounts = np.column_stack([rng.uniform(0, max_factor, (6, 3)), rng.uniform(-0.5, 0.5, 6)])
    orders = rng.random((6, 4)).argsort(1)
    orders = orders[get_hue_positions(orders).argsort()]
    actual = jitter_colors(torch.tensor(pixels, dtype=torch.float32), amounts, orders)
    for index, expected in enumerate(torch.tensor(pixels / 255)):
        for operation in orders[index]:
            expected = TORCHVISION_ADJUSTMENTS[operation](expected, amounts[index, operation])
        torch.testing.assert_close(actual[index].double(), 255 * expected, rtol=0, atol=0.02)


def test_jitter_colors_does_not_depend_on_thread_count():
    """Workers have one thread and the main process has more, and a run may resume with either."""
    images = [to_pixels(create_noise_image(224, 224, seed))[None] * 0.99 for seed in range(3)]
    amounts = np.array([[1.3, 0.6, 1.2, 0.05]])
    orders = np.array([[0, 1, 2, 3]])
    original_thread_count = torch.get_num_threads()
    results = []
    try:
        for thread_count in (1, 2, 3, 5):
            torch.set_num_threads(thread_count)
            results.append(torch.cat([jitter_colors(image.contiguous(), amounts, orders) for image in images]))
    finally:
        torch.set_num_threads(original_thread_count)
    assert all(torch.equal(results[0], result) for result in results[1:])


def test_convert_to_grayscale_matches_torchvision():
    images = 255 * torch.rand(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(convert_to_grayscale(images), v2.functional.rgb_to_grayscale(images))


def test_blur_images_matches_torchvision_for_each_image():
    images = 255 * torch.rand(3, 3, 24, 24, generator=torch.Generator().manual_seed(0))
    sigmas = [0.1, 2.0, 0.9]
    expected = [v2.functional.gaussian_blur(image, 23, sigma) for image, sigma in zip(images, sigmas, strict=True)]
    torch.testing.assert_close(blur_images(images, np.array(sigmas)), torch.stack(expected), rtol=0, atol=0.2)
