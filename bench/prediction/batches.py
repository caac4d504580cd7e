"""Verdicts on any number of clips, a few seconds' work at a time."""

import time
from collections.abc import Iterator
from itertools import islice

import numpy as np
import polars as pl

from ..._utils.errors import RunError
from ..._utils.progress import part_of, progress, say
from ...leaderboard.record.storage import clip_table
from ...tasks.audio import AudioError
from ...tasks.audio.index import FAULT
from .inputs import GIVEN_ID, NAME
from .model import ERROR, Model, Verdict
from .sheet import Sheet

CLIP_FAULTS = (AudioError, RunError)
"""A file may have gone since it was checked, or make the upstream overflow."""

_FIRST_SECONDS, _MOST_SECONDS = 120, 7200
"""Of audio in a block. It doubles until a block takes `_WORK_SECONDS`."""
_WORK_SECONDS = 5


def verdicts_on(clips: pl.DataFrame, model: Model, sheet: Sheet | None) -> list[Verdict]:
    """For each indexed clip: its fault, what the `sheet` holds of its audio, or a new verdict."""
    shown = {"path": NAME, "id": GIVEN_ID, "start": "start", "end": "end", "label": "language"}
    verdicts = [
        {k: v for k, v in row.items() if v is not None} for row in clips.select(**shown).to_dicts()
    ]
    keys, left = clip_table(clips)["audio_key"].to_list(), []
    for row, fault in enumerate(clips[FAULT]):
        if found := failure(fault) if fault else sheet and sheet.verdict_on(keys[row]):
            verdicts[row] |= found
        else:
            left.append(row)
    if done := clips[FAULT].null_count() - len(left):
        say(f"{done:,} clip(s) are done already, and {len(left):,} are left.")
    rows = iter(left)
    for block in _in_blocks(model, clips[left]):
        own = list(islice(rows, len(block)))
        for row, found in zip(own, block, strict=True):
            verdicts[row] |= found
        if sheet:
            sheet.add([verdicts[row] for row in own], [keys[row] for row in own])
    if sheet:
        sheet.finish(verdicts, keys)
    return verdicts


def _in_blocks(model: Model, clips: pl.DataFrame) -> Iterator[list[Verdict]]:
    ends, first, size = clips["seconds"].cum_sum().to_numpy(), 0, _FIRST_SECONDS
    with progress("Predicting", ends[-1] if len(ends) else 0) as advance:
        while first < len(clips):
            before, started = ends[first - 1] if first else 0, time.monotonic()
            last = max(first + 1, int(np.searchsorted(ends, before + size)))
            with part_of(advance, ends[last - 1] - before):
                verdicts = _despite_faults(model, clips[first:last])
            yield verdicts
            is_brief = time.monotonic() - started < _WORK_SECONDS
            first, size = last, min(_MOST_SECONDS, size * (1 + is_brief))


def failure(cause: str | Exception) -> Verdict:
    fault = cause.fault if isinstance(cause, AudioError) else str(cause)
    return {"status": ERROR, "language": None, "probabilities": {}, "error": fault}


def _despite_faults(model: Model, clips: pl.DataFrame) -> list[Verdict]:
    try:
        return model.verdicts(clips)
    except CLIP_FAULTS as error:
        if len(clips) == 1:
            return [failure(error)]
    halves = clips[: len(clips) // 2], clips[len(clips) // 2 :]
    return [verdict for half in halves for verdict in _despite_faults(model, half)]
