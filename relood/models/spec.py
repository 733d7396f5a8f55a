"""Parsing of model names and validation of preprocessing overrides. The CLI imports this, so it imports no torch."""

import math
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

from relood.errors import UserError, require
from relood.files import StrPath, expand_path, read_text
from relood.utils.collections import ensure_list

DEFAULT_IMAGE_SIZE = 224
"""The input size of a network that does not specify one."""

_MIN_IMAGE_SIZE = 8
_MAX_IMAGE_SIZE = 4096
_MAX_ENSEMBLE_SIZE = 16
# The part of a model name that can precede a path, such as "timm:resnet50:" or "hf:".
_LIBRARY_PREFIX = re.compile(r"(timm|torchvision|open_clip):[^:+]*:|hf:")
_FILE_SUFFIXES = (".ckpt", ".pth", ".pt", ".pkl", ".tar", ".safetensors", ".bin", ".onnx", ".npy", ".npz")

type ChannelValues = float | Sequence[float]
type ClassNamesSource = StrPath | Sequence[str]


@dataclass(frozen=True)
class PreprocessingOverrides:
    """A user's replacements for a model's input size, normalization and class names. None keeps the model's value."""

    size: int | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    classes: tuple[str, ...] | None = None

    @classmethod
    def from_arguments(
        cls,
        size: int | None = None,
        mean: ChannelValues | None = None,
        std: ChannelValues | None = None,
        classes: ClassNamesSource | None = None,
    ) -> PreprocessingOverrides:
        """Validate and normalize the arguments of `relood.load_model` that have these names."""
        overrides = cls(
            size=None if size is None else _parse_size(size),
            mean=None if mean is None else _parse_channel_values("mean", mean),
            std=None if std is None else _parse_channel_values("std", std),
            classes=None if classes is None else _parse_class_names(classes),
        )
        require(overrides.std is None or min(overrides.std) > 0, f"`std` must be above 0, got {std}.")
        return overrides

    @property
    def changes_input(self) -> bool:
        """Whether the size, mean or std is overridden. Class names do not affect the features or the scores."""
        return bool(self.size or self.mean or self.std)

    @property
    def label_suffix(self) -> str:
        """The suffix of the model's label in results, such as " [128 px, mean 0.5]". It can be empty."""
        parts = [f"{self.size} px"] if self.size else []
        if self.mean:
            parts.append(f"mean {_format_channel_values(self.mean)}")
        if self.std:
            parts.append(f"std {_format_channel_values(self.std)}")
        return f" [{', '.join(parts)}]" if parts else ""


@dataclass(frozen=True)
class ModelSpec:
    """A model name with its overrides.

    Its `str` is the model's label in results. As a path, it is the first file that the name refers to.
    """

    name: str
    overrides: PreprocessingOverrides

    def __str__(self) -> str:
        return f"{self.name}{self.overrides.label_suffix}"

    def __fspath__(self) -> str:
        paths = find_model_files(self)
        return str(paths[0]) if paths else self.name


def find_model_files(sources: object) -> list[Path]:
    """Return the existing files and directories that one or more model `sources` refer to.

    An example is the FILE of `timm:ARCHITECTURE:FILE`. A source that is not a name or a path has no files.
    """
    paths = []
    for source in ensure_list(sources):
        if not isinstance(source, str | os.PathLike):
            continue
        full_name = source.name if isinstance(source, ModelSpec) else os.fspath(source)
        for name in split_ensemble_name(full_name):
            if path := _find_existing_path(name):
                paths.append(path)
    return paths


def split_ensemble_name(name: str) -> list[str]:
    """Split `A+B` into the names of its members. A plus sign in an existing path is not a separator."""
    parts = name.split("+")
    members = []
    while parts:
        part_count = _count_parts_in_first_member(parts)
        members.append("+".join(parts[:part_count]))
        parts = parts[part_count:]
    if len(members) > 1:
        members = [member.strip() for member in members]
    require(all(members), f"The model name '{name}' has an empty part; write an ensemble as A+B.")
    require(
        len(members) <= _MAX_ENSEMBLE_SIZE,
        f"The ensemble '{name}' has {len(members)} models; the limit is {_MAX_ENSEMBLE_SIZE}.",
    )
    return members


def is_path_like(name: str) -> bool:
    """Return whether `name` has a directory or the suffix of a weights file. It need not exist."""
    return Path(name).name != name or name.endswith(_FILE_SUFFIXES)


def _count_parts_in_first_member(parts: list[str]) -> int:
    """Return the largest number of leading `parts` that form an existing path when joined by "+", or else 1."""
    for part_count in range(len(parts), 1, -1):
        if _find_existing_path("+".join(parts[:part_count])):
            return part_count
    return 1


def _find_existing_path(name: str) -> Path | None:
    """Return the existing path that `name` is, or that follows its library prefix."""
    candidates = [name]
    if prefix := _LIBRARY_PREFIX.match(name):
        candidates.append(name[prefix.end() :])
    for candidate in filter(None, candidates):
        path = expand_path(candidate)
        if os.path.exists(path):  # noqa: PTH110 - never raises, even for a name that is no valid path
            return path
    return None


def _parse_size(size: Any) -> int:
    require(
        isinstance(size, Integral) and _MIN_IMAGE_SIZE <= int(size) <= _MAX_IMAGE_SIZE,
        f"`size` must be one integer from {_MIN_IMAGE_SIZE} to {_MAX_IMAGE_SIZE}, got {size}.",
    )
    return int(size)


def _parse_channel_values(parameter: str, values: Any) -> tuple[float, ...]:
    """Convert one number or three to a tuple of three, for red, green and blue."""
    try:
        numbers = tuple(map(float, values)) if isinstance(values, Iterable) else (float(values),)
    except (TypeError, ValueError) as error:
        raise UserError(f"`{parameter}` must contain only numbers, got {values!r}.") from error
    require(
        len(numbers) in (1, 3),
        f"`{parameter}` must be one number, or three for red, green and blue, got {len(numbers)} numbers.",
    )
    if not all(math.isfinite(number) and abs(number) <= 1 for number in numbers):
        raise UserError(
            f"`{parameter}` is for pixel values from 0 to 1, got {_format_channel_values(numbers)}; "
            "divide values for the range 0 to 255 by 255."
        )
    return numbers if len(numbers) == 3 else numbers * 3


def _format_channel_values(values: tuple[float, ...]) -> str:
    """Format the values of all channels, or one value if they are equal."""
    if len(set(values)) == 1:
        values = values[:1]
    return " ".join(f"{value:g}" for value in values)


def _parse_class_names(classes: ClassNamesSource) -> tuple[str, ...]:
    if isinstance(classes, str | os.PathLike):
        classes = _read_class_names(expand_path(classes))
    names = tuple(str(name).strip() for name in classes)
    require(all(names), "`classes` contains an empty name; name every classifier output.")
    if len(set(names)) < len(names):
        duplicate = next(name for name in names if names.count(name) > 1)
        raise UserError(f"`classes` contains '{duplicate}' twice; the names must be unique.")
    return names


def _read_class_names(path: Path) -> list[str]:
    """Read the lines of a file, or the subdirectory names of a directory in the order of torchvision's ImageFolder."""
    if path.is_dir():
        names = sorted(entry.name for entry in path.iterdir() if entry.is_dir() and not entry.name.startswith("."))
    else:
        names = [line for line in read_text(path).splitlines() if line.strip()]
    require(names, f"`classes` is {path}, which contains no class names.")
    return names
