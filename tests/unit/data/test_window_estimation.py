import json

import numpy as np
import pytest
import torch
from PIL import Image

from relood import UserError
from relood.data import window_estimation
from relood.data.decode_spec import DecodeSpec
from relood.data.decoding import has_raw_samples, to_array, to_pil_image
from relood.data.samples import PackedPaths
from relood.data.window_estimation import estimate_decode_spec
from tests.helpers.synthetic_images import COLOR_GRADIENT, GRAY_GRADIENT, read_pixels, write_samples

GRADIENT = GRAY_GRADIENT.astype(np.int64)
# The first two differ only in absolute intensity.
TWINS = [GRADIENT // 4, GRADIENT // 4 + 192, GRADIENT]
ENCODINGS = {
    "thermal": lambda gray: (gray + 29300).astype(np.uint16),
    "big-endian": lambda gray: (gray * 3 + 7000).astype(">u2"),
    "12-bit": lambda gray: (gray * 16).astype(np.uint16),
    "CT": lambda gray: (gray * 5 - 1000).astype(np.int16),
    "int8": lambda gray: (gray - 128).astype(np.int8),
    "uint32": lambda gray: (gray + 2**31 - 100).astype(np.uint32),
    "decibels": lambda gray: (gray / 255 * 25 - 25).astype(np.float32),
    "kelvin": lambda gray: (gray / 50 + 293).astype(np.float32),
    "reflectance": lambda gray: (gray / 1e4 + 0.4).astype(np.float32),
}
THERMAL = ENCODINGS["thermal"](GRADIENT)
THERMAL_WINDOWS = {"unsigned": [29300, 29555]}


def estimate_spec(directory, images, previous=None):
    return estimate_decode_spec(PackedPaths(write_samples(directory, images)), previous)


@pytest.mark.parametrize("encode", ENCODINGS.values(), ids=ENCODINGS)
def test_estimate_decode_spec_restores_8_bit_twins(tmp_path, encode):
    images = [encode(twin) for twin in TWINS]
    paths = write_samples(tmp_path, images)
    stored = json.dumps(estimate_decode_spec(PackedPaths(paths)).to_json())
    spec = DecodeSpec.from_json(json.loads(stored))
    for path, samples, twin in zip(paths, images, TWINS, strict=True):
        pixels = read_pixels(path, spec)
        assert np.abs(pixels - twin[..., None]).max() <= 1
        with Image.open(path) as opened:
            for image in (opened, samples, torch.from_numpy(samples.astype(samples.dtype.newbyteorder("=")))[None]):
                np.testing.assert_array_equal(to_pil_image(image, spec), pixels)


@pytest.mark.parametrize("fill_value", [0, -9999, 65535, np.nan, np.inf, np.finfo(np.float32).min])
def test_estimate_decode_spec_ignores_missing_data(tmp_path, fill_value):
    samples = THERMAL.astype(np.float32)
    samples[:8] = fill_value
    assert estimate_spec(tmp_path, [samples]).to_json() == {"float": [29300, 29555]}


def test_estimate_decode_spec_ignores_hot_pixel_and_corrupt_frames(tmp_path):
    hot = THERMAL.copy()
    hot[5, 5] = 41000
    images = [*[hot] * 8, np.zeros_like(THERMAL), THERMAL - 20000]
    assert estimate_spec(tmp_path, images).to_json() == THERMAL_WINDOWS


def test_estimate_decode_spec_has_one_window_for_each_sample_type(tmp_path):
    images = [ENCODINGS[name](GRADIENT) for name in ("thermal", "CT", "decibels")]
    expected = THERMAL_WINDOWS | {"signed": [-1000, 275], "float": [-25, 0]}
    assert estimate_spec(tmp_path, images).to_json() == expected


def test_estimate_decode_spec_has_no_window_for_scaled_8_bit_images(tmp_path):
    dark = GRAY_GRADIENT // 5
    assert estimate_spec(tmp_path, [dark, dark * np.uint16(257), dark / np.float32(255)]) == DecodeSpec()


def test_estimate_decode_spec_opens_no_jpeg(monkeypatch):
    monkeypatch.setattr(window_estimation, "read_samples", None)
    assert estimate_decode_spec(PackedPaths(["a.JPEG", "b.jpg"])) == DecodeSpec()


@pytest.mark.parametrize("windows", [None, THERMAL_WINDOWS])
def test_estimate_decode_spec_keeps_previous_windows(tmp_path, windows):
    assert estimate_spec(tmp_path, [THERMAL + 50], DecodeSpec.from_json(windows)).to_json() == windows


def test_estimate_decode_spec_rejects_images_outside_previous_window(tmp_path):
    with pytest.raises(UserError, match=r"29300 to 29555.*0\.tif.*30300 to 30555"):
        estimate_spec(tmp_path, [THERMAL + 1000], DecodeSpec.from_json(THERMAL_WINDOWS))


def test_estimate_decode_spec_rejects_distant_ranges(tmp_path):
    with pytest.raises(UserError, match="300 to 29555"):
        estimate_spec(tmp_path, [THERMAL, THERMAL - 29000])


@pytest.mark.parametrize("windows", [THERMAL_WINDOWS, {}])
@pytest.mark.parametrize("level", [29400, -500])
def test_decode_spec_keeps_noisy_blank_frame_blank(windows, level):
    samples = np.random.default_rng(0).integers(level - 2, level + 3, (64, 64))
    assert np.ptp(DecodeSpec.from_json(windows).scale_samples(samples)) <= 4


@pytest.mark.parametrize("name", ENCODINGS)
def test_read_image_stretches_image_without_window(tmp_path, name):
    (path,) = write_samples(tmp_path, [ENCODINGS[name](GRADIENT)])
    assert np.abs(read_pixels(path) - GRADIENT[..., None]).max() <= 1


def test_read_image_ignores_fill_value_without_window(tmp_path):
    samples = ENCODINGS["12-bit"](GRADIENT)
    samples[:8] = 65535
    (path,) = write_samples(tmp_path, [samples])
    assert (read_pixels(path)[8:] == GRADIENT[8:, :, None]).all()


def test_read_image_scales_by_bit_depth_with_legacy_spec(tmp_path):
    (path,) = write_samples(tmp_path, [THERMAL])
    assert (read_pixels(path, DecodeSpec.from_json(None)) == THERMAL[..., None] >> 8).all()


@pytest.mark.parametrize("samples", [THERMAL.astype(np.float32), GRADIENT / 255, GRADIENT / 255.1, GRAY_GRADIENT])
def test_to_pil_image_applies_window_only_to_samples_of_its_scale(samples):
    pixels = np.asarray(to_pil_image(samples, DecodeSpec.from_json(THERMAL_WINDOWS)))
    np.testing.assert_array_equal(pixels[..., 0], GRADIENT)


@pytest.mark.parametrize("windows", [None, {}, THERMAL_WINDOWS])
def test_to_pil_image_rejects_normalized_color(windows):
    with pytest.raises(UserError, match="normalized"):
        to_pil_image(COLOR_GRADIENT / 60 - 2, DecodeSpec.from_json(windows))


@pytest.mark.parametrize("name", ENCODINGS)
def test_to_array_keeps_samples_of_sensor(name):
    samples = ENCODINGS[name](GRADIENT)
    np.testing.assert_array_equal(to_array(samples, has_raw_samples([samples])), samples)


def test_has_raw_samples_is_false_for_photos():
    assert not has_raw_samples([COLOR_GRADIENT, COLOR_GRADIENT / 256, COLOR_GRADIENT / 60 - 2, "image.png"])
