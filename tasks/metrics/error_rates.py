"""The metrics of what a CTC head wrote, by both versions of ML-SUPERB."""

import unicodedata
from collections import defaultdict
from collections.abc import Callable
from statistics import fmean, stdev
from typing import Any

import polars as pl
from rapidfuzz.distance import Levenshtein

from ..protocol.transcripts import Target, tag
from .metric import Direction, Metric, column_mean
from .scores import Scores

_UNSPACED = frozenset({"cmn", "jpn", "tha", "yue"})
_NUM_WORST = 15


def errors(target: Target, reference: str, output: str) -> tuple[int, int]:
    """The edits between a text and what a head wrote, tags and all, and the right length."""
    wanted = target.units(f"{tag('')} {reference}" if target.has_tag else reference)
    return Levenshtein.distance(wanted, target.units(output)), len(wanted)


def error_columns(
    target: Target, references: pl.Series, outputs: pl.Series
) -> dict[str, pl.Series]:
    pairs = zip(references, outputs, strict=True)
    edits, lengths = map(pl.Series, zip(*(errors(target, *pair) for pair in pairs), strict=True))
    return {"cer": edits / lengths, "cer_weight": lengths}


def details(scores: Scores) -> dict[str, Any]:
    if not scores.has("too_long"):
        return {}
    found = {"out_of_set": len(scores.out_of_set), "too_long": int(scores.table["too_long"].sum())}
    if scores.has("cer_weight"):
        found["reference_units"] = int(scores.table["cer_weight"].sum())
    return found | ({"by_language": each} if (each := scores.shared(_by_language)) else {})


def _by_language(scores: Scores) -> dict[str, dict[str, float]]:
    """Version 2's means over each language's utterances. It has none for phones."""
    if not scores.has("too_long", "cer_weight") or _counts_phones(scores):
        return {}
    rates, hits = defaultdict(list), defaultdict(list)
    columns = scores.table.select("language", "text", "hypothesis", "output")
    for language, text, hypothesis, output in columns.iter_rows():
        if reference := _plain(text, language):
            edits = Levenshtein.distance(reference, _plain(hypothesis, language))
            rates[language].append(edits / len(reference))
            hits[language].append(output.startswith(tag(language)))
    means = {"cer": rates, "accuracy": hits} if scores.classifies else {"cer": rates}
    return {name: {key: fmean(own[name]) for key, own in means.items()} for name in sorted(rates)}


def _counts_phones(scores: Scores) -> bool:
    """A reference in phones is weighted by fewer units than it has characters."""
    rows = scores.table.select("reference", "cer_weight").iter_rows()
    return any(weight < len(" ".join(reference.split())) for reference, weight in rows)


def _plain(text: str, language: str) -> str:
    text = "".join(text.split()) if language in _UNSPACED else text
    return "".join(c for c in text if not unicodedata.category(c).startswith("P")).upper().strip()


def _over_languages(
    name: str,
    label: str,
    meaning: str,
    summarise: Callable[[list[float]], float | None],
    key: str = "cer",
    better: Direction = "lower",
) -> Metric:
    """`summarise` is given each language's `key`, the highest first."""

    def values(scores: Scores) -> list[float]:
        each = scores.shared(_by_language).values()
        return sorted((own[key] for own in each if key in own), reverse=True)

    return Metric(
        name,
        label,
        better,
        meaning,
        lambda s: summarise(values(s)),
        lambda s: bool(values(s)),
        True,
    )


CER = column_mean("cer", "CER", "lower", "Character error rate", in_percent=True)
VERSION_2 = [
    _over_languages("language_cer", "CER by language", "ML-SUPERB 2: mean over languages", fmean),
    _over_languages(
        "worst_15_cer", "Worst-15 CER", "The same over the 15 worst languages",
        lambda rates: fmean(rates[:_NUM_WORST]) if len(rates) >= _NUM_WORST else None,
    ),
    _over_languages(
        "cer_deviation", "CER deviation", "Its standard deviation over languages",
        lambda rates: stdev(rates) if len(rates) > 1 else None,
    ),
    _over_languages(
        "language_accuracy", "Accuracy by language", "ML-SUPERB 2: mean over languages",
        fmean, key="accuracy", better="higher",
    ),
]  # fmt: skip
