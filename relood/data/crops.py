"""Image regions of different sizes in one flat buffer, and their resizing to a square on any device."""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

type Box = tuple[int, int, int, int]
"""Left, top, width and height, in pixels."""

# Pillow stores RGB in four bytes. Keeping them makes packing a plain memory copy, ten times as fast as `tobytes`.
_CHANNELS = 4
# A crop is box-filtered by an integer factor while it stays this many times the output size, which bounds its memory.
_REDUCING_GAP = 1.5
# The maximum pixel count of one chunk of padded crops on a GPU, where each pixel takes about 20 bytes.
_MAX_PADDED_PIXELS = 1 << 26
# Tensor cores need matrix dimensions that are multiples of this.
_ALIGNMENT = 8


class PackedCrops(NamedTuple):
    """n crops in one buffer.

    Attributes:
        pixels: uint8 (pixel_count, 4) The RGBX pixels of all crops, each in row-major order.
        layout: (n, 3) Each crop's start index in `pixels`, its height and its width. It stays on the host.
    """

    pixels: Tensor
    layout: np.ndarray


class CropPacker:
    """Copies `crop_count` crops into one buffer as they are decoded, for a later resize to `size`."""

    def __init__(self, crop_count: int, size: int) -> None:
        self._size = size
        self._pixel_count = 0
        self._layout = np.zeros((crop_count, 3), np.int64)
        self._pixels = np.empty((2 * crop_count * size**2, _CHANNELS), np.uint8)

    def add(self, index: int, image: Image.Image, box: Box) -> None:
        """Store `box` of the RGB or RGBX `image` as crop `index`."""
        left, top, width, height = box
        factor = int(min(width, height) / (_REDUCING_GAP * self._size))
        if factor > 1:
            width, height = width // factor, height // factor
            image = image.reduce(factor, (left, top, left + width * factor, top + height * factor))
            left = top = 0
        self._layout[index] = self._pixel_count, height, width
        target = Image.frombuffer("RGBX", (width, height), self._allocate(height * width), "raw", "RGBX", 0, 1)
        image.load()
        # `Image.paste` would first copy both images: the target since it is mapped, and the source to change its mode.
        target.im.paste(image.im, (-left, -top, image.width - left, image.height - top))

    def pack(self) -> PackedCrops:
        """Return the crops, followed by enough padding that every row can be read at the largest width."""
        max_width = self._layout[:, 2].max()
        self._allocate(_align_length(max_width)).fill(0)
        return PackedCrops(torch.from_numpy(self._pixels[: self._pixel_count]), self._layout)

    def _allocate(self, pixel_count: int) -> np.ndarray:
        """Return the next `pixel_count` pixels of the buffer, which grows if necessary."""
        start = self._pixel_count
        self._pixel_count += pixel_count
        if self._pixel_count > len(self._pixels):
            previous = self._pixels
            self._pixels = np.empty((2 * self._pixel_count, _CHANNELS), np.uint8)
            self._pixels[:start] = previous[:start]
        return self._pixels[start : self._pixel_count]


def resize_crops(crops: PackedCrops, size: int) -> Tensor:
    """Return uint8 (n, 3, size, size) on the device of `crops`, by Pillow's antialiased bilinear filter."""
    resized = crops.pixels.new_empty((len(crops.layout), 3, size, size))
    if crops.pixels.is_cpu:  # torch's uint8 kernel takes one size at a time, but on a CPU no batched form is as fast
        for target, (start, height, width) in zip(resized, crops.layout.tolist(), strict=True):
            crop = crops.pixels[start : start + height * width].view(1, height, width, _CHANNELS).permute(0, 3, 1, 2)
            target.copy_(F.interpolate(crop, size, mode="bilinear", antialias=True)[0, :3])
        return resized
    max_height, max_width = crops.layout[:, 1:].max(0).tolist()
    chunk_size = max(1, _MAX_PADDED_PIXELS // (max_height * max_width))
    for start in range(0, len(resized), chunk_size):
        chunk = slice(start, start + chunk_size)
        resized[chunk] = _resize_by_matrix_products(crops.pixels, crops.layout[chunk], size).round_()
    return resized


def _resize_by_matrix_products(pixels: Tensor, layout: np.ndarray, size: int) -> Tensor:
    """Pad the crops to one shape, and multiply each by its own vertical and horizontal filter matrix."""
    device = pixels.device
    crop_count = len(layout)
    crop_shapes = layout[:, 1:]
    padded_height, padded_width = map(_align_length, crop_shapes.max(0))
    # One filter matrix is built for each distinct height or width.
    lengths, filter_indices = np.unique(crop_shapes, return_inverse=True)
    columns = torch.from_numpy(np.hstack([layout, filter_indices])).to(device, non_blocking=True)
    starts, heights, widths, vertical_filter_indices, horizontal_filter_indices = columns.unbind(1)
    filters = _build_filters(torch.from_numpy(lengths).to(device, non_blocking=True), _align_length(lengths[-1]), size)

    # The padding holds neighboring pixels, whose filter weights are zero. One int32 is one RGBX pixel.
    row_indices = torch.arange(padded_height, device=device).minimum(heights[:, None] - 1)
    row_starts = starts[:, None] + row_indices * widths[:, None]
    windows = pixels.view(torch.int32).flatten().unfold(0, padded_width, 1)
    padded = windows[row_starts].view(torch.uint8)

    # Each product also transposes, so (height, width × channel) becomes (channel × height, width) with no copy.
    vertically_resized = padded.half().mT @ filters[vertical_filter_indices, :padded_height]
    rgb = vertically_resized.view(crop_count, padded_width, _CHANNELS * size)[:, :, : 3 * size]
    resized = rgb.mT @ filters[horizontal_filter_indices, :padded_width]
    return resized.view(crop_count, 3, size, size)


def _build_filters(lengths: Tensor, padded_length: int, size: int) -> Tensor:
    """Return float16 (len(lengths), padded_length, size): the weight of each input pixel in each output pixel."""
    lengths = lengths[:, None, None]
    input_centers = torch.arange(0.5, padded_length, device=lengths.device)[:, None]
    output_centers = torch.arange(0.5, size, device=lengths.device) * lengths / size
    distances = (input_centers - output_centers).abs_() / (lengths / size).clamp(min=1)
    weights = (1 - distances).clamp_(min=0) * (input_centers < lengths)
    return (weights / weights.sum(1, keepdim=True)).half()


def _align_length(length: int | np.integer) -> int:
    return math.ceil(length / _ALIGNMENT) * _ALIGNMENT
