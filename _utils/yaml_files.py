"""The one reader of users' YAML files. It drops nothing, and a small file stays small."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import yaml

from .. import UserError
from .files import read_text, stamp

MAX_BYTES = 1_000_000
MAX_VALUES = 50_000
MAX_DEPTH = 20
_TAG = "tag:yaml.org,2002:"
_KNOWN_TAGS = {
    _TAG + name
    for name in ("map", "seq", "str", "int", "float", "bool", "null", "timestamp", "value")
}


def read_yaml(path: Path, spelled: Callable[[str], str], typed: bool = False) -> Any:
    """Unless `typed`, every value is text, so that `no` and `007` mean what they say.

    Two keys are one if `spelled` gives the same for their dotted paths, such as `train.lr`.
    """
    if (stamp(path) or [0])[0] > MAX_BYTES:
        raise _too_large(path)
    try:
        return _Reader(path, spelled, typed).document()
    except RecursionError:
        raise _too_large(path) from None
    except (yaml.YAMLError, ValueError, LookupError) as error:
        raise UserError(f"{path} is not valid YAML: {error}") from error


def _too_large(path: Path) -> UserError:
    return UserError(
        f"{path} is too large. With its aliases written out, a YAML file may have {MAX_BYTES:,} "
        f"bytes, {MAX_VALUES:,} values and {MAX_DEPTH} levels. Shorten it, or split it up."
    )


class _Reader(yaml.SafeLoader):
    def __init__(self, path: Path, spelled: Callable[[str], str], typed: bool) -> None:
        super().__init__(read_text(path))
        self._path, self._spelled, self._typed = path, spelled, typed
        self._num_parsed = self._num_values = self._num_bytes = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._num_parsed += 1
        if self._num_parsed > MAX_VALUES:
            raise _too_large(self._path)
        return super().compose_node(parent, index)

    def document(self) -> Any:
        found: Any = None
        while self.check_node():
            node: Any = self.get_node()
            if found and node.value:
                raise self._fault(node, "starts a second document. Remove the '---' above it")
            found = node if node.value else found
        return found and self._build(found, "", {}, 1)

    def _build(self, node: yaml.Node, prefix: str, seen: dict[str, yaml.Node], depth: int) -> Any:
        self._visit(node, depth)
        if isinstance(node, yaml.ScalarNode):
            return self.construct_object(node) if self._typed else node.value
        if isinstance(node, yaml.SequenceNode):
            return [self._build(item, prefix, {}, depth + 1) for item in node.value]
        mapping = {}
        for key, value in self._pairs(node, prefix, depth):
            name = self._spelled(prefix + key.value)
            if name in seen:
                raise self._twice(name, seen[name], key)
            seen[name] = key
            built = self._build(value, f"{name}.", seen, depth + 1)
            mapping[self._build(key, "", {}, depth)] = built
        return mapping

    def _pairs(self, node: yaml.Node, prefix: str, depth: int) -> Iterator[tuple[Any, Any]]:
        """A mapping's own pairs, then those of `<<` that neither it nor an earlier one has."""
        own, merges = [], []
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self._fault(key, "has a key that is not text. Put it in quotes")
            (merges if key.tag == f"{_TAG}merge" else own).append((key, value))
        yield from own
        if merges[1:]:
            raise self._twice("<<", merges[0][0], merges[1][0])
        given = {self._spelled(prefix + key.value) for key, _ in own}
        for _, merged in merges:
            for source in merged.value if isinstance(merged, yaml.SequenceNode) else [merged]:
                self._visit(source, depth + 1)
                if not isinstance(source, yaml.MappingNode):
                    raise self._fault(source, "is merged with '<<'. Make it a mapping")
                earlier = set(given)
                for key, value in self._pairs(source, prefix, depth + 1):
                    self._visit(key, depth)
                    given.add(name := self._spelled(prefix + key.value))
                    if name not in earlier:
                        yield key, value

    def _visit(self, node: yaml.Node, depth: int) -> None:
        """A node counts each time that an alias leads to it."""
        self._num_values += 1
        self._num_bytes += len(node.value)
        if depth > MAX_DEPTH or self._num_values > MAX_VALUES or self._num_bytes > MAX_BYTES:
            raise _too_large(self._path)
        if node.tag not in _KNOWN_TAGS:
            raise self._fault(node, f"has the tag {node.tag}. Write the value itself")

    def _fault(self, node: yaml.Node, text: str) -> UserError:
        return UserError(f"{self._path} line {node.start_mark.line + 1} {text}.")

    def _twice(self, name: str, *keys: yaml.Node) -> UserError:
        first, second = sorted(key.start_mark.line + 1 for key in keys)
        return UserError(
            f"{self._path} gives '{name}' twice, on line {first} and line {second}. "
            "Join the two, or delete one."
        )

    def _switch(self, node: yaml.ScalarNode) -> bool | str:
        text: str = node.value
        return {"true": True, "false": False}.get(text.lower(), text)

    def _whole_number(self, node: yaml.ScalarNode) -> int | str:
        text: str = node.value
        return text if ":" in text else int(text, 0 if re.search("[bx]", text) else 10)


# As in YAML 1.2: `no` and `1:30` are text, `010` is ten, and `1e-5` is a number.
_Reader.add_constructor(f"{_TAG}bool", _Reader._switch)
_Reader.add_constructor(f"{_TAG}int", _Reader._whole_number)
_Reader.add_implicit_resolver(
    f"{_TAG}float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)
