"""The languages within clips: a timeline or segments, as RTTM and beside a reference."""

import math
from collections import defaultdict
from collections.abc import Sequence

import polars as pl

from ..._utils.progress import part_of, progress
from ...tasks.audio import seconds_of
from ...tasks.rttm import Turn, recording_names, write_rttm
from .batches import CLIP_FAULTS, failure
from .model import ERROR, Model, Verdict
from .reference import Reference
from .wanted import Wanted


class Stretches:
    def __init__(self, model: Model, wanted: Wanted, paths: pl.Series) -> None:
        """The reference is read now, so that a fault in it shows before the work."""
        self._model, self._wanted, reference = model, wanted, wanted.reference
        self._names = recording_names(paths) if wanted.rttm or reference else {}
        self._reference = reference and Reference(reference, self._names, model)

    def add_to(self, verdicts: Sequence[Verdict], clips: pl.DataFrame) -> None:
        """Each verdict gets its `timeline` or `segments`, and any `diarisation` error."""
        rows = [row for row, verdict in enumerate(verdicts) if verdict["status"] != ERROR]
        seconds, turns = clips["seconds"].gather(rows), defaultdict(set)
        with progress("Following the language", float(seconds.sum())) as advance:
            for row, amount in zip(rows, seconds, strict=True):
                try:
                    with part_of(advance, amount):
                        turns[clips["path"][row]] |= {*self._follow(clips[row], verdicts[row])}
                except CLIP_FAULTS as error:
                    verdicts[row].update(failure(error))
        if self._wanted.rttm:
            write_rttm(self._wanted.rttm, {self._names[p]: sorted(own) for p, own in turns.items()})

    def _follow(self, clip: pl.DataFrame, verdict: Verdict) -> list[Turn]:
        step = self._wanted.timeline_seconds
        parts = self._model.timeline_of(clip, step) if step else self._model.segments_of(clip)
        verdict["timeline" if step else "segments"] = parts
        turns = [Turn(p["start"], p["end"], p["language"]) for p in parts if p["language"]]
        path, start, end, stated_end = clip["path", "start_sample", "end_sample", "end"].row(0)
        # Turns beyond the end of a whole file count as missed.
        span = seconds_of(start), math.inf if stated_end is None else seconds_of(end)
        if self._reference and (error := self._reference.error(path, *span, turns)):
            verdict["diarisation"] = error
        return turns
