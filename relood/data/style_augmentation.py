"""Sketch, pencil, cartoon and painting transforms. Each maps float (n, 3, size, size) in 0 to 1 to the same."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.v2.functional import rgb_to_grayscale

# The Gaussian kernel is truncated at this many standard deviations.
_BLUR_TRUNCATION = 2.5

# The image size divided by this is the σ of the blur before edge detection.
_SKETCH_BLUR_DIVISOR = 90
# An edge's gradient magnitude must exceed this quantile, which is estimated from every few pixels.
_SKETCH_EDGE_QUANTILE = 0.75
_SKETCH_QUANTILE_STRIDE = 7
# Lines are antialiased by a blur with this σ in pixels, and then darkened by this gain.
_SKETCH_LINE_SIGMA = 0.7
_SKETCH_LINE_GAIN = 1.8

# The image size divided by this is the σ of the local mean that each pixel is divided by.
_PENCIL_BLUR_DIVISOR = 28
# Keeps that ratio stable in dark regions.
_PENCIL_EPSILON = 0.02
_PENCIL_GAMMA = 3

# The image size divided by this is the σ of the blur before color quantization.
_CARTOON_BLUR_DIVISOR = 75
_CARTOON_SATURATION_FACTOR = 1.6
_CARTOON_BRIGHTNESS_OFFSET = 0.1
_CARTOON_PALETTE_SIZE = 6
# k-means runs for this many iterations, on about this many pixels of each image.
_KMEANS_ITERATIONS = 3
_KMEANS_SAMPLE_COUNT = 168

# Brush strokes are the cells of a grid of this size, each displaced with this standard deviation (the image spans 2).
_PAINT_STROKE_GRID_SIZE = 28
_PAINT_DISPLACEMENT_STD = 0.02
# The standard deviation of each channel's gain.
_PAINT_COLOR_CAST_STD = 0.2
# Smooth color noise is interpolated from a grid of this size, with this standard deviation.
_PAINT_COLOR_NOISE_GRID_SIZE = 56
_PAINT_COLOR_NOISE_STD = 0.04
# The standard deviation of the luminance noise of each pixel.
_PAINT_GRAIN_STD = 0.03


def apply_styles(images: Tensor) -> Tensor:
    """Keep the first quarter of `images`, turn half into line drawings, and the rest into cartoons and paintings."""
    styles: tuple[Callable[[Tensor], Tensor], ...] = (
        torch.clone,
        torch.clone,
        to_sketch,
        to_sketch,
        to_pencil_drawing,
        to_pencil_drawing,
        to_cartoon,
        to_painting,
    )
    chunks = images.tensor_split(len(styles))
    return torch.cat([style(chunk) for style, chunk in zip(styles, chunks, strict=True) if len(chunk)])


def to_sketch(images: Tensor) -> Tensor:
    """Draw the strongest edges, thinned by non-maximum suppression, in black on white."""
    gray = _blur_images(rgb_to_grayscale(images), images.shape[-1] / _SKETCH_BLUR_DIVISOR)
    right, left, below, above = _get_neighbors(gray)
    x_gradient, y_gradient = right - left, below - above
    magnitude = x_gradient.hypot(y_gradient)

    right, left, below, above = _get_neighbors(magnitude)
    is_horizontal = x_gradient.abs() > y_gradient.abs()
    is_local_maximum = magnitude >= torch.where(is_horizontal, right.maximum(left), below.maximum(above))
    threshold = magnitude.flatten(1)[:, ::_SKETCH_QUANTILE_STRIDE].quantile(_SKETCH_EDGE_QUANTILE, dim=1)
    is_edge = is_local_maximum & (magnitude > threshold.view(-1, 1, 1, 1))

    lines = _SKETCH_LINE_GAIN * _blur_images(is_edge.float(), _SKETCH_LINE_SIGMA)
    return (1 - lines.clamp(0, 1)).expand_as(images)


def to_pencil_drawing(images: Tensor) -> Tensor:
    """Shade each pixel that is darker than its local mean, and leave the others white."""
    gray = rgb_to_grayscale(images)
    local_mean = _blur_images(gray, images.shape[-1] / _PENCIL_BLUR_DIVISOR)
    ratio = (gray + _PENCIL_EPSILON) / (local_mean + _PENCIL_EPSILON)
    return ratio.clamp(0, 1).pow(_PENCIL_GAMMA).expand_as(images)


def to_cartoon(images: Tensor) -> Tensor:
    """Quantize each image to a few saturated colors, and draw its edges."""
    blurred = _blur_images(images, images.shape[-1] / _CARTOON_BLUR_DIVISOR)
    saturated = rgb_to_grayscale(blurred).lerp(blurred, _CARTOON_SATURATION_FACTOR)
    colors = (saturated + _CARTOON_BRIGHTNESS_OFFSET).clamp(0, 1).flatten(2).mT
    palette = _fit_palette(colors)
    palette_indices = torch.cdist(colors, palette).argmin(2, keepdim=True)
    quantized = palette.take_along_dim(palette_indices, 1)
    return quantized.mT.reshape(images.shape) * to_sketch(images)


def to_painting(images: Tensor) -> Tensor:
    """Displace small patches like brush strokes, and add a color cast, smooth color noise and grain."""
    image_count, size = len(images), images.shape[-1]

    def sample_noise(channel_count: int, grid_size: int, mode: str = "nearest") -> Tensor:
        noise = torch.randn(image_count, channel_count, grid_size, grid_size, device=images.device)
        return F.interpolate(noise, size, mode=mode)

    identity = torch.eye(2, 3, device=images.device).expand(image_count, 2, 3)
    grid = F.affine_grid(identity, list(images.shape), align_corners=False)
    displacement = _PAINT_DISPLACEMENT_STD * sample_noise(2, _PAINT_STROKE_GRID_SIZE).permute(0, 2, 3, 1)
    painted = F.grid_sample(images, grid + displacement, padding_mode="border", align_corners=False)
    painted = painted * (1 + _PAINT_COLOR_CAST_STD * sample_noise(3, 1))
    painted = painted + _PAINT_COLOR_NOISE_STD * sample_noise(3, _PAINT_COLOR_NOISE_GRID_SIZE, "bilinear")
    painted = painted + _PAINT_GRAIN_STD * sample_noise(1, size)
    return painted.clamp(0, 1)


def _fit_palette(colors: Tensor) -> Tensor:
    """Return the k-means centroids (n, palette size, 3) of each image's `colors` (n, pixel_count, 3)."""
    samples = colors[:, :: max(1, colors.shape[1] // _KMEANS_SAMPLE_COUNT)]
    initial_indices = torch.randperm(samples.shape[1])[:_CARTOON_PALETTE_SIZE]
    palette = samples[:, initial_indices.to(colors.device, non_blocking=True)]
    for _ in range(_KMEANS_ITERATIONS):
        nearest = torch.cdist(samples, palette).argmin(2)
        assignments = F.one_hot(nearest, _CARTOON_PALETTE_SIZE).float().mT
        palette = assignments @ samples / assignments.sum(2, keepdim=True).clamp(min=1)
    return palette


def _blur_images(images: Tensor, sigma: float) -> Tensor:
    """Apply one separable Gaussian blur to all `images`, with replicated borders."""
    radius = int(_BLUR_TRUNCATION * sigma)
    channel_count = images.shape[1]
    offsets = torch.arange(-radius, radius + 1.0, device=images.device)
    kernel = (-(offsets**2) / (2 * sigma**2)).softmax(0).repeat(channel_count, 1, 1, 1)
    padded = F.pad(images, (radius,) * 4, mode="replicate")
    blurred_rows = F.conv2d(padded, kernel, groups=channel_count)
    return F.conv2d(blurred_rows, kernel.mT, groups=channel_count)


def _get_neighbors(images: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return each pixel's right, left, lower and upper neighbor, with replicated borders."""
    padded = F.pad(images, (1,) * 4, mode="replicate")
    return padded[..., 1:-1, 2:], padded[..., 1:-1, :-2], padded[..., 2:, 1:-1], padded[..., :-2, 1:-1]
