"""Create and inspect directory trees."""

from pathlib import Path


def touch_files(root, *names):
    """Create empty files under `root`, with their directories."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def read_tree(root):
    """Return the content of each file under `root`, by relative path."""
    return {file.relative_to(root).as_posix(): file.read_bytes() for file in Path(root).rglob("*") if file.is_file()}


def list_relative_images(samples, root):
    """Return each image's path relative to `root`, and its class name."""
    return [
        (Path(path).relative_to(root).as_posix(), samples.classes[label])
        for path, label in zip(samples.paths, samples.labels, strict=True)
    ]
