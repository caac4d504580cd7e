"""Audio in folders: one for each language, or any with a `metadata.csv` that lists the files."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import polars as pl

from ... import UserError
from ..manifest import labels
from ..manifest.corpus import Listing
from ..manifest.roles import Choices, find_roles
from ..manifest.side_tables import side_tables
from ..manifest.spelling import split_in_name
from ..manifest.tables import read_table
from .common import files_under, folders_containing, make_listing, split_names, subfolders

LAYOUT = (
    "audio under two or more of <language>/, <split>/<language>/ or <language>/<split>/, "
    "or a metadata.csv"
)
_METADATA = tuple(f"metadata.{suffix}" for suffix in ("csv", "tsv", "jsonl", "parquet"))
_FOLDER = "folder"
"""The column of the folder that would be the language."""


def fits(folder: Path) -> bool:
    candidates = _with_audio(folder)
    if _are_splits(candidates):
        candidates = [language for split in candidates for language in _with_audio(split)]
    return len({language.name for language in candidates}) > 1 or bool(_metadata_files(folder))


def read(folder: Path, files: Path, choices: Choices) -> Listing:
    found = _audio_files(folder)
    tables = {file: _read_metadata(file, folder, choices) for file in _metadata_files(folder)}
    rows, unlisted = found.drop_nulls(_FOLDER), "the language folders"
    listed = pl.concat([found.select("path").clear(), *tables.values()], how="diagonal")
    if "language" in find_roles(listed.columns, choices):
        rows, unlisted = _joined(listed, found, choices), "metadata"
    elif len(listed := listed.join(rows, on="path", how="semi")):
        # It only adds to the folders, so audio that it leaves out still counts.
        rest = rows.join(listed, on="path", how="anti").select("path", "origin")
        rows = _joined(pl.concat([listed, rest], how="diagonal"), found, choices)
    else:
        tables = {}
    excluded = {f"audio files outside {unlisted}": len(found.join(rows, on="path", how="anti"))}
    in_use = _with_splits(rows, folder)
    excluded["audio files of further training folders"] = len(rows) - len(in_use)
    by_folder = "language" not in find_roles(in_use.columns, choices)
    if by_folder:
        _check_no_table_knows_better(in_use, folder, list(tables))
    in_use = in_use.drop("_split").with_columns(pl.col("path").str.strip_prefix(f"{folder}/"))
    listing = make_listing(folder.name, in_use, folder, excluded=excluded)
    own = {"language": _FOLDER} if by_folder else {}
    return replace(listing, choices=own, folder=folder, tables=list(tables))


def _audio_files(folder: Path) -> pl.DataFrame:
    splits_first = _are_splits(_with_audio(folder))
    rows = []
    for path in sorted(files_under(folder)):
        relative = path.removeprefix(f"{folder}/")
        names = relative.split("/")[:-1]
        has_split = splits_first or (len(names) > 1 and _is_split_name(names[1]))
        split = names.pop(0 if splits_first else 1) if names and has_split else None
        rows.append((relative, path, split, *[*names, None, None][:2]))
    columns = dict.fromkeys(["id", "path", "_split", _FOLDER, "speaker"], pl.String)
    # A language's only subfolder (`wav`, `clips`) is not a speaker.
    is_speaker = pl.col("speaker").drop_nulls().n_unique().over(_FOLDER) > 1
    table = pl.DataFrame(rows, columns, orient="row")
    return table.with_columns(speaker=pl.when(is_speaker).then("speaker"), origin="id")


def _metadata_files(root: Path) -> list[Path]:
    folders = folders_containing(root, _METADATA, max_depth=2)
    files = [folder / name for folder in folders for name in _METADATA if (folder / name).is_file()]
    return list(filter(_lists_files, files))


def _lists_files(file: Path) -> bool:
    with suppress(UserError):  # it is then one of the tables beside the audio
        return "path" in find_roles(_read_table(file, {}).columns, {})
    return False


def _read_table(file: Path, choices: Choices) -> pl.DataFrame:
    return read_table(file, lambda cells: "path" in find_roles(cells, choices))


def _read_metadata(file: Path, root: Path, choices: Choices) -> pl.DataFrame:
    """With `path` in place of the column of file names, which start at the table's folder."""
    table = _read_table(file, choices)
    heading = find_roles(table.columns, choices)["path"]
    names = table[heading].str.strip_chars().str.replace_all("\\", "/", literal=True)
    paths = [name and os.path.normpath(file.parent / name) for name in names]
    place = f"{file.parent.relative_to(root)}/".removeprefix("./")
    return table.drop(heading).with_columns(
        path=pl.Series(paths, dtype=pl.String), origin=place + pl.col("origin")
    )


def _joined(rows: pl.DataFrame, found: pl.DataFrame, choices: Choices) -> pl.DataFrame:
    """Add to the table's rows what it leaves to the folders."""
    roles = find_roles(rows.columns, choices)
    left = [name for name in (_FOLDER, "speaker") if name not in (*roles, *rows.columns)]
    added = found.select("path", "_split", *left)
    if "split" in roles:
        added = added.with_columns(_split=pl.lit(None, pl.String))
    if "language" in roles and not _are_languages(found):
        added = added.rename({"speaker": "subfolder"}, strict=False)
    rows = rows.join(added, on="path", how="left", maintain_order="left")
    return rows.select(column for column in rows if column.count() or column.name == "_split")


def _are_languages(rows: pl.DataFrame) -> bool:
    names = rows.get_column(_FOLDER, default=pl.Series([])).drop_nulls().unique()
    return len(names) > 1 and all(map(labels.standard, names))


def _with_splits(rows: pl.DataFrame, root: Path) -> pl.DataFrame:
    splits = split_names(rows["_split"].drop_nulls().unique(), root)
    if not splits:
        return rows
    if rows["_split"].has_nulls():
        raise UserError.listing(
            "These files are in no split's folder, though others are",
            rows.filter(pl.col("_split").is_null())["origin"].to_list(),
            "Move them into train, dev or test.",
        )
    in_use = rows.filter(pl.col("_split").is_in(list(splits)))
    return in_use.with_columns(split=pl.col("_split").replace(splits))


def _check_no_table_knows_better(rows: pl.DataFrame, root: Path, used: list[Path]) -> None:
    """Any folder's name will do for a class, unless a table lists the audio."""
    others = side_tables(rows.with_columns(id="path"), root, used)
    if _are_languages(rows):
        rivals = [table.path for table in others if table.has_languages]
    else:
        rivals = [
            *used,
            *(table.path for table in others if table.has_languages or table.may_hold_classes),
        ]
    if rivals:
        raise UserError(
            f"{rivals[0]} lists this audio, so the folders' names may not be the languages. Name "
            "the table as the corpus, with columns.language=HEADING if it has no 'language' "
            f"column, or add columns.language={_FOLDER} to use the folders."
        )


def _with_audio(folder: Path) -> list[Path]:
    return [child for child in subfolders(folder) if next(files_under(child), None)]


def _are_splits(folders: list[Path]) -> bool:
    return any(_is_split_name(folder.name) for folder in folders)


def _is_split_name(name: str) -> bool:
    """`test` and `test_noisy`, but not a singer called `Val Smith`."""
    first_word = name.replace("-", "_").partition("_")[0]
    return first_word.isalnum() and split_in_name(first_word) is not None
