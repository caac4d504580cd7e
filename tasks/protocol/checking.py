"""`data check`: what a corpus holds, and all that is wrong with its audio."""

from pathlib import Path
from typing import Any

import polars as pl

from ... import UserError
from ..audio.index import BAD_AUDIO, FIX_AUDIO, index_usable_audio
from ..corpora import open_corpora
from ..manifest.roles import Choices
from .audit import audit
from .facts import data_facts, split_facts, with_leaks
from .ledger import Ledger
from .splits import with_splits


def check_corpus(
    source: str, cache_dir: Path, skip_bad_audio: bool = False, columns: Choices | None = None
) -> dict[str, Any]:
    """The facts that a run would record, and `bad_audio`. Test sets and songs are welcome too."""
    corpus, ledger = (
        open_corpora([source], columns or {})[source],
        Ledger(cache_dir, skip_bad_audio),
    )
    ledger.enter(corpus)
    clips, bad = index_usable_audio(corpus.clips, cache_dir)
    listed = bad.select(pl.format("{}: {}", "origin", "fault")).to_series().to_list()
    if listed and not skip_bad_audio:
        hint = "To do without them, add --skip-bad-audio here and skip_bad_audio=true to a run."
        # Not `UserError.listing`, which stops after the first items.
        raise UserError("\n  ".join([f"{BAD_AUDIO}:", *listed]) + f"\n{FIX_AUDIO} {hint}")
    ledger.count_bad(clips, bad)
    clips = ledger.note_damage(clips)

    trainable = clips.filter(pl.col("split").fill_null("train") == "train")
    if trainable["language"].n_unique() > 1:
        clips = with_splits(clips, ledger)
    else:
        clips = clips.with_columns(pl.col("split").fill_null("test"))
        ledger.notes.append(
            "With fewer than two languages in train, this cannot be data= for language ID. "
            "Its test clips can be scored with test_sets.NAME=."
        )
    if corpus.official:
        ledger.official_splits.update(clips["split"].unique())
    languages = sorted(clips.filter(split="train")["language"].unique())
    findings = audit(clips, ledger)
    splits = with_leaks(split_facts(clips.with_columns(_domain=pl.lit("speech"))), findings)
    facts = data_facts(clips, languages, splits, ledger)
    return facts | {"audit": findings, "bad_audio": listed}
