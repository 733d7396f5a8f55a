"""Parsers that read enough of a file to identify it. Each raises ValueError for a file of another format."""

import csv
import json
import os
from collections.abc import Iterator
from html.parser import HTMLParser
from pathlib import Path
from typing import Any, BinaryIO

MAX_CSV_HEADER_BYTES = 1 << 16
MAX_HTML_HEAD_BYTES = 1 << 12
MAX_JSON_BYTES = 128 << 20

# A safetensors file starts with the size of its JSON header, as a little-endian integer of this many bytes.
_SAFETENSORS_SIZE_BYTES = 8

# Field numbers in onnx.proto: ModelProto.metadata_props and StringStringEntryProto.key.
_ONNX_METADATA_FIELD = 14
_ONNX_KEY_FIELD = 1
_MAX_ONNX_KEY_BYTES = 256
# The protobuf wire types that those two messages use.
_VARINT, _LENGTH_DELIMITED = 0, 2
_MAX_VARINT_BYTES = 10
_MAX_PROTOBUF_FIELDS = 1000


def read_csv_header(path: Path) -> tuple[list[str], bool]:
    """Return the column names, and whether their line ends in LF alone."""
    with path.open("rb") as file:
        line = file.readline(MAX_CSV_HEADER_BYTES).decode()
    try:
        columns = next(csv.reader([line]), [])
    except csv.Error as error:
        raise ValueError("not a CSV header") from error
    return columns, line.endswith("\n") and not line.endswith("\r\n")


def read_json_object(path: Path) -> dict[str, Any]:
    """Return the content of a JSON file that starts with `{` and has at most `MAX_JSON_BYTES`."""
    with path.open("rb") as file:
        return _read_json_object(file, os.fstat(file.fileno()).st_size)


def read_safetensors_metadata(path: Path) -> dict[str, str]:
    """Return the metadata in a safetensors header. Unlike `safe_open`, this also identifies a truncated file."""
    with path.open("rb") as file:
        header_size = int.from_bytes(file.read(_SAFETENSORS_SIZE_BYTES), "little")
        return _read_json_object(file, header_size).get("__metadata__", {})


def _read_json_object(file: BinaryIO, size: int) -> dict[str, Any]:
    if not 0 < size <= MAX_JSON_BYTES or file.read(1) != b"{":
        raise ValueError("not a JSON object within the size limit")
    try:
        return json.loads(b"{" + file.read(size - 1))
    except RecursionError as error:
        raise ValueError("JSON is nested too deeply") from error


def read_zip_member_names(path: Path) -> list[str]:
    """Return the member names in a zip file's central directory, in storage order."""
    from zipfile import BadZipFile, ZipFile

    try:
        with ZipFile(path) as archive:
            return archive.namelist()
    except (BadZipFile, NotImplementedError) as error:
        raise ValueError("not a zip file") from error


def read_html_title(path: Path) -> str:
    """Return the title of a page that starts with `<!doctype html>`. A browser saves that in upper case."""
    with path.open("rb") as file:
        head = file.read(MAX_HTML_HEAD_BYTES).decode(errors="replace")
    if not head.startswith("<!doctype html>"):
        raise ValueError("no doctype")
    parser = _TitleParser()
    parser.feed(head)
    return parser.title


class _TitleParser(HTMLParser):
    """Collects the text of the first title element. An inline SVG may have more."""

    title = ""

    def handle_data(self, data: str) -> None:
        if self.lasttag == "title" and not self.title:
            self.title = data


def read_onnx_metadata_keys(path: Path) -> list[str]:
    """Return the keys of an ONNX model's metadata.

    This seeks past the graph. The `onnx` package is an optional dependency, and would load up to 2 GB of weights.
    """
    keys = []
    with path.open("rb") as file:
        for field, entry_end in _iterate_protobuf_fields(file, os.fstat(file.fileno()).st_size):
            if field != _ONNX_METADATA_FIELD:
                continue
            for entry_field, key_end in _iterate_protobuf_fields(file, entry_end):
                if entry_field == _ONNX_KEY_FIELD:
                    keys.append(file.read(min(key_end - file.tell(), _MAX_ONNX_KEY_BYTES)).decode())
    return keys


def _iterate_protobuf_fields(file: BinaryIO, message_end: int) -> Iterator[tuple[int, int]]:
    """Yield the number and end offset of each length-delimited field, with `file` positioned at its content."""
    for _ in range(_MAX_PROTOBUF_FIELDS):
        if file.tell() == message_end:
            return
        field, wire_type = divmod(_read_varint(file), 8)
        value = _read_varint(file)
        if wire_type == _VARINT:
            continue
        field_end = file.tell() + value
        if wire_type != _LENGTH_DELIMITED or field_end > message_end:
            raise ValueError("invalid protobuf field")
        yield field, field_end
        file.seek(field_end)
    raise ValueError("too many protobuf fields")


def _read_varint(file: BinaryIO) -> int:
    value = 0
    for index in range(_MAX_VARINT_BYTES):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 0x7F) << (7 * index)
        if byte[0] < 0x80:
            return value
    raise ValueError("invalid protobuf varint")
