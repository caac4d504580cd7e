"""One song from audio and lyrics to timed words, or to a transcript."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ... import UserError
from ...tasks.lyrics.text import Word
from ..config.keys import Align
from .acoustic import AcousticModel, Clip, windows
from .activity import Span, levels_db, regions
from .anchors import align_words, order_gain
from .emissions import compute_emissions
from .formats import TimedWord
from .separation import Separator
from .spelling import ANY_LETTER, spell

LEAST_ORDER_GAIN = 0.14


class Alignment(NamedTuple):
    words: list[TimedWord]
    segments: list[Span]
    order_gain: float | None
    skipped_lines: list[int]
    unspelled: list[str]

    @property
    def fits(self) -> bool | None:
        """Whether the lyrics belong to the song; None if that cannot be told."""
        return None if self.order_gain is None else self.order_gain >= LEAST_ORDER_GAIN


class Aligner:
    """Aligns lyrics to a song, or transcribes it, with a CTC recogniser."""

    def __init__(self, recogniser: Any, name: str, options: Align, device: torch.device) -> None:
        self._is_segmented = options.segment
        self._separator = Separator(options.separate, device) if options.separate else None
        self.recogniser, self.model = recogniser, AcousticModel(recogniser)
        if not any(map(str.isalpha, self.model.alphabet)):
            raise UserError(f"{name} writes no letters. Use a run of an ASR task.")

    def align(self, clip: Clip, lyrics: Sequence[Word], language: str | None) -> Alignment:
        """Times are seconds from the start of the clip."""
        with self._vocals(clip) as vocals:
            return self._align(vocals, lyrics, language, clip.path)

    def transcribe(
        self, clip: Clip, lyrics: Sequence[Word], language: str | None
    ) -> tuple[str, bool | None]:
        """The text, and whether the lyrics fit. They only say where to cut, if segments are on."""
        with self._vocals(clip) as vocals:
            if self._is_segmented:
                alignment = self._align(vocals, lyrics, language, clip.path)
                spans, fits = alignment.segments, alignment.fits
            else:
                levels = [levels_db(window.wave[window.core]) for window in windows(vocals)]
                spans, fits = regions(np.concatenate(levels)), None
            texts = (self.model.transcribe(vocals.part(*span)) for span in spans)
            return " ".join(filter(None, texts)), fits

    @contextmanager
    def _vocals(self, clip: Clip) -> Iterator[Clip]:
        if self._separator is None:
            yield clip
        else:
            with self._separator.vocals(clip.path) as stem:
                yield clip._replace(path=stem)

    def _align(
        self, vocals: Clip, lyrics: Sequence[Word], language: str | None, song: Path
    ) -> Alignment:
        spellings = spell([word.text for word in lyrics], self.model.alphabet, language)
        unspelled = [w.text for w, own in zip(lyrics, spellings, strict=True) if own == ANY_LETTER]
        if 2 * len(unspelled) > len(lyrics):
            raise UserError(
                f"The recogniser has no letters for most words of {song.name}, such as "
                f"'{unspelled[0]}'. Use one that writes their script, or Latin letters."
            )
        lines = [word.line for word in lyrics]
        emissions = compute_emissions(self.model, vocals, spellings)
        spans = align_words(spellings, lines, emissions, self._is_segmented)
        if spans is None:
            raise UserError(
                f"{len(lyrics):,} words cannot be sung in the {vocals.seconds:.1f} s of {song}. "
                "Give this recording's own lyrics."
            )
        starts, ends = (
            np.minimum(frames / emissions.frames_per_second, vocals.seconds).round(3).tolist()
            for frames in (spans.starts, spans.ends)
        )
        words: list[TimedWord] = []
        skipped_lines = []
        for line, members in groupby(range(len(lyrics)), lines.__getitem__):
            own = list(members)
            skipped_lines += [line] if spans.skipped[own].all() else []
            words += [
                TimedWord(
                    word=lyrics[i].text,
                    start=starts[i],
                    end=ends[i],
                    line=line,
                    line_start=starts[own[0]],
                    line_end=ends[own[-1]],
                    anchored=bool(spans.anchored[i]),
                )
                for i in own
            ]
        segments = [(starts[a.word], ends[b.word - 1]) for a, b in pairwise(spans.cuts)]
        gain = order_gain(spellings, lines, emissions, spans)
        return Alignment(words, segments, gain, skipped_lines, unspelled)
