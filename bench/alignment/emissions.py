"""Emission scores: for each frame, one for every letter of the lyrics, a blank and a pause."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._utils.progress import progress
from ...tasks import vocals
from ...tasks.audio import SAMPLE_RATE
from .acoustic import AcousticModel, Clip, Window, windows
from .activity import active_spans, levels_db
from .spelling import ANY_LETTER

BLANK, GAP, PAUSE, FIRST_LETTER = range(4)
"""The columns of the scores: inside a word, between words, away from the lyrics, the letters."""

# A speech recogniser is confident and often wrong in song, so its posteriors are floored.
_FLOOR = 1e-3
# It also emits blanks wherever it is unsure. Dividing by the letters' priors offsets that.
_PRIOR_EXPONENT = 0.6
_UNLISTED_LETTER_COST = 2.0
_SUNG_PAUSE_COST_PER_SECOND = 5.0
_SILENT_LETTER_COST = 5.0
_DETECTED_POSTERIOR = 0.1


class Emissions(NamedTuple):
    scores: np.ndarray
    """`(frames, columns)`, on the scale of log-likelihoods."""
    detected: np.ndarray
    """`(frames, columns)`: whether the recogniser's posterior is above a threshold."""
    columns: dict[str, int]
    frames_per_second: float


def compute_emissions(model: AcousticModel, clip: Clip, spellings: Sequence[str]) -> Emissions:
    letters = sorted({letter for spelling in spellings for letter in spelling})
    texts = np.array(model.texts)
    is_blank, is_letter = np.arange(len(texts)) == model.blank, ~np.isin(texts, ["", " "])
    members = [is_blank, ~is_letter, is_letter]
    members += [is_letter if letter == ANY_LETTER else texts == letter for letter in letters]
    pooling = np.stack(members, axis=1).astype(np.float32)
    rate = model.frames_per_second
    scores = np.empty((int(clip.seconds * rate) + 2, len(members)), np.float32)
    sung, levels, filled = np.empty(len(scores), np.float32), [], 0
    with progress("Listening", clip.seconds) as advance:
        for window in windows(clip):
            posteriors = model.posteriors(window)
            own = slice(filled, filled := filled + len(posteriors))
            scores[own] = posteriors @ pooling
            sung[own] = _singing_cue(window, np.arange(len(posteriors)) / rate)
            levels.append(levels_db(window.wave[window.core]))
            advance(len(window.wave[window.core]) / SAMPLE_RATE)
    scores, silent = scores[:filled], np.ones(filled, bool)
    for start, end in active_spans(np.concatenate(levels)):
        silent[int(start * rate) : int(end * rate) + 1] = False

    detected = scores > _DETECTED_POSTERIOR
    scores[:, PAUSE] = scores[:, GAP] + scores[:, PAUSE] * np.exp(-_UNLISTED_LETTER_COST)
    scores += _FLOOR
    priors = scores[:, FIRST_LETTER:].sum(axis=0, dtype=np.float64) / max(1, filled)
    np.log(scores, out=scores)
    scores[:, FIRST_LETTER:] -= _PRIOR_EXPONENT * np.log(np.maximum(priors, _FLOOR))
    scores[:, FIRST_LETTER:] -= _SILENT_LETTER_COST * silent[:, None]
    scores[:, PAUSE] -= _SUNG_PAUSE_COST_PER_SECOND / rate * np.where(silent, -1, sung[:filled])
    columns = {letter: column for column, letter in enumerate(letters, FIRST_LETTER)}
    return Emissions(scores, detected, columns, rate)


def _singing_cue(window: Window, seconds: np.ndarray) -> np.ndarray:
    """From -1 to 1: how much pitch glides at these times, which energy cannot tell in a mixture."""
    if len(window.wave) < SAMPLE_RATE:
        return np.zeros(len(seconds))
    glide, level = vocals.glide_and_level(window.wave)
    cue = glide * level**vocals.LEVEL_EXPONENT / vocals.THRESHOLD - 1
    frames = (window.core.start / SAMPLE_RATE + seconds) * vocals.FRAMES_PER_SECOND
    return np.interp(frames, np.arange(len(cue)), cue.clip(-1, 1))
