"""Finding what the modules of one of our packages declare, so that adding a file is enough."""

import importlib
import pkgutil
from collections.abc import Iterator
from typing import TypeVar

Item = TypeVar("Item")


def declared_in(package: str, kind: type[Item]) -> Iterator[Item]:
    """Every global of the given type, also within a list, in the order of the files' names."""
    for found in pkgutil.iter_modules(importlib.import_module(package).__path__, f"{package}."):
        for value in vars(importlib.import_module(found.name)).values():
            items = value if isinstance(value, list) else [value]
            yield from (item for item in items if isinstance(item, kind))
