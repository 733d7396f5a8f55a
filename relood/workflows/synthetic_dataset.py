"""The demo's synthetic images. A class is a small mark inside a large outline, and a domain is a drawing style."""

import io
import math
from collections.abc import Iterator
from itertools import product

import numpy as np
from PIL import Image, ImageDraw

STYLES = ("painted", "sketched")

_IMAGE_SIZE = 48
# Images are drawn at this multiple of their size and then reduced, for antialiasing.
_SUPERSAMPLING = 2
# The standard deviation of a shape's rotation, in radians.
_ROTATION_STD = 0.07
# The range of an outline's radius, as a fraction of the image size.
_RADIUS_RANGE = (0.35, 0.42)
# The range of each coordinate of a shape's center, as a fraction of the image size.
_CENTER_RANGE = (0.46, 0.54)
# The standard deviation of each vertex's offset, as a fraction of the radius.
_VERTEX_JITTER_STD = 0.02
# The size of a mark, relative to its outline.
_MARK_SCALE = 0.4
# The standard deviation of the pixel noise, in 8-bit levels.
_PIXEL_NOISE_STD = 6


def _create_polygon(vertex_count: int, inner_radius: float = 1.0) -> np.ndarray:
    """Create a regular polygon of radius 1, or a star if every second vertex is at a smaller `inner_radius`."""
    start_angle = math.pi / 4 if vertex_count == 4 else 0  # a square is axis-aligned
    angles = np.arange(vertex_count) * 2 * math.pi / vertex_count + start_angle
    radii = np.resize([1, inner_radius], vertex_count)
    return np.stack([np.sin(angles), -np.cos(angles)], 1) * radii[:, None]


_OUTLINES = {
    "circle": _create_polygon(32),
    "square": _create_polygon(4) * 1.15,
    "diamond": np.array([(0, -1.1), (1.1, 0), (0, 1.1), (-1.1, 0)]),
    "triangle": _create_polygon(3) * 1.25 + (0, 0.15),
    "funnel": -_create_polygon(3) * 1.25 - (0, 0.15),
    "star": _create_polygon(12, inner_radius=0.65) * 1.1,
    "arrow": _create_polygon(3)[:, ::-1] * 1.25 + (0.15, 0),
    "flag": -_create_polygon(3)[:, ::-1] * 1.25 - (0.15, 0),
}
# Each mark is a list of polylines.
_MARKS: dict[str, list[list[tuple[float, float]]]] = {
    "dash": [[(-1, 0), (1, 0)]],
    "pole": [[(0, -1), (0, 1)]],
    "slash": [[(-0.8, 0.8), (0.8, -0.8)]],
    "backslash": [[(-0.8, -0.8), (0.8, 0.8)]],
    "plus": [[(-1, 0), (1, 0)], [(0, -1), (0, 1)]],
    "cross": [[(-0.8, -0.8), (0.8, 0.8)], [(-0.8, 0.8), (0.8, -0.8)]],
    "box": [[(-0.7, -0.7), (0.7, -0.7), (0.7, 0.7), (-0.7, 0.7), (-0.7, -0.7)]],
    "none": [],
}

CLASS_NAMES = [f"{outline}-{mark}" for outline, mark in product(_OUTLINES, _MARKS)]
# These are held out of training, which has each of their outlines and marks only in other combinations.
UNSEEN_CLASS_NAMES = [f"{outline}-{mark}" for outline, mark in zip(_OUTLINES, _MARKS, strict=True)]
TRAINING_CLASS_NAMES = [name for name in CLASS_NAMES if name not in UNSEEN_CLASS_NAMES]


def generate_images(
    class_names: list[str], style: str, images_per_class: int, rng: np.random.Generator
) -> Iterator[tuple[str, bytes]]:
    """Yield the relative path `<class>/<style>-<index>.png` and the file content of each image."""
    for class_name, index in product(class_names, range(images_per_class)):
        buffer = io.BytesIO()
        _draw_image(class_name, style, rng).save(buffer, "PNG", compress_level=1)
        yield f"{class_name}/{style}-{index}.png", buffer.getvalue()


def _draw_image(class_name: str, style: str, rng: np.random.Generator) -> Image.Image:
    canvas_size = _IMAGE_SIZE * _SUPERSAMPLING
    angle = rng.normal(0, _ROTATION_STD)
    rotation = np.array([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]])
    radius = canvas_size * rng.uniform(*_RADIUS_RANGE)
    center = canvas_size * rng.uniform(*_CENTER_RANGE, 2)

    def sample_color(low: int, high: int) -> tuple[int, ...]:
        return tuple(rng.integers(low, high, 3).tolist())

    def to_canvas_coordinates(vertices: np.ndarray) -> list[float]:
        jittered = vertices + rng.normal(0, _VERTEX_JITTER_STD, vertices.shape)
        return (jittered @ rotation * radius + center).flatten().tolist()

    outline, mark = class_name.split("-")
    is_painted = style == "painted"
    background_color = sample_color(30, 70) if is_painted else sample_color(235, 256)
    line_color = sample_color(0, 50)
    image = Image.new("RGB", (canvas_size, canvas_size), background_color)
    canvas = ImageDraw.Draw(image)
    outline_coordinates = to_canvas_coordinates(_OUTLINES[outline])
    if is_painted:
        canvas.polygon(outline_coordinates, fill=sample_color(170, 256))
    else:
        canvas.polygon(outline_coordinates, outline=line_color, width=5)
    for polyline in _MARKS[mark]:
        coordinates = to_canvas_coordinates(_MARK_SCALE * np.array(polyline))
        canvas.line(coordinates, fill=line_color, width=6 if is_painted else 5)

    noise = rng.normal(0, _PIXEL_NOISE_STD, (_IMAGE_SIZE, _IMAGE_SIZE, 3))
    pixels = np.asarray(image.reduce(_SUPERSAMPLING)) + noise
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
