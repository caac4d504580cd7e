"""The clips of which a run is sure: as a manifest, or as doubts about their labels."""

from collections.abc import Sequence
from pathlib import Path

import polars as pl

from ..._utils.files import atomic
from ..._utils.progress import say
from ..._utils.spreadsheets import csv_lines
from ...tasks.audio.index import FAULT
from ...tasks.manifest.corpus import Corpus
from ...tasks.manifest.reader import write_manifest
from ...tasks.manifest.roles import NONE, Choices
from .inputs import NAME
from .model import OK, Model, Verdict
from .narrowing import meant_languages

MIN_PROBABILITY = 0.9


class Selection:
    """A clip is sure if it is `ok`, with the `least` probability or more.

    One with a label that the run cannot answer is neither confirmed nor contradicted.
    """

    def __init__(
        self, clips: pl.DataFrame, verdicts: Sequence[Verdict], model: Model, least: float | None
    ) -> None:
        self._clips, self._verdicts = clips.drop(FAULT), verdicts
        least = MIN_PROBABILITY if least is None else least
        self._note = f"Model-labelled by {model.id}, at probability {least:g} or more."
        self._meant = meant_languages(set(clips["language"].drop_nulls()), model.languages)
        self._sure = {
            row: probability
            for row, verdict in enumerate(verdicts)
            if verdict["status"] == OK
            and (probability := verdict["probabilities"].get(verdict["language"], 0)) >= least
        }

    def write_confident(self, path: Path, columns: Choices) -> None:
        """Those that have no label or agree with it. `columns` are the user's for the input."""
        rows = [row for row in self._sure if self._label(row) in (None, self._answer(row))]
        clips = self._clips[rows].with_columns(
            language=pl.Series(list(map(self._answer, rows)), dtype=pl.String),
            probability=pl.Series([round(self._sure[row], 4) for row in rows], dtype=pl.Float64),
            origin=NAME,
        )
        clips = clips.unique(["path", "start", "end"], keep="first", maintain_order=True)
        clips = clips.drop("split") if clips["split"].has_nulls() else clips
        declined = {role: name for role, name in columns.items() if name.lower() == NONE}
        notes = [self._note]
        write_manifest(
            Corpus(path.stem, clips.drop(NAME), False, {}, notes, [], [], {}, declined), path
        )
        say(f"{path} lists {len(clips):,} confident clip(s) of {len(self._clips):,}.")

    def write_contradicted(self, path: Path) -> None:
        """The least likely label comes first. As in any manifest, `language` is the label."""
        doubts = [
            verdict
            | {"language": verdict["label"], "label_probability": verdict["probabilities"][label]}
            | {"predicted": verdict["language"], "probability": probability}
            for row, probability in self._sure.items()
            for verdict, label in [(self._verdicts[row], self._label(row))]
            if label in verdict["probabilities"] and label != verdict["language"]
        ]
        doubts.sort(key=lambda doubt: doubt["label_probability"])
        place = [name for name in ("path", "start", "end", "id") if self._clips[name].count()]
        names = [*place, "language", "label_probability", "predicted", "probability"]
        with atomic(path) as scratch:
            text = csv_lines([names, *(map(doubt.get, names) for doubt in doubts)])
            scratch.write_text(text, encoding="utf-8", newline="")
        labelled = self._clips["language"].count()
        say(f"{path} lists {len(doubts):,} contradicted label(s) of {labelled:,}.")

    def _label(self, row: int) -> str | None:
        label = self._verdicts[row].get("label")
        return label and self._meant.get(label, label)

    def _answer(self, row: int) -> str:
        return self._verdicts[row]["language"]
