"""The registry of sources that exist only in memory: Datasets, `(paths, labels)` and arrays of embeddings.

Each has a name that is derived from its content. While the source is referenced, that name is valid wherever a path
is, and `NAME#3` is the path of its item 3.
"""

from typing import Any, Protocol
from weakref import WeakValueDictionary

in_memory_sources: WeakValueDictionary[str, Any] = WeakValueDictionary()


class _Named(Protocol):
    @property
    def name(self) -> str: ...


def register_source[SourceT: _Named](source: SourceT) -> SourceT:
    """Register `source` and return it, or return the live source of the same name.

    Existing `PackedPaths` keep only that one alive, so it must stay the registered one.
    """
    registered = in_memory_sources.setdefault(source.name, source)
    vars(registered).update(vars(source))  # the caller may have modified the data that the previous one refers to
    return registered
