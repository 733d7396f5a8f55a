"""Indexing packed data of ImageNet's size. Run as a script, it measures one source in a fresh process."""

import json
import os
import subprocess
import sys
import tarfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from relood.data.decoding import read_content
from relood.data.sources import load_image_list

CLASS_COUNT, IMAGES_PER_CLASS, SHARD_COUNT = 1000, 1280, 1024
READ_COUNT = 200_000
# Indexing reads no image, so a short payload does. The files are in the page cache: this times the CPU, not a disk.
PAYLOAD = b"\xff\xd8" * 100
END_MARKER = bytes(2 * tarfile.BLOCKSIZE)


def benchmark_indexing(data_directory: Path, work_directory: Path) -> Iterator[str]:
    """1.28 million images, as ImageNet's tar of class tars and as WebDataset shards."""
    writers: dict[str, Callable[[Path], None]] = {"class tars": _write_class_tars, "WebDataset": _write_webdataset}
    for name, write in writers.items():
        (directory := work_directory / name).mkdir()
        write(directory)
        cold, warm = _run_measurement(directory), _run_measurement(directory)
        yield (
            f"{f'index, {name}':46}{cold['seconds']:.1f} s once ({cold['cpu_seconds']:.1f} s of CPU), "
            f"{warm['seconds']:.2f} s again, {warm['read_microseconds']:.1f} µs a read, "
            f"{warm['worker_megabytes']:.0f} MB in a worker ({warm['private_megabytes']:.0f} MB not shared)"
        )
        for file in directory.iterdir():
            file.unlink()


def _encode_member(name: str, content: bytes) -> bytes:
    header = tarfile.TarInfo(name)
    header.size = len(content)
    return header.tobuf(tarfile.USTAR_FORMAT) + content + bytes(-len(content) % tarfile.BLOCKSIZE)


def _write_class_tars(directory: Path) -> None:
    rng = np.random.default_rng(0)
    with (directory / "ILSVRC2012_img_train.tar").open("wb") as file:
        for label in range(CLASS_COUNT):
            names = (f"n{label:08d}_{index}.JPEG" for index in rng.choice(50_000, IMAGES_PER_CLASS, replace=False))
            inner = b"".join(_encode_member(name, PAYLOAD) for name in names) + END_MARKER
            file.write(_encode_member(f"n{label:08d}.tar", inner))
        file.write(END_MARKER)


def _write_webdataset(directory: Path) -> None:
    """As timm's: shuffled, with a .cls and a .json member for each image."""
    order = np.random.default_rng(0).permutation(CLASS_COUNT * IMAGES_PER_CLASS)
    for index, images in enumerate(np.array_split(order, SHARD_COUNT)):
        with (directory / f"imagenet1k-train-{index:04d}.tar").open("wb") as file:
            for image in images.tolist():
                _write_sample(file, *divmod(image, IMAGES_PER_CLASS))
            file.write(END_MARKER)


def _write_sample(file: BinaryIO, label: int, index: int) -> None:
    key = f"n{label:08d}_{index}"
    record = json.dumps({"label": label, "width": 500, "height": 375, "filename": f"{key}.JPEG"})
    for suffix, content in (("cls", b"%d" % label), ("jpg", PAYLOAD), ("json", record.encode())):
        file.write(_encode_member(f"{key}.{suffix}", content))


def _run_measurement(source: Path) -> dict[str, float]:
    return json.loads(
        subprocess.run([sys.executable, "-P", __file__, source], stdout=subprocess.PIPE, check=True).stdout
    )


def _get_megabytes(field: str) -> float:
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:")) * 1024 / 1e6


def _print_measurement(source: str) -> None:
    """Load the source, and read random images in a forked worker."""
    indices = np.random.default_rng(0).integers(CLASS_COUNT * IMAGES_PER_CLASS, size=READ_COUNT)
    initial_megabytes, start, cpu_start = _get_megabytes("Anonymous"), time.perf_counter(), time.process_time()
    samples = load_image_list(source)
    measurements = {"seconds": time.perf_counter() - start, "cpu_seconds": time.process_time() - cpu_start}
    assert (len(samples), len(samples.classes)) == (CLASS_COUNT * IMAGES_PER_CLASS, CLASS_COUNT)
    if os.fork():
        sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
    cpu_start = time.process_time()
    for index in indices:
        assert read_content(samples.paths[index]) == PAYLOAD
    measurements["read_microseconds"] = (time.process_time() - cpu_start) / READ_COUNT * 1e6
    measurements["worker_megabytes"] = _get_megabytes("Anonymous") - initial_megabytes
    measurements["private_megabytes"] = _get_megabytes("Private_Dirty")
    print(json.dumps(measurements))


if __name__ == "__main__":
    _print_measurement(sys.argv[1])
