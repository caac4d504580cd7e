"""The protocol of the lyrics tasks: whole songs with their annotations."""

from collections.abc import Mapping

import polars as pl

from ... import UserError
from ..definitions import TASKS
from ..lyrics.songs import annotation_keys
from ..manifest.corpus import Corpus
from .facts import data_facts, one_split_facts, split_facts
from .ledger import Ledger
from .task_data import DataSpec, TaskData
from .windows import Windows


def prepare_songs(corpora: Mapping[str, Corpus], spec: DataSpec, ledger: Ledger) -> TaskData:
    """A lyrics task trains nothing, so a corpus without splits is all test."""
    corpus = corpora[spec.data]
    ledger.enter(corpus)
    needed = TASKS[spec.task].annotations
    songs = corpus.clips.with_columns(pl.col("split").fill_null("test"))
    songs = ledger.keep(songs, pl.col("split") != "train", "train songs, as nothing is trained")
    for name in needed:
        is_given = pl.col(name).is_not_null() if name in songs.columns else pl.lit(False)
        songs = ledger.keep(songs, is_given, f"songs without {name}")
    if songs.is_empty():
        raise UserError(
            f"{spec.data} has no dev or test row with {' and '.join(needed)}. "
            "Give each song such a column, holding a file's path."
        )
    songs = songs.with_columns(annotation=annotation_keys(songs, needed), _domain=pl.lit("singing"))
    songs = ledger.with_audio(songs)
    no_train = one_split_facts(songs.clear(), set(), "annotation") | {"domain": "singing"}
    splits = {"train": no_train} | split_facts(songs, "annotation")
    songs = songs.drop("_domain", "vocals", strict=False)
    languages = sorted(set(songs["language"]))
    facts = data_facts(songs, languages, splits, ledger) | {"audit": {}}
    return TaskData(Windows.covering(songs, spec.eval_seconds), languages, facts)
