"""The acoustic model, and running it over a recording of any length."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ... import upstreams
from ...tasks import audio
from ...tasks.audio import SAMPLE_RATE
from ...upstreams.sources.hub import SPOKEN
from ...upstreams.upstream import Upstream
from ...upstreams.vocabulary import WORD_BREAKS

_WINDOW_SAMPLES, _CONTEXT_SAMPLES = 10 * SAMPLE_RATE, SAMPLE_RATE


class Clip(NamedTuple):
    """A span of an audio file, in samples at 16 kHz."""

    path: Path
    start_sample: int
    end_sample: int

    @property
    def seconds(self) -> float:
        return (self.end_sample - self.start_sample) / SAMPLE_RATE

    def part(self, start: float, end: float) -> "Clip":
        first, last = (self.start_sample + round(time * SAMPLE_RATE) for time in (start, end))
        return Clip(self.path, first, min(last, self.end_sample))


class Window(NamedTuple):
    wave: np.ndarray
    """With context on both sides."""
    core: slice
    """The samples that are not context."""


def windows(clip: Clip) -> Iterator[Window]:
    for start in range(clip.start_sample, clip.end_sample, _WINDOW_SAMPLES):
        first = max(clip.start_sample, start - _CONTEXT_SAMPLES)
        last = min(clip.end_sample, start + _WINDOW_SAMPLES + _CONTEXT_SAMPLES)
        core = slice(start - first, start - first + _WINDOW_SAMPLES)
        yield Window(audio.read(clip.path, first, last), core)


class Checkpoint:
    """A CTC checkpoint in transformers' format. `languages` choose its adapter, if it has many."""

    def __init__(
        self, card: upstreams.Card, precision: str, device: torch.device, languages: Sequence[str]
    ) -> None:
        options = card.options | {"output": "logits", SPOKEN: languages}
        located = upstreams.locate(replace(card, options=options))
        self.upstream = Upstream(located, precision, str(device))
        output: Any = self.upstream.module.output
        self.tokens, self.blank = output.tokens, output.blank

    def __call__(self, waves: Sequence[Tensor]) -> list[Tensor]:
        return [clip[0].log_softmax(dim=-1) for clip in self.upstream(waves)]


class AcousticModel:
    """Wraps a CTC model with `tokens` and `blank` that gives `(frames, tokens)` log-probs."""

    def __init__(self, recogniser: Any) -> None:
        self._recogniser = recogniser
        self.blank: int = recogniser.blank
        self.texts = [
            "" if column == self.blank else _text(token)
            for column, token in enumerate(recogniser.tokens)
        ]
        """Each token's text: lower-case letters and spaces, or nothing."""
        short, long = (len(self._run(np.zeros(n * SAMPLE_RATE, np.float32))) for n in (1, 3))
        self.frames_per_second = (long - short) / 2
        self.heard_seconds = 0.0

    @property
    def alphabet(self) -> set[str]:
        return {text for text in self.texts if len(text) == 1 and text != " "}

    def posteriors(self, window: Window) -> np.ndarray:
        """`(frames, tokens)` for the window without its context."""
        first, last = (
            round(sample / SAMPLE_RATE * self.frames_per_second)
            for sample in (window.core.start, window.core.stop)
        )
        self.heard_seconds += len(window.wave) / SAMPLE_RATE
        # Convolutions lose frames at the end, which must not shift the windows that follow.
        posteriors = self._run(window.wave)
        missing = min(last, int(len(window.wave) / SAMPLE_RATE * self.frames_per_second))
        missing -= len(posteriors)
        return np.pad(posteriors, ((0, max(0, missing)), (0, 0)), "edge")[first:last]

    def transcribe(self, clip: Clip) -> str:
        """Greedy decoding, with no language model."""
        best = [int(c) for window in windows(clip) for c in self.posteriors(window).argmax(axis=1)]
        changes = (now for before, now in zip([-1, *best], best, strict=False) if now != before)
        return " ".join("".join(self.texts[column] for column in changes).split())

    def _run(self, wave: np.ndarray) -> np.ndarray:
        with torch.inference_mode():
            return self._recogniser([torch.from_numpy(wave)])[0].float().exp().cpu().numpy()


def _text(token: str) -> str:
    if token in WORD_BREAKS:
        return " "
    is_tag = len(token) > 1 and token[0] in "<["
    return "" if is_tag else token.lower().replace("▁", " ")
