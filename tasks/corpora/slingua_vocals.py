"""Where Slingua's training songs are sung, from its audio event metadata."""

import codecs
import io
import mmap
from pathlib import Path

import msgspec
import polars as pl

from ... import UserError
from ..._utils.checksums import cached
from ..._utils.files import digest
from .common import file_stamp
from .output import default_files_folder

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
    stored = default_files_folder() / "vocals" / f"{digest([file_stamp(path), threshold])}.parquet"
    every_song = pl.read_parquet(cached(stored, lambda: _spans_as_parquet(path, threshold)))
    songs = every_song.filter(pl.col("id").is_in(list(videos)))
    if songs.is_empty():
        example = f" (the first is '{every_song['id'][0]}')" if len(every_song) else ""
        raise UserError(
            f"No key of {path} is a video of train_videoid.txt{example}. "
            "Check that it is the training metadata, or move it away."
        )
    return songs


def _spans_as_parquet(path: Path, threshold: float) -> bytes:
    import pyarrow as pa  # polars converts nested Python lists one by one
    import pyarrow.parquet as pq

    # The file can pass a gigabyte, so it is mapped and parsed one song at a time.
    decoder, key, spans = msgspec.json.Decoder(_Song), None, {}
    try:
        with path.open("rb") as file:
            text = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        text = text[3:] if text[:3] == codecs.BOM_UTF8 else text
        for key, song in msgspec.json.decode(text, type=dict[str, msgspec.Raw]).items():
            video = key if len(key) == 11 else key.removesuffix("_16k")
            spans[video] = _merge_windows(decoder.decode(song).aed, threshold)
    except (msgspec.DecodeError, ValueError) as error:
        place = f" at '{key}'" if key else ""
        raise UserError(
            f"{path} is not Slingua's event metadata{place} ({error}). Download it again."
        ) from error
    vocals = pa.array(spans.values(), pa.list_(pa.list_(pa.float64())))
    table = pa.table({"id": pa.array(list(spans), pa.string()), "vocals": vocals})
    pq.write_table(table, parquet := io.BytesIO())
    return parquet.getvalue()


def _merge_windows(windows: list[_Window], threshold: float) -> list[list[float]]:
    spans: list[list[float]] = []
    for start, end in sorted(w.timestamp for w in windows if w.pred[0] >= threshold):
        if spans and start <= spans[-1][1] + _TOUCHING_SECONDS:
            spans[-1][1] = max(spans[-1][1], end)
        elif end > start:
            spans.append([start, end])
    return spans
