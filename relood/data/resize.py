"""The resize modes that turn an image into a square for evaluation. ONNX scoring uses them, so this has no torch."""

from dataclasses import dataclass

from PIL import Image

from relood.data.decode_spec import LENIENT_DECODING, DecodeSpec

RESIZE_MODES = {"squash": None, "crop": 0.875, "square": 1.0}
"""The fraction of the resized short side that each mode's center crop keeps. `squash` does not crop."""

# With a short side of this many times the output size, the bilinear filter determines the pixels, not the JPEG decoder.
_DECODE_SIZE_FACTOR = 3
# A JPEG is never decoded at a reduced scale with a short side below this.
_MIN_DECODE_SIZE = 512


@dataclass(frozen=True)
class ResizeSpec:
    """One of `RESIZE_MODES`, the output size in pixels, and the decoding of the images to resize."""

    mode: str
    size: int
    decode_spec: DecodeSpec = LENIENT_DECODING

    @property
    def min_decode_size(self) -> int:
        """The minimum short side at which a JPEG may be decoded."""
        return max(_DECODE_SIZE_FACTOR * self.size, _MIN_DECODE_SIZE)

    def resize(self, image: Image.Image) -> Image.Image:
        """Return `image` at `size` × `size` pixels, by bilinear interpolation."""
        crop_fraction = RESIZE_MODES[self.mode]
        box = None if crop_fraction is None else self._compute_crop_box(image, crop_fraction)
        return image.resize((self.size, self.size), Image.Resampling.BILINEAR, box)

    def _compute_crop_box(self, image: Image.Image, crop_fraction: float) -> tuple[float, float, float, float]:
        """Return the region that torchvision's Resize and CenterCrop would keep, so that only it is resized."""
        short_side = round(self.size / crop_fraction)
        resized_width, resized_height = (int(short_side * length / min(image.size)) for length in image.size)
        left = round((resized_width - self.size) / 2)
        top = round((resized_height - self.size) / 2)
        x_scale = image.width / resized_width
        y_scale = image.height / resized_height
        right = min((left + self.size) * x_scale, image.width)
        bottom = min((top + self.size) * y_scale, image.height)
        return left * x_scale, top * y_scale, right, bottom
