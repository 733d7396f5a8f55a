"""Choose the intensity windows of a set of images from a sample of them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from statistics import median
from typing import NamedTuple

import numpy as np

from relood.data.decode_spec import SAMPLE_TYPES, DecodeSpec
from relood.data.decoding import UnreadableImageError, read_samples
from relood.data.intensity import GRAY_LEVEL_COUNT, Window, combine_ranges, is_noise, is_scaled_8_bit, measure_range
from relood.data.readers.embeddings import EmbeddingTable, group_by_table
from relood.data.readers.registry import compute_read_order
from relood.data.samples import PackedPaths, select_evenly_spaced
from relood.errors import require

# A set has no window unless one of this many evenly spaced images has a high bit depth.
_PROBE_COUNT = 16
# The windows are computed from at most this many evenly spaced images.
_MAX_MEASURED_IMAGES = 512
# Files with these suffixes are not opened.
_8_BIT_SUFFIXES = (".jpg", ".jpeg", ".webp", ".bmp", ".gif")
# A window is rejected if the median image spans fewer gray levels than this.
_MIN_GRAY_LEVELS = 3
# Two windows give comparable features if their limits differ by at most this fraction of the width.
_WINDOW_TOLERANCE = 0.1


class _Measurement(NamedTuple):
    path: str
    sample_range: Window
    is_noise: bool


def estimate_decode_spec(paths: PackedPaths, previous: DecodeSpec | None = None) -> DecodeSpec:
    """Return the decoding for a support set and for all images that are compared with it.

    Args:
        paths: The support images. For embeddings, the result is the decoding that `relood embed` recorded.
        previous: The decoding of stored features that the images are added to. Its windows are kept.

    Raises:
        UserError: If the images' ranges differ so much that most of them are blank in one window.
    """
    if previous and previous.is_legacy:
        return previous
    windows = dict(previous.windows) if previous else {}
    for table in group_by_table(paths):
        if "weights" in table.metadata and not windows:
            recorded = _get_recorded_spec(table)
            if recorded.windows or (recorded.is_legacy and not previous):
                return recorded

    if any(True for _ in _iterate_samples(paths, _PROBE_COUNT)):
        for sample_type, measurements in _measure_images(paths).items():
            if sample_type not in windows:
                ranges = [measurement.sample_range for measurement in measurements]
                windows[sample_type] = combine_ranges(ranges, is_integer=sample_type != SAMPLE_TYPES["f"])
            _require_contrast(windows[sample_type], measurements)
    return DecodeSpec(tuple(sorted(windows.items())))


def require_matching_windows(spec: DecodeSpec, table: EmbeddingTable) -> None:
    """Raise UserError if the images of `table` were scaled with another window than those that `spec` decodes."""
    recorded_windows = [window for _, window in _get_recorded_spec(table).windows]
    expected_windows = [window for _, window in spec.windows]
    if recorded_windows and expected_windows:
        recorded, expected = recorded_windows[0], expected_windows[0]
        require(
            any(_is_close(first, second) for first in recorded_windows for second in expected_windows),
            f"{table} was embedded with the intensity window {recorded}, and the other features with {expected}; "
            f"embed its images again with the intensity window {expected}.",
        )


def _get_recorded_spec(table: EmbeddingTable) -> DecodeSpec:
    return DecodeSpec.from_json(table.metadata.get("intensity_windows"))


def _is_close(first: Window, second: Window) -> bool:
    return max(abs(first.low - second.low), abs(first.high - second.high)) <= _WINDOW_TOLERANCE * second.width


def _iterate_samples(paths: PackedPaths, max_count: int) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the path and the samples of each high-bit-depth image among `max_count` evenly spaced ones."""
    selected = paths.take(select_evenly_spaced(len(paths), max_count))
    for path in selected.take(compute_read_order(selected)):
        if not path.lower().endswith(_8_BIT_SUFFIXES):
            with suppress(UnreadableImageError):  # feature extraction reports these
                if (samples := read_samples(path)) is not None:
                    yield path, samples


def _measure_images(paths: PackedPaths) -> dict[str, list[_Measurement]]:
    """Return the measurements of the images that need a window, by sample type."""
    measurements = defaultdict(list)
    for path, samples in _iterate_samples(paths, _MAX_MEASURED_IMAGES):
        if not is_scaled_8_bit(samples) and (sample_range := measure_range(samples)):
            measurement = _Measurement(path, sample_range, is_noise(samples, sample_range))
            measurements[SAMPLE_TYPES[samples.dtype.kind]].append(measurement)
    return measurements


def _require_contrast(window: Window, measurements: Iterable[_Measurement]) -> None:
    def count_gray_levels(measurement: _Measurement) -> float:
        return GRAY_LEVEL_COUNT * float(np.ptp(np.clip(measurement.sample_range, *window))) / window.width

    if pictures := [measurement for measurement in measurements if not measurement.is_noise]:
        example = min(pictures, key=count_gray_levels)
        require(
            median(map(count_gray_levels, pictures)) >= _MIN_GRAY_LEVELS,
            f"Most images are blank in the shared intensity window {window}, such as {example.path} with samples from "
            f"{example.sample_range}; convert all images to one intensity scale, or to 8 bits.",
        )
