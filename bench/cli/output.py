"""What the commands share: their usual arguments, and printing to stdout."""

import json
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import redirect_stdout
from typing import Annotated, Any, TypeVar

import typer

from ... import UserError

Json = Annotated[bool, typer.Option("--json", help="Print one JSON document instead of tables.")]
Settings = Annotated[
    list[str] | None, typer.Argument(metavar="[FILE.yaml] [KEY=VALUE]...", show_default=False)
]
RUN_HELP = "A run folder, or a system's name: in quotes, and as FOLDER/NAME if not under runs."
Run = Annotated[str, typer.Argument(help=RUN_HELP, show_default=False)]
Trust = Annotated[bool, typer.Option("--trust", help="Run the plugin code that the run names.")]
Document = TypeVar("Document")
# Of the Python functions to which the keys are passed as keywords.
_PARAMETERS = {"run", "audio", "minutes", "trust"}


def report(
    work: Callable[[], Document], as_json: bool, show: Callable[[Document], None]
) -> Document:
    """Do the work with stdout kept clear of what libraries and plugins print, then show it."""
    with redirect_stdout(sys.stderr):
        document = work()
    if as_json:
        print(json.dumps(document, indent=1, default=str))
    else:
        show(document)
    return document


def table(headings: Sequence[str], rows: Iterable[Sequence[Any]], title: str | None = None) -> None:
    """Headings that start with `>` are set right, for numbers."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    columns = [
        Column(name.lstrip(">"), justify="right" if name[:1] == ">" else "left", overflow="fold")
        for name in headings
    ]
    grid = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for row in rows:
        grid.add_row(*("-" if cell is None else str(cell) for cell in row))
    # In a pipe or a log, no path or name is broken across lines.
    width = None if sys.stdout.isatty() else 10_000
    console = Console(markup=False, highlight=False, emoji=False, width=width)
    console.print()
    if title:
        console.print(title, style="bold")
    console.print(grid)


def percent(fraction: float | None) -> str | None:
    return None if fraction is None else f"{100 * fraction:.1f}"


def split_keys(
    arguments: Sequence[str] | None, parameters: Iterable[str] = ()
) -> tuple[list[str], dict[str, Any]]:
    """Separate `key=value` from other arguments; a file's or a system's name may hold `=` too."""
    from ..._utils.files import names_path
    from ..config.settings import read_pairs

    others, pairs = [], []
    for text in arguments or []:
        is_pair = re.match(r"\s*[\w.-]*\s*=", text) and not names_path(text)
        (pairs if is_pair else others).append(text)
    settings = read_pairs(pairs)
    for key in settings.keys() & {*_PARAMETERS, *parameters}:
        raise UserError(f"{key}= is no key. This command's --help shows its options.")
    return others, settings
