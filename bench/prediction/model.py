"""A finished run, loaded once, that gives verdicts on audio."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from scipy.special import log_softmax

from ... import UserError
from ..._utils.files import digest
from ..._utils.progress import part_of, say
from ...leaderboard.comparison.finding import run_folder
from ...leaderboard.record.storage import read_result, read_scores, with_sample_spans
from ...tasks.audio.arrays import from_array
from ...tasks.audio.paths import missing_or_empty
from ...tasks.metrics.scores import LOWEST_LOG_PROBABILITY
from ...tasks.protocol.windows import holding
from ...tasks.vocals.presence import have_voices
from ..config.settings import Settings
from ..objectives.clips import log_priors, prediction
from ..systems.restore import restore
from .narrowing import Languages, Priors, log_weights
from .rejection import Rejection
from .segments import find_segments

Verdict = dict[str, Any]
OK, NO_SPEECH, UNKNOWN, ERROR = "ok", "no_speech", "unknown", "error"
_PROBED_CLIPS, _BLOCK_CLIPS = 8, 1024


class Model:
    """Call it with a wave and its sample rate, for `status`, `language` and `probabilities`.

    The `language` of an `unknown` clip is the nearest known one, and that of `no_speech` is None.
    """

    def __init__(
        self,
        run: str | Path,
        overrides: Settings,
        trust: bool,
        languages: Languages,
        priors: Priors,
        reject: float | None,
    ) -> None:
        run_dir = self._run_dir = run_folder(run)
        result = read_result(run_dir)
        self._system = restore(run_dir, overrides, trust)
        self._names = self._system.answerable
        self._trained = log_priors(result, self._names)
        weights = log_weights(self._names, self._trained, languages, priors)
        self._allowed = np.flatnonzero(np.isfinite(weights))
        self._weights, self._is_narrowed = weights[self._allowed], bool(weights.any())
        self._rejection = Rejection(result, self._names, reject)
        self.languages = [self._names[position] for position in self._allowed]
        """Those that it may answer."""
        options = [*map(str, weights.round(6)), f"{self._rejection.threshold:.4g}"]
        self.id = f"{result['id']} {digest(options)[:6]}"
        """Of the run, and of the options that change its verdicts."""

    def __call__(self, wave: Any, sample_rate: float) -> Verdict:
        return self.batch([wave], sample_rate)[0]

    def batch(self, waves: Sequence[Any], sample_rate: float) -> list[Verdict]:
        """Several waves of any lengths at once, which is quicker."""
        with part_of():
            held = [from_array(wave, sample_rate) for wave in waves]
            return self.verdicts(holding(held)) if held else []

    def segments(self, wave: Any, sample_rate: float) -> list[dict[str, Any]]:
        """The `start`, `end` and `language` of each turn of a language."""
        with part_of():
            return self.segments_of(holding([from_array(wave, sample_rate)]))

    def verdicts(self, clips: pl.DataFrame, max_seconds: float | None = None) -> list[Verdict]:
        found, voiced = self._system.predict(clips, max_seconds), have_voices(clips)
        if not (voiced.all() or self._is_of_voices):
            voiced[:] = True
        scores = self._log_probabilities(found)
        if self._is_narrowed:
            for verdict, narrowed in zip(found, self._narrowed(scores), strict=True):
                verdict |= prediction(narrowed, self.languages)
        unknown = self._rejection(scores - self._trained, [each["language"] for each in found])
        return [
            {"status": UNKNOWN if is_unknown else OK, **verdict}
            if has_voice
            else {"status": NO_SPEECH, **verdict, "language": None}
            for verdict, has_voice, is_unknown in zip(found, voiced, unknown, strict=True)
        ]

    def segments_of(self, clip: pl.DataFrame) -> list[dict[str, Any]]:
        """Of a table's one clip, in its file's time."""

        def score(parts: pl.DataFrame) -> np.ndarray:
            blocks = map(self._system.predict, parts.iter_slices(_BLOCK_CLIPS))
            return np.concatenate([self._narrowed(self._log_probabilities(b)) for b in blocks])

        return find_segments(clip, score, self.languages, self._is_of_voices)

    @cached_property
    def _is_of_voices(self) -> bool:
        """False if the run's dev is here, and is what the detector misses, as whistling is."""
        with suppress(UserError):
            dev = read_scores(self._run_dir, "dev")
            dev = dev.gather_every(max(1, len(dev) // _PROBED_CLIPS))
            if (
                not any(map(missing_or_empty, dev["path"]))
                and have_voices(with_sample_spans(dev)).mean() < 0.5
            ):
                say("No voice is found in this run's own dev clips, so none will be required.")
                return False
        return True

    def _log_probabilities(self, found: Sequence[Verdict]) -> np.ndarray:
        shares = np.array([[each["probabilities"][n] for n in self._names] for each in found])
        with np.errstate(divide="ignore"):
            return np.log(shares).clip(LOWEST_LOG_PROBABILITY)

    def _narrowed(self, scores: np.ndarray) -> np.ndarray:
        return log_softmax(scores[:, self._allowed] + self._weights, axis=1)
