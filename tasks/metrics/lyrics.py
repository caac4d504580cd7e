"""The metrics of aligning and transcribing lyrics: one song's scores, and their means."""

from collections.abc import Sequence
from typing import Any

import jiwer
import numpy as np

from ..lyrics.words import plain, split_words
from .error_rates import CER
from .metric import Metric, column_mean
from .scores import Scores

TOLERANCE_SECONDS = 0.3

_OF_ONSETS = "Of word onsets, averaged over songs"
SONG_MEANS = [
    column_mean("mean_error", "Mean error (s)", "lower", _OF_ONSETS),
    column_mean("median_error", "Median error (s)", "lower", _OF_ONSETS),
    column_mean("within_300ms", "Within 0.3 s", "higher", _OF_ONSETS, in_percent=True),
    column_mean("wer", "WER", "lower", "Word error rate", in_percent=True),
    CER,
]
PEAK_MEMORY = Metric(
    "peak_memory_gb",
    "Peak memory (GB)",
    "lower",
    "Resident, with the loaded models",
    compute=lambda scores: max(scores.table["resident_gb"]),
    applies=lambda scores: scores.has("resident_gb"),
)


def details(scores: Scores) -> dict[str, Any]:
    def means(language: str) -> dict[str, Any]:
        songs = Scores(scores.table.filter(language=language), scores.languages)
        found = {
            metric.name: metric.compute(songs) for metric in SONG_MEANS if metric.applies(songs)
        }
        return {"n": len(songs.table)} | found

    if not PEAK_MEMORY.applies(scores):
        return {}
    return {"by_language": {name: means(name) for name in sorted(set(scores.table["language"]))}}


def onset_scores(reference: Sequence[float], estimate: Sequence[float]) -> dict[str, float]:
    """As in mir_eval, which refuses the onsets out of order that overlapping voices have."""
    errors = np.abs(np.subtract(estimate, reference))
    return {
        "mean_error": float(errors.mean()),
        "median_error": float(np.median(errors)),
        "within_300ms": float(np.mean(errors <= TOLERANCE_SECONDS)),
    }


def transcript_scores(reference: str, transcript: str) -> dict[str, float]:
    """Case and punctuation do not count. Spaces count as characters."""
    said, heard = (" ".join(split_words(plain(text))) for text in (reference, transcript))
    return {
        "wer": float(jiwer.wer(said, heard)),
        "wer_weight": len(said.split()),
        "cer": float(jiwer.process_characters(said, heard).cer),
        "cer_weight": len(said),
    }
