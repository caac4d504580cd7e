"""Hugging Face datasets: on the Hub, as Parquet files, or saved to disk."""

from dataclasses import replace
from pathlib import Path

import polars as pl

from ..manifest import labels
from ..manifest.corpus import Listing
from ..manifest.roles import SPAN, find_roles
from ..manifest.spans import cuts_files
from . import fleurs, hf_rows, ml_superb2
from .common import make_listing, split_names
from .hf_rows import AUDIO, CONFIG, ORIGIN, PART

LAYOUT = "Parquet files with an audio column, or what `save_to_disk` writes"
_LANGUAGE_COLUMNS = ("language", "lang", "language_code", "locale", "language_id", "lang_id")
_TEXT_COLUMNS = ("text", "raw_transcription", "sentence", "transcription", "transcript")
# These would mean something else in a manifest, and are kept with a trailing underscore.
_RESERVED_COLUMNS = {"path", "origin", "lyrics", "words", "vocals", "track"}

fits = hf_rows.is_local_dataset


def read(source: Path | str, configs: list[str], files: Path) -> Listing:
    rows = hf_rows.read_rows(source, configs, files)
    if ml_superb2.is_ml_superb2(rows):
        return ml_superb2.from_rows(rows, source)
    name = _name(source)
    rows = rows.rename({c: f"{c}_" for c in rows.columns if c.lower() in _RESERVED_COLUMNS})
    rows, language = _with_language(_with_ids(rows), name)
    if text := _first_column(rows, _TEXT_COLUMNS):
        rows = rows.rename({text: "text"})

    splits = split_names(rows[PART].unique(), source)
    in_use = rows.filter(pl.col(PART).is_in(list(splits)))
    if name == "commonvoice":  # its other "splits" are unchecked, rejected or repeated clips
        in_use = in_use.remove(pl.col(PART).is_in(["other", "invalidated", "validated"]))
    has_splits = any(splits.values())
    if has_splits:
        in_use = in_use.with_columns(split=pl.col(PART).replace(splits))
    with_audio = in_use.drop_nulls(AUDIO)
    labelled = with_audio.filter(pl.col(language or AUDIO).str.strip_chars() != "")
    excluded = {
        "rows of splits that are not used": len(rows) - len(in_use),
        "rows with no audio": len(in_use) - len(with_audio),
        "rows with no language": len(with_audio) - len(labelled),
    }
    table = labelled.rename({AUDIO: "path", ORIGIN: "origin"}).drop(CONFIG, PART)
    official = has_splits and (isinstance(source, str) or name in ("fleurs", "commonvoice"))
    listing = make_listing(name, _without_foreign_times(table), source, official, excluded)
    return replace(listing, choices={"language": language} if language else {})


def _name(source: Path | str) -> str:
    name = Path(source).name.lower().removesuffix(".parquet")
    return "commonvoice" if name.startswith("common_voice") else name


def _first_column(rows: pl.DataFrame, names: tuple[str, ...]) -> str | None:
    columns = {column.lower(): column for column in sorted(rows.columns)}
    return next((columns[name] for name in names if name in columns), None)


def _with_language(rows: pl.DataFrame, name: str) -> tuple[pl.DataFrame, str | None]:
    """The language is in a column of that name, else in the config's name, else in `label`."""
    configs = rows[CONFIG].unique().to_list()
    if name == "fleurs" and all(config in fleurs.CONFIGS for config in configs):
        codes = {config: fleurs.language_of(config) for config in configs}
        return rows.with_columns(language=pl.col(CONFIG).replace(codes)), "language"
    column = _first_column(rows, _LANGUAGE_COLUMNS)
    if column is None and all(config and labels.standard(config) for config in configs):
        return rows.with_columns(language=CONFIG), "language"
    return rows, column or _first_column(rows, ("label",))


def _without_foreign_times(rows: pl.DataFrame) -> pl.DataFrame:
    """A dataset's audio is mostly cut already, and its times refer to some other recording."""
    roles = find_roles(rows.columns, {})
    times = {role: rows[roles[role]] for role in SPAN if role in roles}
    if times.keys() <= {"duration"} or cuts_files(rows, times):
        return rows
    aside = {times[side].name: f"{times[side].name}_" for side in times.keys() - {"duration"}}
    return _without_foreign_times(rows.rename(aside))


def _with_ids(rows: pl.DataFrame) -> pl.DataFrame:
    """Use row numbers as ids where the dataset's own are missing or, as in FLEURS, repeat."""
    has_ids = "id" in rows.columns and not rows["id"].has_nulls()
    if has_ids and rows["id"].is_unique().all():
        return rows
    place = pl.col(ORIGIN).str.replace(" row ", "/")
    return rows.rename({"id": "id_"}, strict=False).with_columns(id=place)
