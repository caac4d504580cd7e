"""WebDataset shards, one or a folder of them. Their rows are read as a Hugging Face dataset's."""

from pathlib import Path

from ..manifest.corpus import Listing
from . import hf, shards

LAYOUT = "tar files in which a.wav lies beside a.json, a.language or the like"


def fits(path: Path) -> bool:
    return any(map(shards.is_shard, shards.shard_files(path)[:3]))


def read(path: Path, files: Path) -> Listing:
    return hf.read(path, [], files)
