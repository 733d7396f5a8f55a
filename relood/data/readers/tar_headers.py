"""Scan ustar, GNU and PAX headers, several times faster than `tarfile` and with no object per member."""

import os
import zlib
from collections.abc import Iterator
from typing import BinaryIO

from relood.errors import UserError

_BLOCK_SIZE = 512
_END_MARKER = bytes(_BLOCK_SIZE)
# Writers pad to a whole record, 10 kB by default. Far more zeros are the unwritten part of a preallocated download.
_MAX_PADDING_BYTES = 4 << 20
_MAX_EXTENSION_BYTES = 16 << 20
_ADLER_MODULUS = 65521
# gzip, bzip2, xz, Zstandard, LZ4 and zip.
_COMPRESSION_MAGIC = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"\x04\x22\x4d\x18", b"PK\x03\x04")

# The fields of a header.
_NAME = slice(0, 100)
_SIZE = slice(124, 136)
_CHECKSUM = slice(148, 156)
_TYPE_FLAG = 156
_LINK_NAME = slice(157, 257)
_MAGIC = slice(257, 263)
_NAME_PREFIX = slice(345, 500)
# The checksum is computed as if its own field were spaces.
_BLANK_CHECKSUM_SUM = 8 * ord(" ")
# The first byte of a size in GNU's base-256 encoding, which is used for 8 GB or more.
_BASE_256_MARKER = 0x80

# The values of the type flag.
_FILE_TYPES = b"0\x007"
_TYPES_WITHOUT_DATA = b"123456"
_EXTENSION_TYPES = b"xXgLK"
_HARD_LINK = ord("1")
_SYMBOLIC_LINK = ord("2")
_DIRECTORY = ord("5")
_LONG_NAME = ord("L")
_LONG_LINK = ord("K")
_GLOBAL_HEADER = ord("g")

type TarEntry = tuple[str, int, int, str | None]
"""A member's name, data offset, data size and link target. The size is -1 unless it is a regular file."""


def build_compression_error(path: object) -> UserError:
    return UserError(
        f"{path} is compressed, so its images have no random access; decompress it to a plain .tar file "
        "(for example with gunzip), or extract it."
    )


def scan_tar(stream: BinaryIO, start: int, end: int, description: str) -> Iterator[TarEntry]:
    """Yield the members, except directories, of the archive in bytes `start` to `end` of `stream`.

    Link targets are relative to the archive's root. Errors refer to the archive as `description`.
    """
    position = start
    is_terminated = False
    overrides: dict[bytes, bytes] = {}
    while position < end:
        stream.seek(position)
        header = stream.read(_BLOCK_SIZE)
        if header == _END_MARKER:
            padding = stream.read(min(end - position - _BLOCK_SIZE, _MAX_PADDING_BYTES))
            zero_count = len(padding) - len(padding.lstrip(b"\0"))
            is_terminated = zero_count < _MAX_PADDING_BYTES
            if zero_count == len(padding):
                break
            # Another archive is concatenated to this one.
            position += _BLOCK_SIZE + zero_count // _BLOCK_SIZE * _BLOCK_SIZE
            continue
        is_terminated = False
        try:
            size = _parse_size(header)
            type_flag = header[_TYPE_FLAG]
            offset = position + _BLOCK_SIZE
            if type_flag in _EXTENSION_TYPES:
                position = offset + size + -size % _BLOCK_SIZE  # data is padded to whole blocks
                if position <= end:
                    overrides |= _parse_extension(type_flag, stream.read(min(size, _MAX_EXTENSION_BYTES)))
                continue
            if b"size" in overrides and (size := int(overrides[b"size"])) < 0:
                raise ValueError("negative size")
        except ValueError:
            if position == start and header.startswith(_COMPRESSION_MAGIC):
                raise build_compression_error(description) from None
            if len(header) < _BLOCK_SIZE:
                break
            problem = "is not a tar file" if position == start else f"has a damaged header at byte {position:,}"
            raise UserError(f"{description} {problem}; download or copy it again.") from None
        position = offset if type_flag in _TYPES_WITHOUT_DATA else offset + size + -size % _BLOCK_SIZE
        if position > end:
            break
        name = os.fsdecode(overrides.get(b"path") or _parse_name(header))
        if type_flag in _FILE_TYPES and b"GNU.sparse.major" not in overrides:
            if not name.endswith("/"):
                yield name, offset, size, None
        elif type_flag in (_HARD_LINK, _SYMBOLIC_LINK):
            target = os.fsdecode(overrides.get(b"linkpath") or header[_LINK_NAME].partition(b"\0")[0])
            yield name, offset, -1, target if type_flag == _HARD_LINK else f"{name.rpartition('/')[0]}/{target}"
        elif type_flag != _DIRECTORY:
            yield name, offset, -1, None
        overrides = {}
    if not is_terminated:
        raise UserError(f"{description} is truncated: it has no end-of-archive marker; download or copy it again.")


def _parse_size(header: bytes) -> int:
    """Return the size field, or raise ValueError if the header's checksum is wrong."""
    # The low half of Adler-32 is 1 plus the byte sum, which `sum` takes ten times as long to compute.
    byte_sum = (zlib.adler32(header) & 0xFFFF) - 1 - sum(header[_CHECKSUM]) + _BLANK_CHECKSUM_SUM
    if len(header) < _BLOCK_SIZE or (byte_sum - int(header[_CHECKSUM].strip(b" \0"), 8)) % _ADLER_MODULUS:
        raise ValueError("wrong checksum")
    size_field = header[_SIZE]
    if size_field[0] == _BASE_256_MARKER:
        return int.from_bytes(size_field[1:])
    if (size := int(size_field.strip(b" \0") or b"0", 8)) < 0:
        raise ValueError("negative size")
    return size


def _parse_name(header: bytes) -> bytes:
    name = header[_NAME].partition(b"\0")[0]
    if header[_NAME_PREFIX.start] and header[_MAGIC] == b"ustar\0":
        return header[_NAME_PREFIX].partition(b"\0")[0] + b"/" + name
    return name


def _parse_extension(type_flag: int, content: bytes) -> dict[bytes, bytes]:
    """Return the fields that a GNU or PAX extension header sets for the next member."""
    if type_flag in (_LONG_NAME, _LONG_LINK):
        return {b"path" if type_flag == _LONG_NAME else b"linkpath": content.partition(b"\0")[0]}
    fields = {}
    start = 0
    # Each PAX record is "LENGTH KEY=VALUE\n".
    while type_flag != _GLOBAL_HEADER and start < len(content) and content[start]:
        separator = content.index(b" ", start)
        end = start + int(content[start:separator])
        if end <= separator:
            raise ValueError("wrong record length")
        key, _, value = content[separator + 1 : end - 1].partition(b"=")
        fields[key] = value
        start = end
    return fields
