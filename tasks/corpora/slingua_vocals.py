"""Where Slingua's training songs are sung, from its audio event metadata."""

import codecs
import io
import mmap
from pathlib import Path

import msgspec
import polars as pl

from ... import UserError
from ..._utils.checksums import read_intact, write_cache
from ..._utils.files import digest
from .common import file_stamp
from .output import shared_files

_SCHEMA = {"id": pl.String, "vocals": pl.List(pl.List(pl.Float64))}
# Window edges are written as floats, so neighbours may miss each other by a rounding error.
_TOUCHING_SECONDS = 1e-3


class _Window(msgspec.Struct, gc=False):
    pred: tuple[float, float, float]
    """The probabilities of singing, speech and anything else."""
    timestamp: tuple[float, float]


class _Song(msgspec.Struct, gc=False):
    aed: list[_Window]


def vocal_spans(folder: Path, videos: set[str], threshold: float) -> pl.DataFrame:
    """`id` and `vocals` for those of `videos` that the metadata covers."""
    if not 0 <= threshold <= 1:
        raise UserError(f"The vocal threshold is a probability, not {threshold}. Give 0 to 1.")
    candidates = (root / "train_metadata.json" for root in (folder, folder / "data"))
    path = next((path for path in candidates if path.is_file()), None)
    if path is None:
        return pl.DataFrame(schema=_SCHEMA)
    stored = shared_files() / "vocals" / f"{digest([file_stamp(path), threshold])}.parquet"
    if not (kept := read_intact(stored)):
        _parse(path, threshold).write_parquet(buffer := io.BytesIO())
        write_cache(stored, kept := buffer.getvalue())
    every_song = pl.read_parquet(kept)
    songs = every_song.filter(pl.col("id").is_in(list(videos)))
    if songs.is_empty():
        example = f" (the first is '{every_song['id'][0]}')" if len(every_song) else ""
        raise UserError(
            f"No key of {path} is a video of train_videoid.txt{example}. "
            "Check that it is the training metadata, or move it away."
        )
    return songs


def _parse(path: Path, threshold: float) -> pl.DataFrame:
    # The file can pass a gigabyte: it is mapped, and one song at a time becomes Python objects.
    decoder, key = msgspec.json.Decoder(_Song), None
    try:
        with path.open("rb") as file:
            text = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        skip = len(codecs.BOM_UTF8) if text[:3] == codecs.BOM_UTF8 else 0
        spans = {}
        for key, song in msgspec.json.decode(text[skip:], type=dict[str, msgspec.Raw]).items():
            video = key if len(key) == 11 else key.removesuffix("_16k")
            spans[video] = _merged(decoder.decode(song).aed, threshold)
    except (msgspec.DecodeError, ValueError) as error:
        place = f" at '{key}'" if key else ""
        raise UserError(
            f"{path} is not Slingua's event metadata{place} ({error}). Download it again."
        ) from error
    # Built flat, because polars converts nested Python lists one by one.
    flat = [(video, *span) for video, found in spans.items() for span in found]
    schema = {"id": pl.String, "start": pl.Float64, "end": pl.Float64}
    sung = pl.DataFrame(flat, schema, orient="row").group_by("id")
    return (
        pl.DataFrame({"id": list(spans)}, {"id": pl.String})
        .join(sung.agg(vocals=pl.concat_list("start", "end")), on="id", how="left")
        .with_columns(pl.col("vocals").fill_null([]))
    )


def _merged(windows: list[_Window], threshold: float) -> list[list[float]]:
    spans: list[list[float]] = []
    for start, end in sorted(w.timestamp for w in windows if w.pred[0] >= threshold):
        if spans and start <= spans[-1][1] + _TOUCHING_SECONDS:
            spans[-1][1] = max(spans[-1][1], end)
        elif end > start:
            spans.append([start, end])
    return spans
