"""Normalize arguments that take one value or several."""

from typing import Any


def ensure_list(value: Any) -> list[Any]:
    """Convert a list or tuple to a list, and wrap any other value in one."""
    return list(value) if isinstance(value, list | tuple) else [value]
