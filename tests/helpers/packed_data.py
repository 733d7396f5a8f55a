"""Packed copies of image sets, written with tarfile and pyarrow."""

import io
import json
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from relood.data.decoding import read_content


def encode_tar(members, tar_format=tarfile.PAX_FORMAT):
    """`members` maps names to bytes, to a dict for an inner tar, or to (type, target) for a link."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tar_format) as archive:
        for name, content in members.items():
            header = tarfile.TarInfo(name)
            if isinstance(content, tuple):
                (header.type, header.linkname), content = content, b""
            elif isinstance(content, dict):
                content = encode_tar(content, tar_format)
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))
    return buffer.getvalue()


def write_tar(path, members, tar_format=tarfile.PAX_FORMAT):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encode_tar(members, tar_format))
    return path


def write_parquet(path, rows, names=None, columns=("image", "label"), row_group_size=4):
    """`rows` are (file name, bytes, label), stored as Hugging Face's `datasets` stores them."""
    images = [{"bytes": content, "path": name} for name, content, _ in rows]
    image_type = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
    table = pa.table({columns[0]: pa.array(images, image_type), columns[1]: [label for _, _, label in rows]})
    if names:
        features = {columns[0]: {"_type": "Image"}, columns[1]: {"names": names, "_type": "ClassLabel"}}
        table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, row_group_size=row_group_size)
    return path


def read_shuffled(directory):
    """Return the files of a directory tree by relative path, in a seeded random order."""
    files = sorted(file for file in directory.rglob("*") if file.is_file())
    np.random.default_rng(0).shuffle(files)
    return {file.relative_to(directory).as_posix(): file.read_bytes() for file in files}


def pack_directory(directory, output_directory, layout):
    """Return a packed copy of the class directories in `directory`."""
    images = [(*name.split("/"), content) for name, content in read_shuffled(directory).items()]
    classes = sorted({class_name for class_name, _, _ in images}, reverse=True)
    by_class = {
        f"{name}.tar": {file: content for class_name, file, content in images if class_name == name} for name in classes
    }
    if layout == "directories":
        return write_tar(
            output_directory / "all.tar",
            {f"./root/{class_name}/{file}": content for class_name, file, content in images},
        )
    if layout == "nested":
        return write_tar(output_directory / "all.tar", by_class)
    if layout == "class-tars":
        for name, members in by_class.items():
            write_tar(output_directory / name, members)
        return output_directory
    for index in range(3):
        part = images[index::3]
        if layout == "parquet":
            rows = [(file, content, classes.index(class_name)) for class_name, file, content in part]
            write_parquet(output_directory / f"part-{index:05d}-of-00003.parquet", rows, classes)
        else:
            members = {}
            for class_name, file, content in part:
                members[f"{class_name}_{file}"] = content
                members[f"{class_name}_{file.partition('.')[0]}.json"] = json.dumps({"label": class_name}).encode()
            write_tar(output_directory / f"part-{index:04d}.tar", members)
    return output_directory


def list_contents(samples):
    """Return each image's class name and bytes."""
    return [
        (samples.classes[label], bytes(read_content(path)))
        for path, label in zip(samples.paths, samples.labels, strict=True)
    ]


class ImageDataset:
    """A map-style Dataset of the images in class directories, with no file behind them."""

    def __init__(self, directory):
        files = sorted(directory.glob("*/*"))
        self.classes = sorted({file.parent.name for file in files}, reverse=True)
        self.images = [np.array(Image.open(file)) for file in files]
        self.labels = [self.classes.index(file.parent.name) for file in files]

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return Image.fromarray(self.images[index]), self.labels[index]
