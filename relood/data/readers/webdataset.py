"""WebDataset's convention: the label of `key.jpg` is in `key.cls` or `key.json`."""

import json
from typing import Any

from relood.data.labels import normalize_number
from relood.data.readers.split_columns import has_split_title
from relood.data.samples import UNLABELED

CLASS_NAME_KEY = "class_name"
METADATA_SUFFIXES = ("cls", "json", "txt")
_LABEL_KEYS = ("label", "class", "cls", "class_id", "category", "target")

# Of a sample's metadata members, the one with the highest priority provides the label.
_NO_LABEL_PRIORITY = 0
_JSON_LABEL_PRIORITY = 1
_CLS_PRIORITY = 2
_JSON_CLASS_NAME_PRIORITY = 3
_NO_LABEL = (_NO_LABEL_PRIORITY, UNLABELED)
# A longer string in a sample's JSON is not a split's name.
_MAX_FIELD_LENGTH = 32


class LabelTable:
    """The labels in one shard's metadata members, by sample key.

    Attributes:
        number_spellings: The distinct integers in `.cls` members, as they are written.
    """

    def __init__(self) -> None:
        self._labels: dict[str, tuple[int, str]] = {}  # the priority and the class name
        self._fields: dict[str, dict[str, str]] = {}  # by field name, then by sample key
        self.number_spellings: set[str] = set()

    def __len__(self) -> int:
        return len(self._labels)

    def add_member(self, key: str, suffix: str, content: bytes) -> None:
        """Record the label in the member `key.suffix`, unless the sample has one of higher priority."""
        if suffix == "cls":
            text = content.decode("utf-8-sig", errors="replace").strip()
            if text.removeprefix("-").isdecimal():
                self.number_spellings.add(text)
                text = normalize_number(text)
            candidate = _CLS_PRIORITY, text
        elif suffix == "json":
            candidate = self._parse_json(key, content)
        else:
            candidate = _NO_LABEL
        self._labels[key] = max(candidate, self._labels.get(key, candidate))

    def match_images(self, names: list[str]) -> list[str | None]:
        """Return each image's label, or None for a secondary image, such as `key.mask.png` beside `key.jpg`."""
        stems = [name.rpartition(".")[0] for name in names]
        matched_keys = self._labels.keys() & stems
        labels: list[str | None] = []
        for key in stems:
            if key not in matched_keys:
                key = _get_standard_key(key)
                if key in matched_keys and self._labels[key][1]:
                    labels.append(None)
                    continue
            labels.append(self._labels.get(key, _NO_LABEL)[1])
        return labels

    def get_columns(self, names: list[str]) -> dict[str, list[str]]:
        """Return each image's value of each JSON field that could name its split, or "" if it has none."""
        stems = [name.rpartition(".")[0] for name in names] if self._fields else []
        keys = [stem if stem in self._labels else _get_standard_key(stem) for stem in stems]
        return {title: [values.get(key, "") for key in keys] for title, values in self._fields.items()}

    def _parse_json(self, key: str, content: bytes) -> tuple[int, str]:
        """Record the other fields of the sample `key`, and return its label with the priority."""
        try:
            record = json.loads(content)
        except ValueError, RecursionError:
            return _NO_LABEL
        if not isinstance(record, dict):
            return _JSON_LABEL_PRIORITY, format_label(record)
        for title, value in record.items():
            if title == CLASS_NAME_KEY or title in _LABEL_KEYS:
                continue
            if len(value) <= _MAX_FIELD_LENGTH if isinstance(value, str) else has_split_title(title):
                self._fields.setdefault(title, {})[key] = format_label(value)
        if name := format_label(record.get(CLASS_NAME_KEY)):
            return _JSON_CLASS_NAME_PRIORITY, name
        label = next((record[key] for key in _LABEL_KEYS if key in record), None)
        return _JSON_LABEL_PRIORITY, format_label(label)


def format_label(value: Any) -> str:
    """Return a stored label as a class name. Anything but a string or an integer is `UNLABELED`."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, int):
        return str(value)
    return value.strip() if isinstance(value, str) else UNLABELED


def _get_standard_key(stem: str) -> str:
    """Return the key as WebDataset defines it, which ends at the base name's first dot."""
    directory, separator, base_name = stem.rpartition("/")
    return directory + separator + base_name.partition(".")[0]
