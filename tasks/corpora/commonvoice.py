"""Mozilla Common Voice: a folder per locale, with tab-separated lists and `clips/`."""

from pathlib import Path

import polars as pl

from ... import UserError
from ..manifest.corpus import Listing
from ..manifest.tables import read_columns, refuse
from .common import folders_containing, make_listing, numbered_lines

LAYOUT = "<locale>/{train,dev,test}.tsv or validated.tsv, and <locale>/clips/"
_SPLIT_LISTS = ("train.tsv", "dev.tsv", "test.tsv")
_VALIDATED = "validated.tsv"
_KEPT = ("client_id", "path", "sentence", "locale", "age", "gender", "accents", "accent", "variant")


def fits(folder: Path) -> bool:
    return bool(_locale_folders(folder))


def read(folder: Path, files: Path) -> Listing:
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
    return make_listing("commonvoice", pl.concat(tables, how="diagonal"), folder, official)


def _locale_folders(root: Path) -> list[Path]:
    folders = folders_containing(root, (*_SPLIT_LISTS, _VALIDATED), max_depth=2)
    return [f for f in folders if (f / "clips").is_dir() or (f / _VALIDATED).is_file()]


def _is_header(cells: list[str]) -> bool:
    return {"client_id", "path"} <= {cell.strip().lower() for cell in cells}


def _read_cells(path: Path, root: Path) -> pl.DataFrame:
    """Cells are taken as they stand: the sentences' quotes are text, and often unbalanced."""
    lines = numbered_lines(path, root)
    header_line = next((line for _, line in lines if _is_header(line.split("\t"))), None)
    if header_line is None:  # saved again by a program that does quote its cells
        table = read_columns(path, ("client_id", "path"), "Restore its first line.")
        return table.select("origin", *(name for name in _KEPT if name in table.columns))
    header = [name.strip().lower() for name in header_line.split("\t")]
    rows = pl.DataFrame(list(lines), {"origin": pl.String, "line": pl.String}, orient="row")
    rows = rows.filter(pl.col("line") != header_line)  # lists joined end to end repeat it
    rows = rows.select("origin", cells=pl.col("line").str.split("\t"))
    cells = pl.col("cells").list
    refuse(
        rows.filter(cells.len() > len(header)),
        "These rows have more cells than the header",
        "Remove the tabs from their sentences.",
    )
    kept = {n: cells.get(header.index(n), null_on_oob=True) for n in _KEPT if n in header}
    return rows.select("origin", **kept)


def _read_list(path: Path, root: Path) -> pl.DataFrame:
    rows = _read_cells(path, root)
    rows = rows.with_columns(pl.col(pl.String).str.strip_chars().replace("", None))
    name = pl.col("path")
    refuse(
        rows.filter(~name.str.contains(r"^(.+\.\w{3,4}|[0-9a-f]{32,})$").fill_null(False)),
        "These rows name no clip",
        "Join sentences that run over two lines, and delete rows that are not clips.",
    )
    # The first releases have no `locale` column, and list their clips without a suffix.
    locale = pl.col("locale") if "locale" in rows.columns else pl.lit(None, pl.String)
    usual_locale = locale.drop_nulls().mode().min().fill_null(path.parent.name)
    file_name = pl.when(name.str.contains(".", literal=True)).then(name).otherwise(name + ".mp3")
    rows = rows.with_columns(
        id=file_name.str.replace(r"\.\w+$", ""),
        path=pl.lit(f"{path.parent}/clips/") + file_name,
        language=locale.fill_null(usual_locale),
    )
    renames = {"client_id": "speaker", "sentence": "text"}
    return rows.drop("locale", strict=False).rename(renames, strict=False)
