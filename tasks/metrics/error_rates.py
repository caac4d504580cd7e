"""The metrics of what a CTC head wrote, by both versions of ML-SUPERB."""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Any

import numpy as np
import polars as pl
from rapidfuzz.distance import Levenshtein

from ..protocol.transcripts import Target, tag
from .classification import classification

NO_TAG = "(no tag)"
_UNSPACED = frozenset({"cmn", "jpn", "tha", "yue"})
_NUM_WORST = 15


def errors(target: Target, reference: str, hypothesis: str) -> tuple[int, int]:
    """The edits between two texts, and the reference's length."""
    wanted = target.units(reference)
    return Levenshtein.distance(wanted, target.units(hypothesis)), len(wanted)


def ctc_metrics(table: pl.DataFrame, target: Target, languages: Sequence[str]) -> dict[str, Any]:
    """Of one split's score table. With tags, clips in untrained languages are only counted."""
    metrics: dict[str, Any] = {"n": len(table), "out_of_set": 0}
    if target.has_tag:
        index = {name: position for position, name in enumerate(languages)}
        truth, predicted = (
            np.array([index.get(name, otherwise) for name in table[column]])
            for column, otherwise in (("language", -1), ("predicted", len(languages)))
        )
        metrics = classification(truth, predicted, [*languages, NO_TAG])
        table = table.filter(truth >= 0)
    metrics["too_long"] = int(table["too_long"].sum())
    if target.has_text:
        edits, length = (table["cer"] * table["cer_weight"]).sum(), table["cer_weight"].sum()
        metrics["cer"] = float(edits) / float(length) if length else None
        metrics |= {} if target.in_phones else by_language(table, target.has_tag)
    return metrics


def by_language(table: pl.DataFrame, has_tag: bool) -> dict[str, Any]:
    """Version 2's scores: means over each language's utterances, then over languages."""
    rates, hits = defaultdict(list), defaultdict(list)
    columns = table.select("language", "text", "hypothesis", "output")
    for language, text, hypothesis, output in columns.iter_rows():
        if reference := _plain(text, language):
            edits = Levenshtein.distance(reference, _plain(hypothesis, language))
            rates[language].append(edits / len(reference))
            hits[language].append(output.startswith(tag(language)))
    if not rates:
        return {}
    each = {name: {"cer": fmean(rates[name])} for name in sorted(rates)}
    worst_first = sorted((own["cer"] for own in each.values()), reverse=True)
    scores = {
        "language_cer": fmean(worst_first),
        "worst_15_cer": fmean(worst_first[:_NUM_WORST]) if len(each) >= _NUM_WORST else None,
        "cer_deviation": stdev(worst_first) if len(each) > 1 else None,
    }
    if has_tag:
        each = {name: own | {"accuracy": fmean(hits[name])} for name, own in each.items()}
        scores["language_accuracy"] = fmean(own["accuracy"] for own in each.values())
    return scores | {"by_language": each}


def _plain(text: str, language: str) -> str:
    text = "".join(text.split()) if language in _UNSPACED else text
    return "".join(c for c in text if not unicodedata.category(c).startswith("P")).upper().strip()
