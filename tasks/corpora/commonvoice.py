"""Mozilla Common Voice: a folder per locale, with tab-separated lists and `clips/`."""

from pathlib import Path

import polars as pl

from ... import UserError
from ..manifest import Corpus, refuse
from .common import assemble, folders_holding, numbered_lines

LAYOUT = "<locale>/{train,dev,test}.tsv or validated.tsv, and <locale>/clips/"
_SPLIT_LISTS = ("train.tsv", "dev.tsv", "test.tsv")
_VALIDATED = "validated.tsv"
_KEPT = ("client_id", "path", "sentence", "locale", "age", "gender", "accents", "accent", "variant")


def fits(folder: Path) -> bool:
    return bool(_locale_folders(folder))


def read(folder: Path, files: Path) -> Corpus:
    lists = {
        locale: [name for name in _SPLIT_LISTS if (locale / name).is_file()]
        for locale in _locale_folders(folder)
    }
    official = any(lists.values())
    if official and (unsplit := [str(locale) for locale, names in lists.items() if not names]):
        raise UserError.listing(
            f"These locales have only {_VALIDATED}, while others have train, dev and test lists",
            unsplit,
            "Add their lists, or move them out of the corpus.",
        )
    tables = [
        _read_list(locale / name, folder).with_columns(
            split=pl.lit(name.removesuffix(".tsv") if official else None, pl.String)
        )
        for locale, names in lists.items()
        for name in names or [_VALIDATED]
    ]
    return assemble("commonvoice", pl.concat(tables, how="diagonal"), folder, official)


def _locale_folders(root: Path) -> list[Path]:
    folders = folders_holding(root, (*_SPLIT_LISTS, _VALIDATED), max_depth=2)
    return [f for f in folders if (f / "clips").is_dir() or (f / _VALIDATED).is_file()]


def _read_list(path: Path, root: Path) -> pl.DataFrame:
    """Cells are taken as they stand: the sentences' quotes are text, and often unbalanced."""
    lines = numbered_lines(path, root)
    for _, header_line in lines:
        header = [name.strip().lower() for name in header_line.split("\t")]
        if {"client_id", "path"} <= set(header):
            break
    else:
        raise UserError(
            f"{path} has no header with 'client_id' and 'path', unquoted and between tabs. "
            "Use the list as Common Voice publishes it, or save it as tab-separated text."
        )
    rows = pl.DataFrame(list(lines), {"origin": pl.String, "line": pl.String}, orient="row")
    rows = rows.filter(pl.col("line") != header_line)  # lists joined end to end repeat it
    cells = pl.col("line").str.strip_chars_end().str.split("\t")
    refuse(
        rows.filter(cells.list.len() > len(header)),
        "These rows have more cells than the header",
        "Remove the tabs from their sentences.",
    )
    rows = rows.with_columns(cells=cells).select(
        "origin",
        *(
            pl.col("cells").list.get(header.index(name), null_on_oob=True).alias(name)
            for name in _KEPT
            if name in header
        ),
    )
    rows = rows.with_columns(pl.col(pl.String).str.strip_chars().replace("", None))
    name = pl.col("path")
    refuse(
        rows.filter(~name.str.contains(r"^(.+\.\w{3,4}|[0-9a-f]{32,})$").fill_null(False)),
        "These rows name no clip",
        "Join sentences that run over two lines, and delete rows that are not clips.",
    )
    locales = rows["locale"].drop_nulls().mode().sort() if "locale" in header else []
    locale = pl.col("locale") if "locale" in header else pl.lit(None, pl.String)
    # The first releases list their clips without a suffix.
    file_name = pl.when(name.str.contains(".", literal=True)).then(name).otherwise(name + ".mp3")
    rows = rows.with_columns(
        id=file_name.str.replace(r"\.\w+$", ""),
        path=pl.lit(f"{path.parent}/clips/") + file_name,
        language=locale.fill_null(next(iter(locales), path.parent.name)),
    )
    renames = {"client_id": "speaker", "sentence": "text"}
    return rows.drop("locale", strict=False).rename(renames, strict=False)
