"""Encoding of one downscaled image as a JPEG whose comment records its provenance."""

import io
import re
from typing import NamedTuple

from PIL import Image

from relood.data.decoding import read_image

JPEG_HEADER_BYTES = 160
"""The provenance comment ends within this many bytes of a JPEG's start."""

_JPEG_QUALITY = 90
# A JPEG is decoded at no less than this many times the output size, so that the bicubic filter determines the pixels.
_DECODE_SIZE_FACTOR = 2
_COMMENT_PATTERN = re.compile(rb"relood shrink (\w+) (\d+) (-?\d+) (\d+);")


class ImageProvenance(NamedTuple):
    """What a downscaled image was made from. It is the JPEG's comment, so both are written in one atomic step.

    Attributes:
        source_id: A hash that identifies the image set.
        byte_count: The size of the original image's file.
        version: A number that changes whenever the original image does.
        max_short_side: The requested limit of the short side, in pixels.
    """

    source_id: str
    byte_count: int
    version: int
    max_short_side: int

    @classmethod
    def from_jpeg_header(cls, header: bytes) -> ImageProvenance | None:
        match = _COMMENT_PATTERN.search(header)
        if not match:
            return None
        source_id, byte_count, version, max_short_side = match.groups()
        return cls(source_id.decode(), int(byte_count), int(version), int(max_short_side))

    def to_comment(self) -> str:
        return f"relood shrink {self.source_id} {self.byte_count} {self.version} {self.max_short_side};"


class ShrinkTask(NamedTuple):
    """One image to downscale. `name` is its output's relative path or sample key, without `.jpg`."""

    path: str
    name: str
    label: int
    provenance: ImageProvenance


def encode_jpeg(task: ShrinkTask) -> bytes:
    """Return the downscaled image as a JPEG, or raise UnreadableImageError. An image is never upscaled."""
    max_short_side = task.provenance.max_short_side
    image, _ = read_image(task.path, _DECODE_SIZE_FACTOR * max_short_side)
    scale = min(1, max_short_side / min(image.size))
    resized = image.resize((round(image.width * scale), round(image.height * scale)), Image.Resampling.BICUBIC)
    buffer = io.BytesIO()
    resized.save(buffer, "JPEG", quality=_JPEG_QUALITY, comment=task.provenance.to_comment())
    return buffer.getvalue()
