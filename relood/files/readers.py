"""Read the text and YAML files that users write."""

from collections.abc import Collection
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from relood.errors import UserError, build_unknown_name_error, require, require_choice, summarize_error
from relood.files.paths import StrPath, expand_path

MAX_YAML_BYTES = 4 << 20
MAX_YAML_DEPTH = 32
# Counted with aliases expanded, since nested aliases grow exponentially.
MAX_YAML_VALUES = 500_000


def read_text(path: StrPath) -> str:
    """Read a UTF-8 text file.

    Args:
        path: The file.

    Returns:
        Its content, without a byte-order mark.

    Raises:
        UserError: If the file is unreadable or is not UTF-8.
    """
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8.") from error
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def find_preset(name: StrPath, subdirectory: str = "") -> Path:
    """Find a configuration file.

    Args:
        name: A path, or the name of a built-in preset. An existing file takes precedence.
        subdirectory: The directory of the presets, under `configs/`.

    Returns:
        The path of the YAML file.

    Raises:
        UserError: If there is no such file or preset.
    """
    if (path := expand_path(name)).is_file():
        return path
    require(not Path(name).suffix, f"The configuration file {name} does not exist.")
    preset_directory = Path(str(files("relood.configs")), subdirectory)
    presets = {file.stem: file for file in preset_directory.glob("*.yaml")}
    if str(name).lower() not in presets:
        raise build_unknown_name_error("preset", name, sorted(presets))
    return presets[str(name).lower()]


def read_yaml(path: StrPath) -> dict[str, Any]:
    """Read a YAML mapping, after checking its size, depth and alias expansion against the limits.

    Args:
        path: The file.

    Returns:
        The top-level mapping.

    Raises:
        UserError: If the file is unreadable, is not a valid YAML mapping, repeats a key or exceeds a limit.
    """
    if Path(path).is_file() and Path(path).stat().st_size > MAX_YAML_BYTES:
        raise UserError(f"{path} exceeds the limit of {MAX_YAML_BYTES >> 20} MB for YAML.")
    text = read_text(path).replace("\u00a0", " ")  # text copied from a web page has no-break spaces
    try:
        _check_limits(text, path)
        content = yaml.load(text, _UniqueKeyLoader)
    except yaml.MarkedYAMLError as error:
        line_index = error.problem_mark.line if error.problem_mark else 0
        has_tab = any("\t" in line for line in text.split("\n")[line_index : line_index + 1])
        problem = "indent with spaces, not tabs" if has_tab else error.problem
        raise UserError(f"{path}, line {line_index + 1}, is not valid YAML: {problem}.") from error
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{path} is not valid YAML: {summarize_error(error)}.") from error
    require(isinstance(content, dict), f"{path} must be a mapping of 'key: value' lines.")
    return content


def validate_keys(mapping: Any, allowed_keys: Collection[str], location: str) -> dict[str, Any]:
    """Check and normalize the keys of a mapping from a YAML file.

    Args:
        mapping: The parsed value.
        allowed_keys: The valid keys, in lower case.
        location: Where the mapping is, for error messages.

    Returns:
        `mapping` with lower-case keys, and without None values.

    Raises:
        UserError: If `mapping` is not a dictionary, or has a key that is not allowed.
    """
    require(isinstance(mapping, dict), f"Expected 'key: value' pairs in {location}, got {mapping!r}.")
    normalized = {str(key).strip().lower(): value for key, value in mapping.items()}
    for key in normalized:
        require_choice(f"key in {location}:", key, allowed_keys)
    return {key: value for key, value in normalized.items() if value is not None}


class _UniqueKeyLoader(yaml.CSafeLoader):
    """A safe loader that rejects duplicate keys, where PyYAML would keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen_keys = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen_keys:
                    raise yaml.MarkedYAMLError(None, None, f"duplicate key '{key.value}'", key.start_mark)
                seen_keys.add(key.value)
        return super().construct_mapping(node, deep)


def _check_limits(text: str, path: StrPath) -> None:
    """Check the depth and the expanded size on the parser's events, before any value is constructed."""
    open_collections: list[tuple[str | None, int]] = []  # each one's anchor, and `value_count` at its start
    anchor_sizes: dict[str | None, int] = {}
    value_count = 0
    for event in yaml.parse(text, _UniqueKeyLoader):
        value_count += 1
        if isinstance(event, yaml.AliasEvent):
            is_recursive = any(event.anchor == anchor for anchor, _ in open_collections)
            require(not is_recursive, f"{path} has the recursive alias *{event.anchor}; remove it.")
            value_count += anchor_sizes.get(event.anchor, 0)
        elif isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, value_count))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start_count = open_collections.pop()
            anchor_sizes[anchor] = value_count - start_count
        if len(open_collections) > MAX_YAML_DEPTH:
            raise UserError(f"{path} exceeds the limit of {MAX_YAML_DEPTH} levels of nesting.")
        if value_count > MAX_YAML_VALUES:
            raise UserError(f"{path} exceeds the limit of {MAX_YAML_VALUES:,} values, with its aliases expanded.")
