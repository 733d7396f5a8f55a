import numpy as np
import pytest

from relood.data.decode_spec import DecodeSpec
from relood.data.decoding import UnreadableImageError
from tests.helpers.synthetic_images import GRAY_GRADIENT, read_pixels, write_tiff

NEGATIVE = 255 - GRAY_GRADIENT.astype(np.uint16)


@pytest.mark.parametrize(
    "samples",
    [
        NEGATIVE.astype(np.uint8),
        NEGATIVE * 257,
        (NEGATIVE * 257).astype(">u2"),
        NEGATIVE * 16,
        NEGATIVE / np.float32(255),
    ],
    ids=["8-bit", "16-bit", "big-endian", "12-bit", "float"],
)
def test_read_image_inverts_white_is_zero_tiff(tmp_path, samples):
    write_tiff(tmp_path / "image.tif", samples, is_white_zero=True)
    np.testing.assert_array_equal(read_pixels(tmp_path / "image.tif")[..., 0], GRAY_GRADIENT)


def test_read_image_ignores_white_is_zero_with_legacy_spec(tmp_path):
    write_tiff(tmp_path / "image.tif", NEGATIVE * 257, is_white_zero=True)
    np.testing.assert_array_equal(read_pixels(tmp_path / "image.tif", DecodeSpec.from_json(None))[..., 0], NEGATIVE)


def test_read_image_rejects_float64_tiff(tmp_path):
    write_tiff(tmp_path / "image.tif", NEGATIVE / 255)
    with pytest.raises(UnreadableImageError, match="float64"):
        read_pixels(tmp_path / "image.tif")
