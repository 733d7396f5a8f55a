"""Content digests, which identify exact duplicates of an image file."""

import hashlib
import zlib

import numpy as np


def compute_content_digest(content: bytes) -> int:
    """Return a signed 64-bit hash of `content`."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True)


def compute_legacy_digest(content: bytes) -> int:
    """Return the size and the CRC-32 of `content`, which fingerprints and augmentation seeds depend on.

    Among images of one size it has only 32 bits, so it collides in a set as large as CIFAR.
    """
    return compute_size_digest(len(content)) | zlib.crc32(content)


def compute_size_digest[Size: (int, np.ndarray)](size: Size) -> Size:
    """Return the upper half of a legacy digest, which needs only the file's `size` in bytes."""
    return (size & 0x7FFFFFFF) << 32
