"""Corpora in their publishers' layouts, read into the form of a manifest."""

from pathlib import Path

from ... import UserError
from ..manifest import Corpus, read_manifest

_MANIFESTS = tuple(f"manifest.{suffix}" for suffix in ("csv", "tsv", "jsonl", "parquet"))


def open_corpus(source: str) -> Corpus:
    """Read what `data=` names."""
    path = Path(source).expanduser()
    if path.is_file():
        return read_manifest(path)
    if not path.is_dir():
        raise UserError(f"There is no file or folder {source}. Check the path.")
    found = [path / name for name in _MANIFESTS if (path / name).is_file()]
    if len(found) != 1:
        raise UserError(f"{source} does not hold exactly one manifest. Name the file to use.")
    return read_manifest(found[0])
