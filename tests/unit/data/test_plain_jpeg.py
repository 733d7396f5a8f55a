import io

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageCms

from relood.data.decoding import UnreadableImageError, read_image
from relood.data.plain_jpeg import decode_plain_jpeg
from tests.helpers.synthetic_images import create_noise_image

SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def encode_noise(width=40, height=30, mode="RGB", file_format="JPEG", **options):
    buffer = io.BytesIO()
    create_noise_image(width, height).convert(mode).save(buffer, file_format, **options)
    return buffer.getvalue()


def create_rotation_exif():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return exif.tobytes()


@given(
    width=st.integers(1, 50),
    height=st.integers(1, 50),
    mode=st.sampled_from(["RGB", "L"]),
    subsampling=st.sampled_from([0, 1, 2]),
    progressive=st.booleans(),
)
def test_decode_plain_jpeg_matches_pillow(width, height, mode, subsampling, progressive):
    content = encode_noise(width, height, mode, subsampling=subsampling, progressive=progressive, comment="a comment")
    expected = Image.open(io.BytesIO(content)).convert("RGB")
    assert decode_plain_jpeg(content, 50).convert("RGB").tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(encode_noise(exif=create_rotation_exif()), id="exif"),
        pytest.param(encode_noise(icc_profile=SRGB_PROFILE), id="icc"),
        pytest.param(encode_noise(mode="CMYK"), id="cmyk"),
        pytest.param(encode_noise(file_format="PNG"), id="png"),
        pytest.param(encode_noise(80, 60), id="large enough to reduce"),
        pytest.param(encode_noise()[:-2], id="no end marker"),
    ],
)
def test_read_image_decodes_other_files_with_pillow(tmp_path, content):
    path = tmp_path / "image.jpg"
    path.write_bytes(content)
    actual, _ = read_image(str(path), 30, allow_rgbx=True)
    expected, _ = read_image(str(path), 30, allow_rgbx=False)
    assert (actual.mode, actual.size, actual.tobytes()) == ("RGB", expected.size, expected.tobytes())


@pytest.mark.parametrize("byte_count", [3, 100, 900])
def test_read_image_rejects_truncated_plain_jpeg(tmp_path, byte_count):
    (tmp_path / "image.jpg").write_bytes(encode_noise()[:byte_count])
    with pytest.raises(UnreadableImageError, match=r"image\.jpg"):
        read_image(str(tmp_path / "image.jpg"), 30, allow_rgbx=True)
