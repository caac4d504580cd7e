"""Manifests: one row per clip. Every corpus, whatever its layout, is read into this form."""

import os
import re
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import polars as pl

from ... import UserError
from ..._utils.files import atomic, read_text, write_json
from ..limits import MAX_FILE_HOURS, MAX_LANGUAGES, MAX_SPLITS
from . import labels
from .tables import check_size, read_table, refuse, snake_case
from .times import with_seconds

COLUMNS = ("id", "path", "language", "split", "speaker", "source", "start", "end")
FILE_COLUMNS = ("path", "lyrics", "words")
_OPTIONAL_COLUMNS = ("text", "lyrics", "words", "vocals", "track")
_SYNONYMS = {
    "path": "file filename file_name filepath file_path audio audio_path audio_file "
    "audio_filepath wav wav_path wav_file wav_filename",
    "language": "lang label language_code lang_code language_id lang_id locale",
    "id": "utt_id utterance_id clip_id",
    "split": "set subset partition",
    "speaker": "speaker_id spk spk_id client_id artist singer",
    "start": "start_time begin begin_time onset",
    "end": "end_time stop stop_time",
}
_SPLIT_SYNONYMS = {
    **dict.fromkeys(["valid", "validation", "val", "development", "devel"], "dev"),
    "training": "train",
    "testing": "test",
}
# Columns that lidbench adds to the clip and score tables; a user's get a trailing underscore.
_RESERVED = re.compile(r"(content|(start|end)_sample|num_samples|predicted|seconds|audio_key)_*")
_OTHER_UNITS = re.compile(r"(start|begin|onset)(_time)?_(ms|msec|milliseconds|samples?|frames?)_*")


@dataclass(frozen=True)
class Corpus:
    """A table of clips, with the corpus's name and other metadata.

    `clips` has `COLUMNS`, `origin` (where the row came from, for messages) and any others, all
    text but `start` and `end` (seconds) and `vocals` (a list of [start, end] in the file).
    Paths are absolute.
    """

    name: str
    clips: pl.DataFrame
    official: bool = False
    """The splits are a publisher's: overlaps between them are recorded, not refused."""
    excluded: dict[str, int] = field(default_factory=dict)
    """How many items were left out, by reason."""


class _Sidecar(msgspec.Struct):
    name: str = ""
    official: bool = False
    excluded: dict[str, int] = {}


def read_manifest(path: Path) -> Corpus:
    path = Path(os.path.abspath(path))  # noqa: PTH100 - resolving a link would move its audio
    table = read_table(path, lambda cells: {"path", "language"} <= set(_renames(cells).values()))
    sidecar = _sidecar_path(path)
    try:
        text = read_text(sidecar) if sidecar.exists() else "{}"
        metadata = msgspec.json.decode(text, type=_Sidecar)
    except msgspec.DecodeError as error:
        raise UserError(f"{sidecar} is damaged ({error}). Prepare the corpus again.") from error
    name = metadata.name or (path.parent.name if path.stem == "manifest" else path.stem)
    clips = to_clips(table, path.parent, str(path))
    return Corpus(name, clips, metadata.official, metadata.excluded)


def write_manifest(corpus: Corpus, path: Path) -> None:
    """Write a CSV that `read_manifest` turns back into the same corpus."""
    table = corpus.clips.drop("origin")
    inside = f"{path.parent.absolute()}{os.sep}"
    table = table.with_columns(
        pl.col(name).str.strip_prefix(inside) for name in FILE_COLUMNS if name in table.columns
    )
    if "vocals" in table.columns:
        span = pl.element().cast(pl.List(pl.String)).list.join("-")
        spans = pl.col("vocals").list.eval(span).list.join(" ")
        table = table.with_columns(vocals=spans.replace("", "none"))
    metadata = {"name": corpus.name, "official": corpus.official, "excluded": corpus.excluded}
    write_json(_sidecar_path(path), metadata)
    with atomic(path) as scratch:
        table.select(c.name for c in table if c.null_count() < len(table)).write_csv(scratch)


def _sidecar_path(manifest: Path) -> Path:
    return manifest.with_suffix(".corpus.json")


def to_clips(table: pl.DataFrame, folder: Path, where: str) -> pl.DataFrame:
    """Check and standardise raw rows, which need `path`, `language` and `origin`.

    Relative paths start at `folder`. `where` names the table in messages.
    """
    check_size(where, len(table))
    table = table.rename(_renames(table.columns))
    if missing := [name for name in ("path", "language") if name not in table.columns]:
        found = ", ".join(name for name in table.columns if name != "origin") or "nothing"
        raise UserError(
            f"{where} has no '{missing[0]}' column (found: {found}). "
            "Its header must name 'path' and 'language'."
        )
    table = table.with_columns(pl.col(pl.String).str.strip_chars().replace("", None))
    table = table.filter(pl.any_horizontal(pl.exclude("origin").is_not_null()))
    if table.is_empty():
        raise UserError(f"{where} lists no clips. Add a row for each audio file.")
    absent = {name: None for name in COLUMNS if name not in table.columns}
    table = table.with_columns(**absent).with_columns(pl.col(COLUMNS).cast(pl.String))
    refuse(table.filter(pl.col("path").is_null()), "No path", "Fill it in or delete the row.")
    refuse(
        table.filter(pl.col("language").is_null()),
        "No language",
        "Fill it in or delete the row. pandas drops the code 'nan' unless keep_default_na=False.",
    )
    # macOS stores an accented letter as two characters, so one name can be typed in two ways.
    table = table.with_columns(pl.col("language", "split", "speaker", "source").str.normalize())
    _check_count(table["language"], MAX_LANGUAGES, where)
    _check_count(table["split"], MAX_SPLITS, where)

    table = _with_splits(_with_spans(table))
    refuse(
        table.filter(pl.col("end") <= pl.col("start").fill_null(0)),
        "The end is not after the start",
        "Give both in seconds from the start of the file.",
    )
    table = _with_ids(table.with_columns(pl.col("path").str.replace_all("\\", "/", literal=True)))
    if "vocals" in table.columns and table["vocals"].dtype == pl.String:
        table = _with_vocal_spans(table)
    files = {
        name: pl.Series([cell and _resolve(folder, cell) for cell in table[name]], dtype=pl.String)
        for name in FILE_COLUMNS
        if name in table.columns
    }
    language = pl.col("language").replace(labels.unify(table["language"]))
    return table.with_columns(language, **files).select(*COLUMNS, pl.exclude(COLUMNS))


def _check_count(column: pl.Series, limit: int, where: str) -> None:
    if (count := column.str.to_lowercase().n_unique()) > limit:
        raise UserError(
            f"{where} has {count:,} {column.name}s, such as '{column[0]}'; the limit is {limit:,}. "
            f"Check its {column.name} column."
        )


def _renames(columns: list[str]) -> dict[str, str]:
    """Map the known columns to their standard names, and clashing ones out of the way."""
    headings = {snake_case(name): name for name in reversed(columns)}
    renames = {name: f"{name}_" for name in columns if _RESERVED.fullmatch(name)}
    # polars would take `*` and `^...$` for patterns.
    renames |= {name: f"_{name}" for name in columns if re.match(r"_*(logp_|\*$|\^|$)", name)}
    for standard in (*COLUMNS, *_OPTIONAL_COLUMNS):
        spellings = [standard, *_SYNONYMS.get(standard, "").split()]
        if standard in columns:
            renames[standard] = standard
        elif found := next((headings[name] for name in spellings if name in headings), None):
            renames[found] = standard
    return renames


def _resolve(folder: Path, cell: str) -> str:
    path = os.path.join(folder, os.path.expanduser(cell.replace("\\", "/")))  # noqa: PTH111, PTH118
    return path if cell.isascii() or os.path.lexists(path) else _as_on_disk(path)


def _as_on_disk(path: str) -> str:
    """Spell each accented name as the disk does, composed or decomposed."""
    found = ""
    for name in Path(path).parts:
        forms = (name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD")))
        candidates = [os.path.join(found, form) for form in forms]  # noqa: PTH118
        found = next(filter(os.path.lexists, candidates), candidates[0])
    return found


def _with_spans(table: pl.DataFrame) -> pl.DataFrame:
    """Spans come as a start with an end or a duration. `offset` is whichever side is missing."""
    headings = {snake_case(name): name for name in table.columns}

    def has(name: str) -> bool:
        return table[name].is_not_null().any()

    if "offset" in headings and not (has("start") and has("end")):
        side = "end" if has("start") else "start"
        table = table.with_columns(pl.col(headings["offset"]).alias(side)).drop(headings["offset"])
    table = with_seconds(table, "start", "end")
    durations = (headings[name] for name in ("duration", "length", "dur") if name in headings)
    duration = next(durations, None)
    if duration and has("start") and not has("end"):
        table = table.with_columns(end=pl.col("start") + with_seconds(table, duration)[duration])
    for name in filter(_OTHER_UNITS.fullmatch, () if has("start") else headings):
        raise UserError(
            f"The column '{headings[name].rstrip('_')}' is not in seconds, so whole files would be "
            "used. Give spans as 'start' and 'end', in seconds."
        )
    refuse(
        table.filter(pl.max_horizontal("start", "end") > MAX_FILE_HOURS * 3600),
        f"These spans lie beyond {MAX_FILE_HOURS} hours, which is the limit for a file",
        "Give 'start' and 'end' in seconds, not in milliseconds or samples.",
    )
    if has("start") != has("end"):
        refuse(
            table.filter(pl.col("path").is_duplicated()),
            f"These rows cut a file up but have no '{'end' if has('start') else 'start'}'",
            "Name the two columns 'start' and 'end'.",
        )
    return table


def _with_splits(table: pl.DataFrame) -> pl.DataFrame:
    split = pl.col("split").str.to_lowercase().str.replace_all(r"\s+", "_")
    table = table.with_columns(split.replace(_SPLIT_SYNONYMS))
    if table["split"].null_count() < len(table):
        refuse(
            table.filter(pl.col("split").is_null()),
            "No split, though other rows have one",
            "Give every row a split, or remove the column to have splits made.",
        )
    refuse(
        table.filter(~pl.col("split").str.contains(r"^\w[\w.-]{0,99}$")).unique("split"),
        "A split's name becomes a file name, and this cannot",
        "Use letters, digits, '_', '.' and '-'.",
        show="split",
    )
    return table


def _with_ids(table: pl.DataFrame) -> pl.DataFrame:
    start, end = (pl.col(name).cast(pl.String) for name in ("start", "end"))
    span = pl.format("@{}-{}", start.fill_null("0.0"), end.fill_null("")).replace("@0.0-", "")
    table = table.with_columns(pl.col("id").fill_null(pl.col("path") + span).str.normalize())
    refuse(
        table.filter(pl.struct("split", "id").is_duplicated()).sort("id", maintain_order=True),
        "These clips are listed more than once in a split",
        "Delete the repeats, or give each row its own id.",
        show="id",
    )
    return table


def _with_vocal_spans(table: pl.DataFrame) -> pl.DataFrame:
    """Parse `1.5-4 9-12`, the JSON list `[[1.5, 4], [9, 12]]`, or `none`."""
    cell = pl.col("vocals")
    text = pl.when(cell.str.starts_with("[")).then(cell).otherwise(cell.str.replace_all(",", "."))
    numbers = text.str.extract_all(r"[0-9]+(?:\.[0-9]+)?").cast(pl.List(pl.Float64))
    starts, ends = numbers.list.gather_every(2), numbers.list.gather_every(2, offset=1)
    fault = "'vocals' is not a list of spans"
    next_step = "Write start-end pairs in seconds, such as 1.5-4 9-12, or 'none'."
    malformed = ~cell.str.contains(r"^(?i:none|[0-9\s.,;\[\]-]*)$") | (numbers.list.len() % 2 == 1)
    refuse(table.filter(malformed), fault, next_step)
    refuse(table.filter((ends - starts).list.min() <= 0), fault, next_step)
    pairs = pl.concat_list(pl.element().gather_every(2), pl.element().gather_every(2, offset=1))
    return table.with_columns(numbers.list.eval(pairs))
