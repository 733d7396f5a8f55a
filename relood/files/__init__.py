"""Path expansion, text and YAML input, atomic output, and overwrite protection."""

from relood.files.paths import StrPath, expand_path, match_unicode_form
from relood.files.readers import find_preset, read_text, read_yaml, validate_keys
from relood.files.writers import acquire_lock, atomic_write, format_csv, format_yaml, open_csv, write_json, write_text

__all__ = [
    "StrPath",
    "acquire_lock",
    "atomic_write",
    "expand_path",
    "find_preset",
    "format_csv",
    "format_yaml",
    "match_unicode_form",
    "open_csv",
    "read_text",
    "read_yaml",
    "validate_keys",
    "write_json",
    "write_text",
]
