"""Tell a stack of frames, such as a volume or an animation, from one picture with auxiliary images."""

import io
import itertools
from contextlib import suppress

from PIL import ExifTags, Image
from PIL.ImageFile import ImageFile
from PIL.TiffImagePlugin import TiffImageFile

# The bits of a TIFF page's NewSubfileType that mark a reduced-resolution copy and a transparency mask.
_AUXILIARY_SUBFILE_BITS = 0b101
# A page whose sides are at most the largest page's divided by this is a thumbnail or a pyramid level.
_MIN_REDUCTION_FACTOR = 1.9


def is_stack(image: ImageFile, content: bytes) -> bool:
    """Return whether the file `content`, which was opened as `image`, has several pictures of equal rank."""
    # An MPO's other frames are previews, gain maps or the second view of a stereo pair.
    if image.format == "MPO" or not getattr(image, "is_animated", False):
        return False
    if image.format not in ("TIFF", "HEIF"):
        return True
    sizes = _list_page_sizes(content, image.format)
    if not sizes:
        return False
    max_width, max_height = max(sizes, key=lambda size: size[0] * size[1])
    full_sizes = [
        (width, height)
        for width, height in sizes
        if width * _MIN_REDUCTION_FACTOR > max_width or height * _MIN_REDUCTION_FACTOR > max_height
    ]
    return len(full_sizes) > 1


def _list_page_sizes(content: bytes, image_format: str) -> list[tuple[int, int]]:
    """Return the sizes of the pages that are not marked as auxiliary, up to the first unreadable one."""
    image = Image.open(io.BytesIO(content), formats=[image_format])  # seeking would disturb the caller's image
    sizes = []
    with suppress(EOFError, SyntaxError, OSError, TypeError, ValueError):
        for index in itertools.count():
            image.seek(index)
            subfile_type = image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) if isinstance(image, TiffImageFile) else 0
            if not subfile_type & _AUXILIARY_SUBFILE_BITS:
                sizes.append(image.size)
    return sizes
