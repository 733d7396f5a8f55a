"""A fast decoder for JPEGs without metadata, such as those that `relood data shrink` writes."""

import re

import simplejpeg
from PIL import Image

JPEG_START = b"\xff\xd8"
JPEG_END = b"\xff\xd9"
_START_OF_SCAN = b"\xff\xda"
# Every application segment except JFIF's: they hold EXIF and XMP orientation, ICC profiles and Adobe's color modes.
_METADATA_MARKER = re.compile(rb"\xff[\xe1-\xef]")


def decode_plain_jpeg(content: bytes, max_short_side: int) -> Image.Image | None:
    """Return the RGBX image with the pixels that Pillow would give, or None if the file needs more than decoding.

    That is any other format, a corrupt file, one with metadata, or one whose short side exceeds `max_short_side`.
    """
    if not content.startswith(JPEG_START) or _METADATA_MARKER.search(content, 0, content.find(_START_OF_SCAN)):
        return None
    try:
        height, width, colorspace, _ = simplejpeg.decode_jpeg_header(content)
        if min(height, width) > max_short_side or colorspace not in ("YCbCr", "Gray"):
            return None
        pixels = simplejpeg.decode_jpeg(content, "RGBX")
        return Image.frombuffer("RGBX", (width, height), pixels, "raw", "RGBX", 0, 1)
    except ValueError, KeyError:  # simplejpeg raises KeyError for a chroma subsampling that it has no name for
        return None
