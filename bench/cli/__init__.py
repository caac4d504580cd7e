"""The `lidbench` command. Each command imports what it needs when it runs, so help is instant.

Exit 0: done. Exit 2: the input is wrong. Exit 1: a run or some cells failed. Exit 130: Ctrl-C.
"""

import sys
from typing import Annotated

import typer

from ... import UserError, __version__
from ..._utils.errors import is_explained, reason
from ..._utils.memory import keep_freed_memory
from . import cache, data, experiments, lyrics, results, upstream
from .interrupt import interruptible

app = typer.Typer(
    help="Which speech front-end is best at telling languages apart, and is the difference real?",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for commands in (experiments, results, lyrics):
    app.add_typer(commands.app)
for group in (upstream, data, cache):
    app.add_typer(group.app, name=group.__name__.rpartition(".")[2], no_args_is_help=True)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(__version__)
        raise typer.Exit


@app.callback()
def _options(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    if context.invoked_subcommand != "speed":  # which times libraries as their users get them
        keep_freed_memory()


def main(arguments: list[str] | None = None) -> None:
    try:
        with interruptible():
            app(arguments, prog_name="lidbench")
    except Exception as error:
        if not is_explained(error):
            raise
        print(f"Error: {reason(error)}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)
