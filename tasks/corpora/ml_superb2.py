"""ML-SUPERB 2.0: a Hugging Face dataset, with the label corrections of its recipe."""

from pathlib import Path

import polars as pl

from ... import UserError
from ..manifest.corpus import Listing
from . import hf_rows
from .common import make_listing

LAYOUT = "the splits train, dev and dev_dialect of espnet/ml_superb_hf"
# `datasets` calls a split `validation` when it has only the file name `dev` to go by.
_SPLITS = {"dev": "test", "validation": "test", "dev_dialect": "test_dialect"}
_CORRECTIONS = {"org_jpn": "jpn", "lga": "lug", "ory": "ori", "arb": "ara"}
_NORWEGIAN = ["nno", "nob", "nor"]
_COLUMNS = ("id", "language", "text")

fits = hf_rows.is_local_dataset


def read(source: Path | str, configs: list[str], files: Path) -> Listing:
    return from_rows(hf_rows.read_rows(source, configs, files), source)


def is_ml_superb2(rows: pl.DataFrame) -> bool:
    return set(_COLUMNS) <= set(rows.columns) and "dev_dialect" in rows[hf_rows.PART]


def from_rows(rows: pl.DataFrame, source: Path | str) -> Listing:
    if missing := [name for name in _COLUMNS if name not in rows.columns]:
        raise UserError(
            f"{source} has no '{missing[0]}' column, so it is not ML-SUPERB 2. "
            "Use `lidbench data prepare hf`."
        )
    part, clip = pl.col(hf_rows.PART), pl.col("id")
    is_dialect = part == "dev_dialect"
    # These clips are all labelled Hindi; their ids give the true language.
    from_id = pl.when(is_dialect).then(clip.str.extract(r"^ms_speech_(tam|tel|guj)_"))
    clips = rows.select(
        "id",
        path=hf_rows.AUDIO,
        language=from_id.fill_null(pl.col("language").str.strip_chars().replace(_CORRECTIONS)),
        split=part.replace(_SPLITS),
        source=clip.str.extract(r"^(.+?)_(?:org_)?[a-z]{3}_\d+$"),
        text=pl.col("text").str.replace(r"^\s*\[[^\]]*\]", ""),
        origin=hf_rows.ORIGIN,
    )
    dropped = pl.col("language").is_in(_NORWEGIAN) & (pl.col("split") != "test_dialect")
    kept = clips.remove(dropped)
    excluded = {"Norwegian utterances, which the protocol drops": len(clips) - len(kept)}
    return make_listing("ml-superb2", kept, source, official=True, excluded=excluded)
