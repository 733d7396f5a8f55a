"""Training settings as dotted keys: read from YAML files, flattened from mappings, and formatted as arguments."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from relood.data.readers.dataset import MemorySource
from relood.errors import UserError, require, summarize_error
from relood.files import find_preset, read_yaml
from relood.utils.imports import get_class_path

type Setting = tuple[str, Any]
"""A dotted key, such as `model.loss.delta`, and its value."""

# A longer chain of `base` keys is taken to be a cycle.
_MAX_BASE_DEPTH = 16


def read_settings(path: Path, depth: int = 0) -> list[Setting]:
    """Return the settings of the YAML file at `path`, after those of the preset or file that it names as its `base`."""
    require(depth < _MAX_BASE_DEPTH, f"The base key of {path} forms a cycle; name another preset or file.")
    settings = dict(flatten_config(read_yaml(path)))
    base = settings.pop("base", None)
    if base is None:
        return list(settings.items())
    sibling_path = path.parent / str(base)
    base_path = find_preset(sibling_path if sibling_path.is_file() else str(base))
    return [*read_settings(base_path, depth + 1), *settings.items()]


def flatten_config(nested: Mapping[str, Any], prefix: str = "") -> Iterator[Setting]:
    """Yield the settings of a nested mapping. A `class_path` becomes its parent key's value, before its `init_args`."""
    for raw_name in sorted(nested, key=_get_parse_order):
        value = nested[raw_name]
        name = str(raw_name).strip().lower().replace("-", "_")
        key = prefix if name in ("class_path", "init_args") else f"{prefix}.{name}".lstrip(".")
        if key == "model.head" and isinstance(value, str) and value.startswith("{"):
            value = _parse_yaml_value(key, value)
        if isinstance(value, Mapping):
            yield from flatten_config(value, key)
        elif isinstance(value, Path):
            yield key, str(value)
        elif isinstance(value, type):
            yield key, get_class_path(value)
        else:
            yield key, value


def format_argument(key: str, value: Any) -> str:
    """Return the setting as `--key=value`."""
    text = value if isinstance(value, str | MemorySource) else json.dumps(value, default=str)
    return f"--{key}={text}"


def _get_parse_order(name: object) -> tuple[bool, int]:
    """Return a sort key that puts a class before its options, which the parser requires."""
    return name != "class_path", str(name).count(".")


def _parse_yaml_value(key: str, text: str) -> Any:
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise UserError(f"{key} cannot be '{text}': {summarize_error(error)}.") from error
