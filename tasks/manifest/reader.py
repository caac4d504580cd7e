"""Manifests: one row per clip. Every corpus, whatever its layout, can be written as one."""

import os
from collections.abc import Set
from dataclasses import replace
from pathlib import Path

import msgspec
import polars as pl

from ... import UserError
from ..._utils.files import atomic, read_text, write_json
from .clips import FILE_COLUMNS, to_unlabelled_clips
from .corpus import Corpus, Listing, to_corpus
from .roles import Choices, check_choices_are_met, find_roles, parse_choices
from .tables import read_table


class _Sidecar(msgspec.Struct):
    name: str = ""
    official: bool = False
    excluded: dict[str, int] | None = None
    """Only of a manifest that lidbench prepared."""
    notes: list[str] = []
    columns: dict[str, str] = {}


def read_manifest(path: Path, choices: Choices | None = None) -> Corpus:
    return to_corpus(list_manifest(path, choices or {}), "manifest", choices or {})


def read_unlabelled(path: Path, choices: Choices) -> pl.DataFrame:
    """The clips of a manifest that need not give languages: see `to_unlabelled_clips`."""
    listing = list_manifest(path, choices, {"path"})
    check_choices_are_met(choices, listing.rows.drop("origin").columns)
    choices = {**listing.choices, **choices}
    return to_unlabelled_clips(listing.rows, listing.folder, listing.where, choices)


def list_manifest(
    path: Path, choices: Choices, required: Set[str] = frozenset({"path", "language"})
) -> Listing:
    path = Path(os.path.abspath(path))  # noqa: PTH100 - resolving a link would move its audio
    sidecar = _sidecar_path(path)
    try:
        text = read_text(sidecar) if sidecar.exists() else "{}"
        stated = msgspec.json.decode(text, type=_Sidecar)
    except msgspec.DecodeError as error:
        raise UserError(f"{sidecar} is damaged ({error}). Prepare the corpus again.") from error
    own = parse_choices(stated.columns)
    rows = read_table(path, lambda cells: required <= {*find_roles(cells, {**own, **choices})})
    name = stated.name or (path.parent.name if path.stem == "manifest" else path.stem)
    listing = Listing(name, rows, str(path), stated.official, stated.excluded or {}, stated.notes)
    # A reader has dealt with the tables around the corpus that it prepared.
    tables = [path] if stated.excluded is None else None
    return replace(listing, choices=own, folder=path.parent, tables=tables)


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
    stated = {"name": corpus.name, "official": corpus.official, "excluded": corpus.excluded}
    write_json(_sidecar_path(path), stated | {"notes": corpus.notes, "columns": corpus.declined})
    with atomic(path) as scratch:
        table.select(c.name for c in table if c.count() or not len(table)).write_csv(scratch)


def _sidecar_path(manifest: Path) -> Path:
    return manifest.with_suffix(".corpus.json")
