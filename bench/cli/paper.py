"""`lidbench table` and `lidbench plot`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ... import UserError
from .output import Json, report

app = typer.Typer()
_Folders = Annotated[list[Path] | None, typer.Argument(help="[default: runs]")]
_Only = Annotated[
    list[str] | None,
    typer.Option(
        metavar="KEY=A,B", help="Keep the rows with one of these values. May be repeated."
    ),
]
_Name = Annotated[
    list[str] | None,
    typer.Option(
        metavar="OLD=NEW",
        help="Rename a row, column or legend entry. NEW follows the last =. May be repeated.",
    ),
]
_Spread = Annotated[
    str, typer.Option(help="seeds (their standard deviation), or interval (the board's 95%).")
]
_SPLITS = "Such as test,test@3s,dev."
_WIDTHS = "column (7.7 cm), page (12.1 cm), wide (16 cm, over two columns), or a length as 8.5cm."


@app.command()
def table(
    folders: _Folders = None,
    out: Annotated[
        Path | None, typer.Option(help="A .tex, .md or .csv file. [default: print Markdown]")
    ] = None,
    rows: Annotated[
        str | None, typer.Option(metavar="KEY", help="A row for each value of this swept key.")
    ] = None,
    metric: Annotated[
        str | None, typer.Option(help="Such as accuracy,cavg. [default: the task's first]")
    ] = None,
    split: Annotated[str | None, typer.Option(help=f"{_SPLITS} [default: the clean ones]")] = None,
    only: _Only = None,
    name: _Name = None,
    spread: _Spread = "seeds",
    width: Annotated[
        str | None, typer.Option(help=f"{_WIDTHS} [default: column if it fits, else page]")
    ] = None,
    caption: Annotated[
        str | None, typer.Option(help="Plain text. How to read the cells moves to the notes.")
    ] = None,
    label: Annotated[
        str | None, typer.Option(help="For LaTeX. [default: tab: and the file's name]")
    ] = None,
    as_json: Json = False,
) -> None:
    """Write a paper's table of systems by splits, with the best and its ties in bold."""
    from ..api import paper

    def work() -> dict[str, Any]:
        return paper.table(
            *folders or (), out=out, rows=rows, metrics=metric or (), splits=split or (),
            only=_pairs(only), names=_names(name), spread=spread, width=width, caption=caption,
            label=label,
        )  # fmt: skip

    def show(made: dict[str, Any]) -> None:
        print(f"Table: {made['file']}" if out else made["markdown"].rstrip())

    report(work, as_json, show)


@app.command()
def plot(
    x: Annotated[
        str, typer.Option("--x", metavar="KEY", help="A swept key, or cost, size or time.")
    ],
    out: Annotated[Path, typer.Option(help="A .pdf, .svg or .png file.")],
    folders: _Folders = None,
    metric: Annotated[str | None, typer.Option(help="[default: the task's first]")] = None,
    split: Annotated[
        str | None, typer.Option(help=f"{_SPLITS} [default: the first with new voices]")
    ] = None,
    only: _Only = None,
    name: _Name = None,
    spread: _Spread = "interval",
    width: Annotated[str, typer.Option(help=_WIDTHS)] = "column",
    as_json: Json = False,
) -> None:
    """Draw a paper's figure of a metric against a swept key, and print a caption for it."""
    from ..._utils.wording import printable
    from ..api import paper

    def work() -> dict[str, Any]:
        return paper.plot(
            *folders or (), x=x, out=out, metric=metric, splits=split or (), only=_pairs(only),
            names=_names(name), spread=spread, width=width,
        )  # fmt: skip

    report(work, as_json, lambda made: print(f"{printable(made['caption'])}\nPlot: {made['file']}"))


def _pairs(texts: list[str] | None) -> dict[str, str]:
    pairs = {}
    for text in texts or ():
        key, _, values = text.partition("=")
        if not values or key in pairs:
            raise UserError(f"Cannot use --only {text}. Give each key once, as KEY=A or KEY=A,B.")
        pairs[key] = values
    return pairs


def _names(texts: list[str] | None) -> dict[str, str]:
    names = {}
    for text in texts or ():
        old, _, new = text.rpartition("=")  # a system's name has = of its own
        if not old or old in names:
            raise UserError(f"Cannot use --name {text}. Give each name once, as OLD=NEW.")
        names[old] = new
    return names
