"""Render self-contained HTML pages from the Jinja templates, with embedded thumbnails."""

import base64
import io
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path, PurePath
from typing import Any

import jinja2

import relood
from relood.data.decoding import UnreadableImageError, read_image
from relood.data.readers.embeddings import is_embedding
from relood.files import write_text
from relood.files.outputs import FileType


def render_template(
    name: str,
    context: Mapping[str, Any],
    filters: Mapping[str, Callable[..., Any]] | None = None,
    tests: Mapping[str, Callable[..., bool]] | None = None,
) -> str:
    """Render a file of `relood/templates`. Values are HTML-escaped, and an undefined variable is an error.

    Args:
        name: The template's file name.
        context: The template's variables. `version` is always defined.
        filters: Jinja filters in addition to `thumbnail`, `short_name` and `thousands`.
        tests: Jinja tests in addition to the built-in ones.
    """
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("relood"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {
        "thumbnail": cache(create_thumbnail_uri),  # cached for one page only, since files can change
        "short_name": shorten_path,
        "thousands": "{:,}".format,
    }
    environment.filters.update(filters or {})
    environment.tests.update(tests or {})
    return environment.get_template(name).render({"version": relood.__version__, **context})


def write_page(path: Path, command: str, **context: Any) -> None:
    """Render `<command>.html.jinja`, which extends `base.html.jinja`, to an already validated output `path`."""
    write_text(path, render_template(f"{command}.html.jinja", {"command": command, **context}))


def create_page_file_type(command: str) -> FileType:
    """Return the `FileType` that identifies a page of `relood <command>` by its title."""
    return FileType.from_html_title(f"a previous page of `relood {command}`", f"relood {command}")


def create_thumbnail_uri(path: str, max_size: int = 128, quality: int = 75) -> str | None:
    """Return a JPEG `data:` URI of at most `max_size` pixels a side, or None if `path` is not a readable image."""
    try:
        image, _ = read_image(path, max_size)
    except UnreadableImageError:
        return None
    image.thumbnail((max_size, max_size))
    image.info = {}  # Pillow would copy the source's JPEG comment
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=quality, optimize=True)
    return to_data_uri(buffer.getvalue(), "jpeg")


def to_data_uri(content: bytes, subtype: str) -> str:
    """Encode `content` as a base64 `data:` URI of the media type `image/<subtype>`."""
    return f"data:image/{subtype};base64,{base64.b64encode(content).decode()}"


def shorten_path(path: str) -> str:
    """Return the file name and its parent directory, so that a shared page does not reveal the full path."""
    parts = PurePath(path).relative_to(PurePath(path).anchor).parts
    part_count = 1 if is_embedding(path) else 2
    return "/".join(parts[-part_count:])
