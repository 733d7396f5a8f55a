import numpy as np
import pytest
from PIL import ExifTags

from relood.data.decode_spec import DecodeSpec
from relood.data.decoding import UnreadableImageError
from tests.helpers.synthetic_images import create_noise_image, read_pixels


def write_frames(path, file_format=None, second_size=(32, 24), **second_options):
    second = create_noise_image(*second_size, seed=1)
    second.encoderinfo = second_options
    create_noise_image(32, 24).save(path, file_format, save_all=True, append_images=[second])


@pytest.mark.parametrize("suffix", ["tif", "gif", "png", "webp", "avif", "heic"])
def test_read_image_rejects_stack_except_in_training(tmp_path, suffix):
    write_frames(path := tmp_path / f"stack.{suffix}")
    assert read_pixels(path).shape == (24, 32, 3)
    with pytest.raises(UnreadableImageError, match=r"stack\..*frames"):
        read_pixels(path, DecodeSpec())


@pytest.mark.parametrize(("name", "second_size"), [("a.tif", (24, 32)), ("a.tif", (28, 20)), ("a.jpg", (32, 24))])
def test_read_image_rejects_tiff_pages_of_similar_size(tmp_path, name, second_size):
    write_frames(tmp_path / name, "TIFF", second_size)
    with pytest.raises(UnreadableImageError, match="frames"):
        read_pixels(tmp_path / name, DecodeSpec())


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("stereo.mpo", {}),
        ("pyramid.tif", {"second_size": (16, 12)}),
        ("preview.tif", {"tiffinfo": {ExifTags.Base.NewSubfileType: 1}}),
        ("preview.heic", {"second_size": (16, 12)}),
        ("scraped.jpg", {"file_format": "GIF"}),
    ],
)
def test_read_image_accepts_photo_with_auxiliary_frame(tmp_path, name, options):
    write_frames(tmp_path / name, **options)
    pixels = read_pixels(tmp_path / name, DecodeSpec())
    assert np.corrcoef(pixels.mean(2).ravel(), np.mean(create_noise_image(32, 24), 2).ravel())[0, 1] > 0.7
