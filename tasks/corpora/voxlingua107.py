"""VoxLingua107: YouTube speech, in a folder per language. Its `dev` is the evaluation set."""

import re
from pathlib import Path

import polars as pl

from ..manifest.corpus import Listing
from .common import files_under, make_listing, subfolders

LAYOUT = "<language>/<video id>__U__S0---<start>-<end>.wav, and the same under dev/"
_CLIP_NAME = r"^([A-Za-z0-9_-]{11})__\w+---[\d.]+-[\d.]+\.\w+$"


def fits(folder: Path) -> bool:
    first_clips = (next(files_under(language), "") for language, _ in _language_folders(folder))
    return any(re.match(_CLIP_NAME, Path(clip).name) for clip in first_clips)


def read(folder: Path, files: Path) -> Listing:
    clips = pl.concat(
        pl.DataFrame({"path": sorted(files_under(language))}, {"path": pl.String}).with_columns(
            language=pl.lit(language.name), split=pl.lit(split)
        )
        for language, split in _language_folders(folder)
    )
    name = pl.col("path").str.extract(r"([^/]*)$")
    clips = clips.with_columns(
        id=pl.format("{}/{}", "language", name.str.replace(r"\.\w+$", "")),
        # The name's speaker cluster is automatic and holds within one video only.
        speaker=name.str.extract(_CLIP_NAME),
        origin=pl.col("path").str.strip_prefix(f"{folder}/"),
    )
    named = clips.filter(pl.col("speaker").is_not_null())
    official = "test" in named["split"]
    stem = pl.col("id").str.extract(r"([^/]*)$")
    in_dev = stem.is_in(stem.filter(pl.col("split") == "test").implode())
    kept = named.remove(in_dev & (pl.col("split") == "train"))
    excluded = {
        "audio files not named like VoxLingua107's": len(clips) - len(named),
        "training files that are also in dev": len(named) - len(kept),
    }
    table = kept if official else kept.drop("split")
    return make_listing("voxlingua107", table, folder, official, excluded)


def _language_folders(root: Path) -> list[tuple[Path, str]]:
    found = []
    for folder in subfolders(root):
        if split := {"train": "train", "dev": "test"}.get(folder.name):
            found += [(language, split) for language in subfolders(folder)]
        elif re.fullmatch(r"[a-z]{2,3}", folder.name):
            found.append((folder, "test" if root.name == "dev" else "train"))
    return found
