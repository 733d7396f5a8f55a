"""Color jitter, grayscale and blur as torchvision defines them, but with separate parameters for each image.

torchvision draws one set of parameters for an entire batch. Each function here takes float32 `images`
(n, 3, size, size) in 0 to 255 on any device, and may overwrite them. Parameters are NumPy arrays, so choosing what to
run never synchronizes a GPU.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)
_LUMA_RED, _LUMA_GREEN, _LUMA_BLUE = 0.2989, 0.587, 0.114
# The blur kernel is truncated at this many standard deviations.
_BLUR_TRUNCATION = 3


def jitter_colors(images: Tensor, amounts: np.ndarray, orders: np.ndarray) -> Tensor:
    """Apply `amounts` (n, 4) of brightness, contrast, saturation and hue, in the order of `orders` (n, 4).

    The images must be sorted by `get_hue_positions(orders)`. Then those that apply any one adjustment before their hue
    shift are a suffix of the batch, and the others a prefix, so no step has to gather a subset.
    """
    operations = orders[orders != HUE].reshape(-1, 3)
    factors = np.take_along_axis(amounts, operations, 1)
    blend_arguments = np.stack([factors, operations == CONTRAST, operations == SATURATION])
    blends = _to_broadcast_tensor(blend_arguments, images)
    boundaries = np.searchsorted(get_hue_positions(orders), range(3), side="right").tolist()
    for step, boundary in enumerate(boundaries):
        _blend_with_gray(images[boundary:], *blends[:, boundary:, step])
    images = _shift_hue(images, amounts[:, HUE])
    for step, boundary in enumerate(boundaries):
        _blend_with_gray(images[:boundary], *blends[:, :boundary, step])
    return images


def get_hue_positions(orders: np.ndarray) -> np.ndarray:
    """Return how many adjustments precede the hue shift in each row of `orders` (n, 4)."""
    return (orders == HUE).argmax(1)


def convert_to_grayscale(images: Tensor) -> Tensor:
    """Return the luma, (n, 1, size, size)."""
    red, green, blue = images.split(1, dim=1)
    return (red * _LUMA_RED).add_(green, alpha=_LUMA_GREEN).add_(blue, alpha=_LUMA_BLUE)


def blur_images(images: Tensor, sigmas: np.ndarray) -> Tensor:
    """Apply a Gaussian blur of `sigmas` (n,) pixels, with reflected borders."""
    size = images.shape[-1]
    radii = np.ceil(_BLUR_TRUNCATION * sigmas)[:, None]
    radius = int(radii.max())
    offsets = np.arange(-radius, radius + 1)
    kernels = np.exp(-0.5 * (offsets / sigmas[:, None]) ** 2) * (np.abs(offsets) <= radii)
    kernels /= kernels.sum(1, keepdims=True)
    taps = _to_broadcast_tensor(kernels.T, images)
    # Not a grouped convolution: cuDNN would autotune it again for each batch size.
    images = F.pad(images, (radius,) * 4, mode="reflect")
    for dimension in (2, 3):
        blurred = images.narrow(dimension, 0, size) * taps[0]
        for offset in range(1, len(taps)):
            blurred.addcmul_(images.narrow(dimension, offset, size), taps[offset])
        images = blurred
    return images


def _blend_with_gray(images: Tensor, factor: Tensor, is_contrast: Tensor, is_saturation: Tensor) -> None:
    """Scale, in place, the distance from black (brightness), the mean luma (contrast) or the luma (saturation)."""
    if not len(images):
        return
    luma = convert_to_grayscale(images)
    # Row by row, since the rounding of one large sum would depend on the number of threads.
    mean_luma = luma.mean(3, keepdim=True).mean(2, keepdim=True)
    origin = luma.mul_(is_saturation).add_(mean_luma * is_contrast)
    torch.lerp(origin, images, factor, out=images).clamp_(0, 255)


def _shift_hue(images: Tensor, shifts: np.ndarray) -> Tensor:
    """Add `shifts` (n,), in fractions of the color circle, to the HSV hue. Each pixel's extreme values are kept."""
    red, green, blue = images.split(1, dim=1)
    max_value = red.maximum(green).maximum(blue)
    min_value = red.minimum(green).minimum(blue)
    chroma = (max_value - min_value).clamp_(min=1e-6)
    # Along the HSV hexagon, the distance from red is linear in the channels, and green − blue gives its direction.
    distance_from_red = (green + blue).sub_(red).sub_(min_value).div_(chroma).add_(1)
    hue_in_sixths = distance_from_red.copysign_(green - blue)
    # Each channel is a trapezoid function of the hue, a third of a turn from the next. Adding 1 keeps `frac` positive.
    phase_offsets = _to_broadcast_tensor(shifts[:, None] % 1 + [1, 5 / 3, 4 / 3], images)[:, :, 0]
    phases = phase_offsets.add(hue_in_sixths, alpha=1 / 6).frac_()
    trapezoid = phases.sub_(0.5).abs_().mul_(6).sub_(1).clamp_(0, 1)
    return torch.lerp(min_value, max_value, trapezoid, out=images)


def _to_broadcast_tensor(values: np.ndarray, images: Tensor) -> Tensor:
    """Copy `values` to the device of `images`, with three more dimensions so that they broadcast over one image."""
    return torch.from_numpy(values.astype(np.float32)).to(images.device, non_blocking=True)[..., None, None, None]
