"""A folder per language, with optional folders for splits and speakers."""

from pathlib import Path

import polars as pl

from ... import UserError
from ..manifest.reader import Corpus
from .common import files_under, make_corpus, split_in_name, split_names, subfolders

LAYOUT = "audio under two or more of <language>/, <split>/<language>/ or <language>/<split>/"


def fits(folder: Path) -> bool:
    candidates = _with_audio(folder)
    if _are_splits(candidates):
        candidates = [language for split in candidates for language in _with_audio(split)]
    return len({language.name for language in candidates}) > 1


def read(folder: Path, files: Path) -> Corpus:
    paths = sorted(files_under(folder))
    splits_first = _are_splits(_with_audio(folder))
    rows = []
    for path in paths:
        relative = path.removeprefix(f"{folder}/")
        names = relative.split("/")[:-1]
        has_split = splits_first or (len(names) > 1 and _is_split_name(names[1]))
        split = names.pop(0 if splits_first else 1) if names and has_split else None
        if names:
            rows.append((relative, path, names[0], split, names[1] if len(names) > 1 else None))
    columns = dict.fromkeys(["id", "path", "language", "split", "speaker"], pl.String)
    table = pl.DataFrame(rows, columns, orient="row")
    excluded = {"audio files outside the language folders": len(paths) - len(table)}

    splits = split_names(table["split"].drop_nulls().unique(), folder)
    if splits and table["split"].has_nulls():
        raise UserError.listing(
            "These files are in no split's folder, though others are",
            table.filter(pl.col("split").is_null())["id"].to_list(),
            "Move them into train, dev or test.",
        )
    in_use = table.remove(~pl.col("split").is_in(list(splits)))
    excluded["audio files of further training folders"] = len(table) - len(in_use)
    # A language's only subfolder (`wav`, `clips`) is not a speaker.
    is_speaker = pl.col("speaker").drop_nulls().n_unique().over("language") > 1
    table = in_use.with_columns(
        pl.col("split").replace(splits), speaker=pl.when(is_speaker).then("speaker"), origin="id"
    )
    return make_corpus(folder.name, table, folder, excluded=excluded)


def _with_audio(folder: Path) -> list[Path]:
    return [child for child in subfolders(folder) if next(files_under(child), None)]


def _are_splits(folders: list[Path]) -> bool:
    return any(_is_split_name(folder.name) for folder in folders)


def _is_split_name(name: str) -> bool:
    """`test` and `test_noisy`, but not a singer called `Val Smith`."""
    first_word = name.replace("-", "_").partition("_")[0]
    return first_word.isalnum() and split_in_name(first_word) is not None
