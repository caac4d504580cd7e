"""The rows of a Hugging Face dataset as text, with its audio written out once.

Arrow batches are read as they are stored, so no audio is decoded and torchcodec is not needed.
"""

import io
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import soundfile
from filelock import FileLock

from ... import UserError
from ..._utils.files import atomic, digest
from ..._utils.progress import progress
from .. import audio
from ..manifest.spelling import split_in_name
from ..manifest.tables import unnested
from . import shards
from .common import file_stamp, files_under, subfolders
from .output import write_once

# Columns added to the dataset's own: the audio's path, its config and split, and the row's place.
AUDIO, CONFIG, PART, ORIGIN = "__audio", "__config", "__part", "__origin"
_BATCH_ROWS = 64
_SHARD = re.compile(r"-\d+-of-\d+.*|[-_.](0\d*|\d\d?)$|^\d+$")


class _Part(NamedTuple):
    config: str | None
    split: str
    schema: pa.Schema
    num_rows: int
    batches: Iterable[Any]


def is_local_dataset(path: Path) -> bool:
    """Whether `path` is a saved dataset or Parquet with audio. Other Parquet is a manifest."""
    if path.is_file():
        return path.suffix == ".parquet" and _holds_audio(path)
    folders = (folder for depth in range(3) for folder in subfolders(path, depth))
    firsts = (next(folder.glob("[!.]*.parquet"), None) for folder in folders)
    return _is_saved(path) or any(first and _holds_audio(first) for first in firsts)


def read_rows(source: Path | str, configs: list[str], files: Path) -> pl.DataFrame:
    """`source` is a local path, or the name of a dataset on the Hub."""
    if isinstance(source, str) and not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source):
        raise UserError(
            f"'{source}' is neither a local path nor a dataset's name. "
            "Write hf:org/name or hf:org/name:config,config."
        )
    tables = [_cached_rows(source, config, files) for config in configs or [None]]
    number = pl.int_range(1, pl.len() + 1).over(ORIGIN)
    origin = pl.format("{} row {}", ORIGIN, number).alias(ORIGIN)
    return pl.concat(tables, how="diagonal").with_columns(origin)


def _cached_rows(source: Path | str, config: str | None, files: Path) -> pl.DataFrame:
    version = source if isinstance(source, str) else [file_stamp(f) for f in _data_files(source)]
    index = files / "datasets" / f"{digest([version, config, str(files)])}.parquet"
    index.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(index.with_suffix(".lock")):
        with suppress(OSError, pl.exceptions.PolarsError):  # absent or damaged: made again
            rows = pl.read_parquet(index, glob=False)
            if all(Path(path).exists() for path in rows[AUDIO].drop_nulls()):
                return rows
        try:
            tables = [_part_rows(part, source, files) for part in _parts(source, config, files)]
        except pa.ArrowException as error:
            raise UserError(f"Cannot read {source} ({error}). Copy it again.") from error
        rows = pl.concat(tables, how="diagonal")
        with atomic(index) as scratch:
            rows.write_parquet(scratch)
        return rows


def _is_saved(path: Path) -> bool:
    return (path / "dataset_dict.json").is_file() or (
        (path / "state.json").is_file() and (path / "dataset_info.json").is_file()
    )


def _data_files(source: Path) -> list[Path]:
    suffix = ".arrow" if _is_saved(source) else ".parquet"
    found = [source] if source.is_file() else files_under(source, frozenset({suffix}))
    paths = sorted(map(Path, found))
    return paths if paths and is_local_dataset(source) else shards.shard_files(source) or paths


def _holds_audio(parquet: Path) -> bool:
    try:
        return bool(_audio_columns(pq.read_schema(parquet)))
    except pa.ArrowException as error:
        raise UserError(f"Cannot read {parquet} as Parquet ({error}). Copy it again.") from error


def _audio_columns(schema: pa.Schema) -> list[str]:
    def is_audio(field: pa.Field) -> bool:
        if pa.types.is_struct(field.type):
            return bool({"bytes", "array"} & {child.name for child in field.type})
        return field.name == "audio" and field.type in (pa.binary(), pa.large_binary())

    names = [field.name for field in schema if is_audio(field)]
    return ["audio"] if "audio" in names else names


def _parts(source: Path | str, config: str | None, files: Path) -> Iterator[_Part]:
    if isinstance(source, Path) and not _is_saved(source):
        yield from _file_parts(source, config, files)
        return
    import datasets
    from datasets.exceptions import DatasetsError
    from huggingface_hub.utils import httpx

    if config and isinstance(source, Path):
        raise UserError(f"{source} was saved to disk and has no configs. Leave ':{config}' out.")
    # A download that breaks off raises the HTTP library's own errors, which are no OSErrors.
    failures = OSError, ValueError, RuntimeError, ImportError, DatasetsError, httpx.HTTPError
    try:
        if isinstance(source, Path):
            loaded = datasets.load_from_disk(str(source))
        else:
            loaded = datasets.load_dataset(source, config)
    except failures as error:
        raise UserError(
            f"Cannot load the dataset {source}: {error.__cause__ or error}\n"
            "Check its name, its config (hf:org/name:config), the network and your access "
            "(`hf auth login`). If it is not Parquet, `hf download` it and name the folder."
        ) from error
    splits: Any = loaded if isinstance(loaded, dict) else {"train": loaded}
    for split, dataset in splits.items():
        batches = dataset.with_format("arrow").iter(_BATCH_ROWS)
        yield _Part(config, str(split), dataset.features.arrow_schema, len(dataset), batches)


def _file_parts(source: Path, config: str | None, files: Path) -> Iterator[_Part]:
    """Files are `[<config>/]<split>[-00000-of-00001].parquet` or `[<config>/]<split>/*`.

    WebDataset shards are named in the same way.
    """
    places = {
        path: [*path.relative_to(source).parts[:-1], _unnumbered(path)]
        for path in _data_files(source)
    }
    has_splits = any(split_in_name(name) for names in places.values() for name in names)
    found = set()
    for path, names in places.items():
        inner_first = [name for name in reversed(names) if name]
        default = [*inner_first, "other"][0] if has_splits else "all"
        split = next(filter(split_in_name, inner_first), default)
        folders = (name for name in reversed(names[:-1]) if name not in (split, "data"))
        file_config = next(folders, None)
        found.add(file_config)
        if config not in (None, file_config):
            continue
        if shards.SUFFIX.search(path.name):
            table = shards.shard_table(path, files)
            yield _Part(file_config, split, table.schema, len(table), table.to_batches())
        else:
            with pq.ParquetFile(path) as file:
                batches = file.iter_batches(_BATCH_ROWS)
                yield _Part(file_config, split, file.schema_arrow, file.metadata.num_rows, batches)
    if not found:
        raise UserError(f"{source} holds no Parquet files and no saved dataset. Check the path.")
    if config and config not in found:
        raise UserError.unknown(f"config of {source}", config, filter(None, found))


def _unnumbered(path: Path) -> str:
    name, is_shard = shards.SUFFIX.subn("", path.name)
    return name if is_shard else _SHARD.sub("", path.stem)


def _part_rows(part: _Part, source: Path | str, files: Path) -> pl.DataFrame:
    import datasets

    audio_columns = _audio_columns(part.schema)
    if len(audio_columns) != 1:
        raise UserError(
            f"{source} needs one column of audio, and has {', '.join(audio_columns) or 'none'} "
            f"among {', '.join(part.schema.names)}. Name the one to use 'audio'."
        )
    try:
        features = datasets.Features.from_arrow_schema(part.schema)
    except ValueError as error:
        raise UserError(
            f"Cannot read the columns of {source} ({error}). Run: pip install --upgrade datasets"
        ) from error
    scalar_columns = [
        field.name
        for field in part.schema
        if not pa.types.is_nested(field.type) and "binary" not in str(field.type)
    ]
    structs = [
        f.name for f in part.schema if pa.types.is_struct(f.type) and f.name != audio_columns[0]
    ]
    folder = source if isinstance(source, Path) else Path()
    folder = folder.parent if folder.is_file() else folder
    place = "/".join(filter(None, [part.config, part.split]))
    tables = [pl.DataFrame(schema=dict.fromkeys([AUDIO, *scalar_columns], pl.String))]
    with progress(f"Writing out the audio of {place}", part.num_rows) as advance:
        for batch in part.batches:
            paths = [_audio_path(c, folder, files) for c in batch[audio_columns[0]].to_pylist()]
            cells = {name: _as_text(pl.Series(batch[name])) for name in scalar_columns}
            fields = unnested(pl.DataFrame({name: pl.Series(batch[name]) for name in structs}))
            cells |= {
                c.name: _as_text(c) for c in fields if c.dtype == pl.String or c.dtype.is_numeric()
            }
            tables.append(pl.DataFrame({AUDIO: pl.Series(paths, dtype=pl.String), **cells}))
            advance(len(paths))
    class_names = [
        pl.col(name).replace_strict({str(n): c for n, c in enumerate(feature.names)}, default=None)
        for name, feature in features.items()
        if isinstance(feature, datasets.ClassLabel)
    ]
    added = {CONFIG: part.config, PART: part.split, ORIGIN: place}
    constants = (pl.lit(text, pl.String).alias(name) for name, text in added.items())
    return pl.concat(tables, how="diagonal").with_columns(*class_names, *constants)


def _as_text(column: pl.Series) -> pl.Series:
    is_duration = column.dtype == pl.Duration
    return (column.dt.total_seconds(fractional=True) if is_duration else column).cast(pl.String)


def _audio_path(cell: dict[str, Any] | bytes | None, folder: Path, files: Path) -> str | None:
    stored: dict[str, Any] = cell if isinstance(cell, dict) else {"bytes": cell}
    content, name = stored.get("bytes"), stored.get("path")
    suffix = Path(name or "").suffix.lower()
    if stored.get("array") and stored.get("sampling_rate"):
        content, suffix = _as_wav(np.array(stored["array"]), stored["sampling_rate"]), ".wav"
    if not content:
        return name and str(folder.absolute() / name)
    suffix = suffix if suffix in audio.SUFFIXES else ".audio"
    return str(write_once(files / "audio", content, suffix))


def _as_wav(samples: np.ndarray, rate: int) -> bytes:
    """Encode samples as WAV. Integers are taken as 16-bit, and the longer axis as time."""
    samples = samples / 2**15 if samples.dtype.kind == "i" else samples
    is_channels_first = len(samples) < samples.shape[-1]
    wav = io.BytesIO()
    soundfile.write(wav, samples.T if is_channels_first else samples, rate, "PCM_32", format="WAV")
    return wav.getvalue()
