"""One spelling for each speaker, whatever the case and spacing."""

import re
from collections.abc import Iterable

import polars as pl

from .spelling import folded, most_frequent_spellings


def unify(speakers: pl.Series, known: Iterable[str] = ()) -> dict[str, str]:
    """The spellings to replace, each with a `known` one or else with the most frequent."""
    counts = dict(speakers.drop_nulls().value_counts(name="n").iter_rows())
    usual = most_frequent_spellings(counts | dict.fromkeys(known, len(speakers) + 1), _key)
    return {name: usual[name] for name in counts if usual[name] != name}


def _key(name: str) -> str:
    """The same for `Ann Lee`, `ann_lee` and `AnnLee`, but not for `1_23` and `12_3`."""
    spaced = re.sub(r"[\s_\u2010-\u2015-]+", " ", folded(name).replace("’", "'"))
    return re.sub(r"(?<!\d) | (?!\d)|(?<=\d)\.0$", "", spaced)  # pandas writes 17 as 17.0
