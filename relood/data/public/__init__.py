"""The built-in benchmarks, and the public datasets that they read."""

from relood.data.public.imagenet import find_imagenet_split
from relood.data.public.registry import BENCHMARKS, check, open_benchmark, prepare
from relood.data.public.resources import ResourceStatus

__all__ = ["BENCHMARKS", "ResourceStatus", "check", "find_imagenet_split", "open_benchmark", "prepare"]
