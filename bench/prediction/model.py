"""A finished run, loaded once, that gives verdicts on audio."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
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
from ...tasks.audio import SAMPLE_RATE, seconds_of
from ...tasks.audio.arrays import from_array
from ...tasks.audio.paths import missing_or_empty
from ...tasks.metrics.scores import LOWEST_LOG_PROBABILITY
from ...tasks.protocol.task_data import MAX_WINDOW_SECONDS
from ...tasks.protocol.windows import as_clips, cover, holding
from ...tasks.vocals.presence import Steps, have_voices, listen
from ..config.settings import Settings
from ..objectives.clips import log_priors, prediction
from ..systems.restore import restore
from .narrowing import Languages, Priors, log_weights
from .rejection import Rejection
from .segments import find_segments

Verdict = dict[str, Any]
OK, NO_SPEECH, UNKNOWN, ERROR = "ok", "no_speech", "unknown", "error"
_BLOCK_CLIPS = 1024
_PROBED_CLIPS, _PROBED_SAMPLES = 8, 60 * SAMPLE_RATE
_HARMLESS_SAMPLES = 6 * SAMPLE_RATE  # without a voice, as at the ends of ordinary clips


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
        self.writes_text = bool((target := self._system.data.target) and target.has_text)
        if languages is not None or priors is not None:
            self.check_tells_languages()
        self._trained = log_priors(result, self._names)
        weights = log_weights(self._names, self._trained, languages, priors)
        self._allowed = np.flatnonzero(np.isfinite(weights))
        self._weights, self._is_narrowed = weights[self._allowed], bool(weights.any())
        self._rejection = Rejection(result, self._names, reject)
        self.languages = [self._names[position] for position in self._allowed]
        """Those that it may answer."""
        given = {"languages": languages, "priors": priors, "reject": reject}
        given["precision"] = overrides.get("precision")
        options = "+".join(name for name, value in given.items() if value is not None) or "plain"
        effects = [*map(str, weights.round(6)), reject, given["precision"]]
        self.id = f"{result['id']} {options}-{digest(effects)[:4]}"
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

    def verdicts(self, clips: pl.DataFrame) -> list[Verdict]:
        """A clip is scored whole, unless what has no voice would outvote the rest."""
        heard = list(self._listen(clips))
        spans = list(map(_spans_to_score, heard))
        rows = np.arange(len(clips)).repeat(list(map(len, spans)))
        starts, ends = np.vstack(spans).T
        parts = iter(self._system.predict(as_clips(clips, (rows, starts, ends))))
        found = [self._joined(list(islice(parts, len(own))), np.diff(own)[:, 0]) for own in spans]
        return self._judged(found, [steps.is_voiced.any() for steps in heard])

    def timeline_of(self, clip: pl.DataFrame, step_seconds: float) -> list[Verdict]:
        """Of a table's one clip, in equal stretches."""
        cuts = _, starts, ends = cover(clip.with_columns(clip=0), step_seconds)
        firsts, lasts = next(self._listen(clip)).spans.T
        is_voiced = np.searchsorted(firsts, ends) > np.searchsorted(lasts, starts, "right")
        parts = self._system.predict(as_clips(clip, cuts), MAX_WINDOW_SECONDS)
        found = self._judged(parts, is_voiced)
        return [
            {"start": seconds_of(start), "end": seconds_of(end), **verdict}
            for start, end, verdict in zip(starts.tolist(), ends.tolist(), found, strict=True)
        ]

    def segments_of(self, clip: pl.DataFrame) -> list[dict[str, Any]]:
        """Of a table's one clip, in its file's time."""

        def score(parts: pl.DataFrame) -> np.ndarray:
            blocks = map(self._system.predict, parts.iter_slices(_BLOCK_CLIPS))
            return np.concatenate([self._narrowed(self._log_probabilities(b)) for b in blocks])

        self.check_tells_languages()
        return find_segments(clip, next(self._listen(clip)), score, self.languages)

    def check_tells_languages(self) -> None:
        if not self._names:
            raise UserError("This run writes only text, and tells no languages. Give another run.")

    def _joined(self, parts: list[Verdict], lengths: np.ndarray) -> Verdict:
        """One answer from those on a clip's stretches."""
        joined = parts[0]
        if parts[1:] and self._names:
            scores = np.average(self._log_probabilities(parts), axis=0, weights=lengths)
            joined = joined | prediction(log_softmax(scores), self._names)
        if self.writes_text:
            joined["text"] = " ".join(filter(None, (part["text"] for part in parts)))
        return joined

    def _judged(self, found: list[Verdict], is_voiced: Iterable[Any]) -> list[Verdict]:
        """Narrowed, and with a status, in which the narrowing has no say."""
        scores = self._log_probabilities(found)
        if self._is_narrowed:
            for verdict, narrowed in zip(found, self._narrowed(scores), strict=True):
                verdict |= prediction(narrowed, self.languages)
        judged = zip(found, is_voiced, self._rejection(scores - self._trained), strict=True)
        return [
            {"status": UNKNOWN if is_odd or (self._names and not own["language"]) else OK, **own}
            if has_voice
            else {"status": NO_SPEECH, **own, "language": None}
            for own, has_voice, is_odd in judged
        ]

    def _listen(self, clips: pl.DataFrame) -> Iterator[Steps]:
        for steps in listen(clips):
            is_trusted = steps.is_voiced.all() or self._is_of_voices
            yield steps if is_trusted else steps._replace(is_voiced=np.ones_like(steps.is_voiced))

    @cached_property
    def _is_of_voices(self) -> bool:
        """False if the run's dev is here, and is what the detector misses, as whistling is."""
        with suppress(UserError):
            dev = read_scores(self._run_dir, "dev")
            dev = with_sample_spans(dev.gather_every(max(1, len(dev) // _PROBED_CLIPS)))
            end = pl.min_horizontal("end_sample", pl.col("start_sample") + _PROBED_SAMPLES)
            is_here = not any(map(missing_or_empty, dev["path"]))
            if is_here and have_voices(dev.with_columns(end)).mean() < 0.5:
                say("No voice is found in this run's own dev clips, so none will be required.")
                return False
        return True

    def _log_probabilities(self, found: Sequence[Verdict]) -> np.ndarray:
        shares = np.array([[each["probabilities"][n] for n in self._names] for each in found])
        with np.errstate(divide="ignore"):
            return np.log(shares).clip(LOWEST_LOG_PROBABILITY)

    def _narrowed(self, scores: np.ndarray) -> np.ndarray:
        return log_softmax(scores[:, self._allowed] + self._weights, axis=1)


def _spans_to_score(steps: Steps) -> np.ndarray:
    voiced, whole = np.diff(steps.spans).sum(), steps.edges[None, [0, -1]]
    is_sparse = voiced and np.diff(whole).item() - voiced > max(voiced, _HARMLESS_SAMPLES)
    return steps.spans if is_sparse else whole
