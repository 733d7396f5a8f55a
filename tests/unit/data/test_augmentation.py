import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from scipy.stats import ks_2samp
from torchvision.transforms import v2

from relood.data.augmentation import Augmentation, SeededAugmentation, ViewCollector, select_crop_box
from relood.data.transforms import to_pixels
from tests.helpers.device_parameters import GPU_DEVICES, use_device
from tests.helpers.synthetic_images import create_noise_image

CROP_ONLY = {"flip": 0, "jitter_probability": 0, "greyscale": 0}
SMOOTH_IMAGE = create_noise_image(4, 3, seed=1).resize((44, 33), Image.Resampling.BICUBIC)
VIEW_COUNT = 600
SIGNIFICANCE_LEVEL = 0.001


def collect_views(augmentation, images, size):
    collector = ViewCollector(augmentation, len(images), size, np.random.default_rng(0))
    for index, image in enumerate(images):
        collector.add(index, image)
    return collector.collect()


def compute_view_statistics(views):
    """Return each view's channel means and standard deviations, saturation, two asymmetries and sharpness."""
    views = views.double()
    saturation = (views.amax(1) - views.amin(1)).mean((1, 2))
    horizontal_asymmetry = (views.flip(3) - views)[..., :8].mean((1, 2, 3))
    vertical_asymmetry = (views.flip(2) - views)[:, :, :8].mean((1, 2, 3))
    sharpness = views.diff(dim=3).abs().mean((1, 2, 3))
    columns = [views.mean((2, 3)), views.std((2, 3)), saturation, horizontal_asymmetry, vertical_asymmetry, sharpness]
    return torch.column_stack(columns).numpy()


def compute_min_p_value(augmentation, expected_statistics):
    views = collect_views(augmentation, [SMOOTH_IMAGE] * VIEW_COUNT, 16).augment()
    return ks_2samp(compute_view_statistics(views), expected_statistics).pvalue.min()


@pytest.fixture(scope="module")
def torchvision_statistics():
    """The view statistics of ReSeND's augmentation, as torchvision implements it."""
    transform = v2.Compose(
        [
            v2.RandomResizedCrop(16, (0.8, 1)),
            v2.RandomHorizontalFlip(),
            v2.RandomApply([v2.ColorJitter(0.8, 0.8, 0.8, 0.1)], 0.5),
            v2.RandomGrayscale(0.1),
        ]
    )
    pixels = to_pixels(SMOOTH_IMAGE) / 255  # float32, since torchvision truncates uint8 where relood rounds
    torch.manual_seed(0)
    views = torch.stack([transform(pixels) for _ in range(VIEW_COUNT)])
    return compute_view_statistics(views.mul(255).round())


@pytest.mark.parametrize(("width", "height", "min_scale"), [(500, 375, 0.8), (200, 500, 0.08), (900, 100, 0.8)])
def test_select_crop_box_matches_distribution_of_random_resized_crop(width, height, min_scale):
    rng = np.random.default_rng(0)
    actual = [select_crop_box(width, height, min_scale, rng.random((10, 2)), rng.random(2)) for _ in range(1500)]
    torch.manual_seed(0)
    image = torch.empty(3, height, width)
    boxes = (v2.RandomResizedCrop.get_params(image, (min_scale, 1), (3 / 4, 4 / 3)) for _ in range(1500))
    expected = [(left, top, box_width, box_height) for top, left, box_height, box_width in boxes]
    assert ks_2samp(actual, expected).pvalue.min() > SIGNIFICANCE_LEVEL


def test_default_augmentation_matches_distribution_of_torchvision(torchvision_statistics):
    assert compute_min_p_value(Augmentation(), torchvision_statistics) > SIGNIFICANCE_LEVEL


@pytest.mark.parametrize("settings", [{"flip": 0.2}, {"jitter": 0.4}, {"greyscale": 0.3}, {"crop_scale": 0.3}], ids=str)
def test_augmentation_setting_changes_distribution(torchvision_statistics, settings):
    assert compute_min_p_value(Augmentation(**settings), torchvision_statistics) <= SIGNIFICANCE_LEVEL


@pytest.mark.parametrize("device_name", GPU_DEVICES)
def test_pending_views_augment_on_gpu_as_on_cpu(device_name):
    images = [create_noise_image(40 + 3 * index, 90 - 2 * index, index) for index in range(24)]
    views = collect_views(Augmentation(crop_scale=0.3, greyscale=0.2, blur=0.5), images, 48)
    with use_device(device_name) as device:
        device_crops = views.crops._replace(pixels=views.crops.pixels.to(device))
        actual = views._replace(crops=device_crops).augment().cpu().clone()
    errors = (actual.float() - views.augment()).abs()
    # The CPU rounds between its two resizing passes, and jitter multiplies that error by up to 1.8 three times.
    assert errors.mean() < 0.3
    assert errors.max() <= 10


def test_padded_crop_covers_every_offset():
    image = create_noise_image(16, 16)
    padded = F.pad(to_pixels(image), (2, 2, 2, 2))
    expected = {padded[:, top : top + 16, left : left + 16].numpy().tobytes() for top in range(5) for left in range(5)}
    views = collect_views(Augmentation(pad=2, **CROP_ONLY), [image] * 200, 16).augment()
    assert {view.numpy().tobytes() for view in views} == expected


def test_rand_augment_changes_views():
    images = [create_noise_image(32, 32)] * 8
    original = collect_views(Augmentation(crop_scale=1, **CROP_ONLY), images, 32).augment()
    augmented = collect_views(Augmentation(crop_scale=1, rand_augment=9, **CROP_ONLY), images, 32).augment()
    assert (original == to_pixels(images[0])).all()
    assert (augmented != original).flatten(1).any(1).sum() >= 7


def test_rand_augment_preserves_global_generator_state():
    state = torch.get_rng_state()
    collect_views(Augmentation(rand_augment=9), [create_noise_image(32, 32)] * 8, 32).augment()
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("settings", [{}, {"pad": 2}, {"rand_augment": 9}], ids=["reduced", "padded", "RandAugment"])
def test_view_collector_treats_rgbx_as_rgb(settings):
    image = create_noise_image(90, 70)
    expected = collect_views(Augmentation(**settings), [image] * 6, 16).augment()
    actual = collect_views(Augmentation(**settings), [image.convert("RGBX")] * 6, 16).augment()
    assert torch.equal(actual, expected)


def test_seeded_augmentation_is_function_of_seed_and_digest():
    def augment_image(seed, digest):
        return SeededAugmentation(Augmentation(crop_scale=0.2), 16, seed)(create_noise_image(40, 30), digest)

    expected = augment_image(0, 7)
    assert torch.equal(augment_image(0, 7), expected)
    assert not torch.equal(augment_image(1, 7), expected)
    assert not torch.equal(augment_image(0, 8), expected)
