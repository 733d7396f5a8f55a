"""The header scanner, against what tarfile writes."""

import io
import os
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from relood.data.readers.tar_headers import scan_tar
from relood.errors import UserError
from tests.helpers.packed_data import encode_tar

MEMBERS = {"a/1.jpg": b"x" * 700, "a/2.jpg": b"y" * 512, "b/1.jpg": b"z"}
NAMES = st.lists(st.text("ab é#=字", min_size=1, max_size=60), min_size=1, max_size=4).map("/".join)


def scan_bytes(content):
    entries = scan_tar(io.BytesIO(content), 0, len(content), "shard.tar")
    return {name: content[offset : offset + size] for name, offset, size, _ in entries}


@given(
    st.dictionaries(NAMES, st.binary(max_size=1100), max_size=5),
    st.sampled_from([tarfile.PAX_FORMAT, tarfile.GNU_FORMAT]),
)
def test_scan_tar_finds_members_written_by_tarfile(members, tar_format):
    assert scan_bytes(encode_tar(members, tar_format)) == members


def test_scan_tar_joins_ustar_prefix():
    members = {f"{'d' * 90}/{'f' * 90}.jpg": b"x"}
    assert scan_bytes(encode_tar(members, tarfile.USTAR_FORMAT)) == members


@pytest.mark.parametrize("tar_format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_scan_tar_reads_sizes_over_8_gb(tmp_path, tar_format):
    header = tarfile.TarInfo("large.bin")
    header.size = 9 << 30
    with (tmp_path / "sparse.tar").open("w+b") as file:
        file.write(header.tobuf(tar_format))
        file.seek(header.size, os.SEEK_CUR)
        file.write(encode_tar({"after.jpg": b"x"}))
        entries = scan_tar(file, 0, file.tell(), "sparse.tar")
        assert [(name, size) for name, _, size, _ in entries] == [("large.bin", 9 << 30), ("after.jpg", 1)]


def test_scan_tar_continues_into_concatenated_archive():
    assert scan_bytes(encode_tar(MEMBERS) + encode_tar({"c/1.jpg": b"w"})) == MEMBERS | {"c/1.jpg": b"w"}


def test_scan_tar_rejects_every_truncation():
    content = encode_tar(MEMBERS | {f"{'é' * 80}.jpg": b"w"})
    marker_end = len(content.rstrip(b"\0")) // 512 * 512 + 1024
    for length in range(0, marker_end, 64):
        with pytest.raises(UserError, match=r"shard\.tar is truncated.*again"):
            scan_bytes(content[:length])
