"""Intensity windows: the range of sample values that is mapped linearly to 8 bits.

Thermal, CT and radar images use a small or negative part of their sample type's range, so its bit depth does not
determine black and white.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from relood.data.bit_depth import HOT_PIXEL_FRACTION, MAX_UNIT_RANGE_PEAK, STANDARD_BIT_DEPTHS, to_uint8

GRAY_LEVEL_COUNT = 256

# A larger image is measured on a grid of about this many pixels.
_MAX_MEASURED_PIXELS = 512**2
# Values that mark missing data and dead or stuck pixels, if they are isolated from the other samples.
_FILL_VALUES = (0, -9999, -32768, -32767, 32767, *((1 << bit_depth) - 1 for bit_depth in STANDARD_BIT_DEPTHS[1:]))
# Rasters also mark missing data with the limits of float32.
_MAX_MAGNITUDE = 1e30
# A fill value or an image is isolated if its distance from the others exceeds this many times their range.
_MAX_GAP_RATIO = 3
# The fraction of the images that may be isolated, such as corrupt frames, in a set of at least the size below.
_OUTLIER_FRACTION = 0.05
_MIN_IMAGES_WITH_OUTLIERS = 8
# Images that span this fraction of a standard range get that range as their window.
_MIN_STANDARD_COVERAGE = 0.9
# A single image is stretched if it spans less than this fraction of its standard range, or if more than this fraction
# of its own range is negative.
_STRETCH_FRACTION = 1 / 8
# An image is only sensor noise if the correlation of its adjacent samples is below this.
_MAX_NOISE_CORRELATION = 0.1
# The maximum rounding error, in gray levels, of 8-bit samples that were divided by 255.
_LEVEL_TOLERANCE = 1e-3


class Window(NamedTuple):
    """The sample values that map to black and to white."""

    low: float
    high: float

    @property
    def width(self) -> float:
        return self.high - self.low

    def __str__(self) -> str:
        return f"{self.low:.7g} to {self.high:.7g}"

    def apply(self, samples: np.ndarray) -> np.ndarray:
        """Map `samples` to uint8. Those outside the window are clipped, and NaN is black."""
        clipped = np.nan_to_num(samples.astype(np.float64), nan=self.low).clip(self.low, self.high)
        levels = (clipped - self.low) * (GRAY_LEVEL_COUNT / self.width)
        return levels.clip(max=GRAY_LEVEL_COUNT - 1).astype(np.uint8)


def is_scaled_8_bit(samples: np.ndarray) -> bool:
    """Return whether `samples` are 8-bit values that were scaled to 16 bits or to 0 to 1, and so need no window."""
    low, high = samples.min(), samples.max()
    if not 0 <= low < high:
        return False
    if samples.dtype.kind == "f":
        return bool(high <= 1 and np.abs(samples * 255 - (samples * 255).round()).max() < _LEVEL_TOLERANCE)
    if not GRAY_LEVEL_COUNT <= high < 1 << 16:
        return False
    return any(not (samples % spacing).any() for spacing in (256, 257))


def measure_range(samples: np.ndarray) -> Window | None:
    """Return the range of `samples` without hot pixels and missing data, or None if they are constant."""
    grid = _subsample(samples)
    values = grid[np.abs(grid) < _MAX_MAGNITUDE]
    if not values.size:
        return None
    extremes = [value for value in (values.min(), values.max()) if value in _FILL_VALUES]
    others = values[~np.isin(values, extremes)]
    if others.size and (other_range := _compute_quantile_range(others)).width:
        limits = _widen(other_range)
        values = values[~np.isin(values, [value for value in extremes if not limits.low <= value <= limits.high])]
    window = _compute_quantile_range(values)
    return window if window.width else None


def is_noise(samples: np.ndarray, window: Window) -> bool:
    """Return whether adjacent `samples` in `window` are uncorrelated, as those of a blank frame are."""
    grid = np.nan_to_num(_subsample(samples), nan=window.low).clip(*window)
    deviations = grid - grid.mean(axis=(0, 1))
    covariance = max(abs(np.sum(deviations[1:] * deviations[:-1])), abs(np.sum(deviations[:, 1:] * deviations[:, :-1])))
    return bool(covariance < _MAX_NOISE_CORRELATION * np.sum(deviations**2))


def combine_ranges(ranges: Sequence[Window], is_integer: bool) -> Window:
    """Return one window for images with these `ranges`, which keeps their differences in absolute intensity."""
    lows = sorted(window.low for window in ranges)
    highs = sorted((window.high for window in ranges), reverse=True)
    outlier_count = math.ceil(_OUTLIER_FRACTION * len(ranges)) if len(ranges) >= _MIN_IMAGES_WITH_OUTLIERS else 0
    limits = _widen(Window(lows[outlier_count], highs[outlier_count]))
    window = Window(min(low for low in lows if low >= limits.low), max(high for high in highs if high <= limits.high))
    white_level = _get_standard_white_level(window.high, is_integer)
    if window.low >= 0 and window.width >= _MIN_STANDARD_COVERAGE * white_level:
        return Window(0.0, white_level)
    return window


def scale_single_image(samples: np.ndarray) -> np.ndarray:
    """Scale `samples` to uint8 by their bit depth, or to their own range if that would lose their content."""
    window = measure_range(samples)
    if window is None:
        return to_uint8(samples)
    is_integer = samples.dtype.kind != "f"
    white_level = _get_standard_white_level(window.high, is_integer)
    is_negative = -window.low > _STRETCH_FRACTION * window.width
    if is_negative:
        return np.zeros(samples.shape, np.uint8) if is_noise(samples, window) else window.apply(samples)
    is_narrow = window.width < _STRETCH_FRACTION * white_level and not (is_integer and white_level < GRAY_LEVEL_COUNT)
    if is_narrow and not is_noise(samples, window):
        return window.apply(samples)
    # Fill values above the white level would raise the inferred bit depth.
    return to_uint8(np.minimum(samples, white_level).astype(samples.dtype))


def _get_standard_white_level(peak: float, is_integer: bool) -> float:
    if is_integer:
        white_levels = (float((1 << bit_depth) - 1) for bit_depth in STANDARD_BIT_DEPTHS)
        return next((level for level in white_levels if peak <= level), peak)
    return max(peak, 1.0 if peak <= MAX_UNIT_RANGE_PEAK else 255.0)


def _subsample(samples: np.ndarray) -> np.ndarray:
    stride = math.ceil(math.sqrt(samples.shape[0] * samples.shape[1] / _MAX_MEASURED_PIXELS))
    return samples[::stride, ::stride].astype(np.float64)


def _compute_quantile_range(values: np.ndarray) -> Window:
    low = np.quantile(values, HOT_PIXEL_FRACTION, method="higher")
    high = np.quantile(values, 1 - HOT_PIXEL_FRACTION, method="lower")
    return Window(float(low), float(max(low, high)))


def _widen(window: Window) -> Window:
    """Return the range of the values that are not isolated from `window`."""
    margin = _MAX_GAP_RATIO * window.width
    return Window(window.low - margin, window.high + margin)
