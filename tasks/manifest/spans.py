"""The part of its file that a row means: a span of time, and a channel."""

from contextlib import suppress

import polars as pl

from ... import UserError
from ..._utils.threads import map_ahead, num_cores
from .. import audio
from ..audio import AudioError
from ..limits import MAX_FILE_HOURS
from .spelling import is_missing, words
from .tables import refuse
from .times import NO_VALUE, with_seconds

_SECONDS_IN = dict.fromkeys(["ms", "msec", "millis", "milliseconds", "startms", "endms"], 0.001)
_SECONDS_IN |= dict.fromkeys(["min", "mins", "minutes"], 60.0) | {"us": 1e-6, "ns": 1e-9}
_FILE_UNITS = {"sample", "samples", "frame", "frames"}
UNITS = frozenset({*_SECONDS_IN, *_FILE_UNITS, "s", "sec", "secs", "seconds"})
_NUM_PROBED_FILES = 12
# Stated durations are rounded, and decoders differ in the padding that they count.
_SLACK_SECONDS = 0.25
_NAMED_CHANNELS = dict.fromkeys(["left", "l", "fl", "a"], 0) | dict.fromkeys(
    ["right", "r", "fr", "b"], 1
)
_CHANNEL = r"^(?i:(ch(an(nel)?)?[ _-]?)?(\d{1,2}|[ab]|f?[lr])(\.0)?|left|right|\[\d+\])$"
_ALL_CHANNELS = r"^(?i:both|all|mix(ed)?|mono|stereo)$"


def has_known_unit(times: pl.Series) -> bool:
    return _FILE_UNITS.isdisjoint(words(times.name))


def is_readable(times: pl.Series) -> bool:
    with suppress(UserError):
        return seconds_in(times, times).count() > 0
    return False


def seconds_in(column: pl.Series, origins: pl.Series) -> pl.Series:
    """A column of times in seconds, or in the unit that its heading states."""
    if not has_known_unit(column):
        raise UserError(f"The column '{column.name}' is not in seconds. Give its times in seconds.")
    name = "".join(filter(str.isalnum, column.name)) or "time"
    table = pl.DataFrame({name: column.cast(pl.String), "origin": origins})
    seconds = with_seconds(table, name)[name]
    scale = next((_SECONDS_IN[unit] for unit in words(column.name) if unit in _SECONDS_IN), None)
    return (seconds * scale).round(9) if scale else seconds


def with_spans(clips: pl.DataFrame, times: dict[str, pl.Series]) -> pl.DataFrame:
    """Add `start` and `end` from those columns. A row without an end takes its `duration`."""
    nothing = pl.Series([None] * len(clips), dtype=pl.Float64)
    start, end = (
        seconds_in(times[side], clips["origin"]) if side in times else nothing
        for side in ("start", "end")
    )
    if "duration" in times:
        needed = times["duration"].cast(pl.String).set(end.is_not_null(), None)
        end = end.fill_null(start.fill_null(0) + seconds_in(needed, clips["origin"]))
    clips = clips.with_columns(start=start, end=end)
    refuse(
        clips.filter(pl.max_horizontal("start", "end") > MAX_FILE_HOURS * 3600),
        f"These spans lie beyond {MAX_FILE_HOURS} hours, which is the limit for a file",
        "Give 'start' and 'end' in seconds, not in milliseconds or samples.",
    )
    refuse(
        clips.filter(pl.col("end") <= pl.col("start").fill_null(0)),
        "The end is not after the start",
        "Give both in seconds from the start of the file.",
    )
    return clips


def is_given(times: pl.Series) -> pl.Series:
    return ~times.cast(pl.String).str.contains(NO_VALUE).fill_null(True)


def cuts_files(clips: pl.DataFrame, times: dict[str, pl.Series]) -> bool:
    """Whether `with_spans` would give parts of the files, as a few of them show.

    It would not if the times only state each file's length, or its place in a longer recording.
    """
    try:
        cut = with_spans(clips.select("path", "origin"), times)
    except UserError:
        return False
    cut = cut.select("path", pl.col("start").fill_null(0), "end").drop_nulls()
    slack = _SLACK_SECONDS if "start" in times else 1  # a length may be in whole seconds
    return any(
        _lasts(path, max(end - _SLACK_SECONDS, end - start + slack))
        for path, start, end in probed(cut).iter_rows()
    )


def probed(rows: pl.DataFrame) -> pl.DataFrame:
    """A few rows from all over a table, whatever its order."""
    step = max(1, len(rows) // _NUM_PROBED_FILES)
    return rows.sort(rows.columns).gather_every(step)


def _lasts(path: str, seconds: float) -> bool:
    sample = round(seconds * audio.SAMPLE_RATE)
    try:
        # Reading tolerates an end that is a quarter of a second short.
        return len(audio.read(path, sample, sample + audio.SAMPLE_RATE // 4 + 1)) > 0
    except AudioError:
        return False


def names_channels(column: pl.Series) -> bool:
    """Whether cells say `0`, `B` or `left`, and not, for instance, a broadcaster's name."""
    cells = column.cast(pl.String).unique().alias("cell").to_frame()
    cells = cells.filter(~is_missing(pl.col("cell")))["cell"]
    is_channel = cells.str.contains(_CHANNEL)
    return is_channel.any() and (is_channel | cells.str.contains(_ALL_CHANNELS)).all()


def channel_counts(paths: pl.Series) -> pl.Series:
    def count(path: str) -> int:
        try:
            return 1 if audio.file_of(path) != path else audio.num_channels(path)
        except AudioError:  # reported with all other bad audio, when that is indexed
            return 1

    files = paths.unique().to_list()
    counts = dict(zip(files, map_ahead(count, files, num_cores()), strict=True))
    return paths.replace_strict(counts, return_dtype=pl.Int64)


def with_channels(clips: pl.DataFrame, column: pl.Series) -> pl.DataFrame:
    """Point each path at the channel that its row names. A mono file has only one to give."""
    counts, cells = channel_counts(clips["path"]), column.cast(pl.String).str.to_lowercase()
    cells = cells.set(counts == 1, None).str.replace_all(r"^ch(an(nel)?)?[ _-]?|[\[\]]", "")
    numbers = cells.cast(pl.Float64, strict=False).cast(pl.Int64, strict=False)
    if numbers.count() and 0 not in numbers:
        # Lhotse counts from 0 and Kaldi from 1. Only the first or the last channel shows which.
        if not (1 in numbers and (numbers == counts).any()):
            raise UserError(
                f"The column '{column.name}' may count channels from 0 or from 1. Write left and "
                "right, or A and B, or add columns.channel=none to hear all of them."
            )
        numbers -= 1
    channels = cells.replace_strict(_NAMED_CHANNELS, default=None).fill_null(numbers)
    paths = [
        path if channel is None else audio.with_channel(path, channel)
        for path, channel in zip(clips["path"], channels, strict=True)
    ]
    return clips.with_columns(path=pl.Series(paths))
