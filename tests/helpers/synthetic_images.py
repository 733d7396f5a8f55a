"""Small images with known pixels, for the tests of decoding and augmentation."""

import struct
from pathlib import Path

import numpy as np
from PIL import Image, TiffImagePlugin

from relood.data.decode_spec import LENIENT_DECODING
from relood.data.decoding import read_image

GRAY_GRADIENT = np.tile(np.linspace(0, 255, 48).astype(np.uint8), (32, 1))
COLOR_GRADIENT = np.stack([GRAY_GRADIENT, GRAY_GRADIENT[:, ::-1], np.full_like(GRAY_GRADIENT, 90)], 2)


def create_noise_image(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def read_pixels(path, spec=LENIENT_DECODING):
    """Decode `path` to signed integers (height, width, 3), so that differences do not wrap around."""
    return np.asarray(read_image(str(path), spec=spec)[0]).astype(int)


def write_samples(directory, images):
    """Write each array of `images` as a TIFF, and return their paths."""
    directory.mkdir(exist_ok=True)
    paths = [str(directory / f"{index}.tif") for index in range(len(images))]
    for path, samples in zip(paths, images, strict=True):
        write_tiff(path, samples)
    return paths


def write_tiff(path, samples, is_white_zero=False):
    """Write grayscale `samples` of any dtype and byte order, some of which Pillow cannot write."""
    height, width = samples.shape
    byte_order = ">" if samples.dtype.byteorder == ">" else "<"
    tags = {
        TiffImagePlugin.IMAGEWIDTH: width,
        TiffImagePlugin.IMAGELENGTH: height,
        TiffImagePlugin.BITSPERSAMPLE: 8 * samples.itemsize,
        TiffImagePlugin.PHOTOMETRIC_INTERPRETATION: 0 if is_white_zero else 1,
        TiffImagePlugin.STRIPOFFSETS: 8,
        TiffImagePlugin.STRIPBYTECOUNTS: samples.nbytes,
        TiffImagePlugin.SAMPLEFORMAT: {"u": 1, "i": 2, "f": 3}[samples.dtype.kind],
    }
    header = (b"MM" if byte_order == ">" else b"II") + struct.pack(f"{byte_order}HI", 42, 8 + samples.nbytes)
    entries = [struct.pack(f"{byte_order}HHII", tag, 4, 1, value) for tag, value in tags.items()]
    directory = struct.pack(f"{byte_order}H", len(tags)) + b"".join(entries) + bytes(4)
    Path(path).write_bytes(header + samples.tobytes() + directory)
