"""The languages within clips: a timeline or segments, as RTTM and beside a reference."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import polars as pl

from ..._utils.progress import part_of, progress
from ...tasks.audio import seconds_of
from ...tasks.protocol.task_data import MAX_WINDOW_SECONDS
from ...tasks.protocol.windows import as_clips, cover
from ...tasks.rttm import Turn, recording_names, write_rttm
from .model import ERROR, Model, Verdict
from .reference import Reference
from .wanted import Wanted


class Stretches:
    def __init__(self, model: Model, wanted: Wanted, paths: pl.Series) -> None:
        """The reference is read now, so that a fault in it shows before the work."""
        self._model, self._wanted, reference = model, wanted, wanted.reference
        self._names = recording_names(paths) if wanted.rttm or reference else {}
        self._reference = reference and Reference(reference, self._names, model.languages)

    def add_to(self, verdicts: Sequence[Verdict], clips: pl.DataFrame) -> None:
        """Each verdict gets its `timeline` or `segments`, and any `diarisation` error."""
        rows = [row for row, verdict in enumerate(verdicts) if verdict["status"] != ERROR]
        step, turns = self._wanted.timeline_seconds, defaultdict(list)
        with progress(
            "Following the language", float(clips["seconds"].gather(rows).sum())
        ) as advance:
            for row in rows:
                clip, verdict = clips[row], verdicts[row]
                with part_of(advance, clip["seconds"].item()):
                    parts = self._timeline(clip, step) if step else self._model.segments_of(clip)
                verdict["timeline" if step else "segments"] = parts
                own = [Turn(p["start"], p["end"], p["language"]) for p in parts if p["language"]]
                path, start, end = clip["path", "start_sample", "end_sample"].row(0)
                turns[path] += own
                span = seconds_of(start), seconds_of(end)
                if self._reference and (error := self._reference.error(path, *span, own)):
                    verdict["diarisation"] = error
        if self._wanted.rttm:
            write_rttm(self._wanted.rttm, {self._names[p]: sorted(own) for p, own in turns.items()})

    def _timeline(self, clip: pl.DataFrame, step_seconds: float) -> list[dict[str, Any]]:
        parts = as_clips(clip, cover(clip.with_columns(clip=0), step_seconds))
        spans = parts["start_sample", "end_sample"].rows()
        found = zip(spans, self._model.verdicts(parts, MAX_WINDOW_SECONDS), strict=True)
        return [
            {"start": seconds_of(start), "end": seconds_of(end), **own}
            for (start, end), own in found
        ]
