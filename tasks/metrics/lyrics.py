"""One song's scores. A split's are their means, weighted by `<metric>_weight` where it exists."""

from collections.abc import Sequence

import jiwer
import numpy as np

from ..lyrics.text import plain, split_words

TOLERANCE_SECONDS = 0.3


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
