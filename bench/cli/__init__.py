"""The `lidbench` command. Each command imports what it needs when it runs, so help is instant.

Exit 0: done. Exit 2: the input is wrong. Exit 1: a run or some cells failed. Exit 130: Ctrl-C.
"""

import sys
from typing import Annotated, Any

import typer

from ... import UserError, __version__
from ..._utils.errors import is_explained, reason
from ..._utils.memory import keep_freed_memory
from . import (
    attribution,
    cache,
    data,
    experiments,
    export,
    leaderboard,
    lyrics,
    paper,
    prediction,
    results,
    upstream,
    verify,
)
from .interrupt import interruptible

app = typer.Typer(
    help="Which speech front-end is best at telling languages apart, and is the difference real?",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for commands in (
    experiments,
    leaderboard,
    paper,
    results,
    prediction,
    export,
    attribution,
    lyrics,
    verify,
):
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


def _check_options_once(arguments: list[str]) -> None:
    """Of an option that is given twice, typer would keep the last."""
    command: Any = typer.main.get_command(app)
    for word in arguments[:2]:
        command = getattr(command, "commands", {}).get(word, command)
    names = [word.partition("=")[0] for word in arguments if word.startswith("--")]
    for option in command.params:
        if names.count(option.opts[0]) > 1 and not (option.multiple or option.is_flag):
            raise UserError(f"{option.opts[0]} is given twice. Keep one.")


def main(arguments: list[str] | None = None) -> None:
    try:
        with interruptible():
            _check_options_once(sys.argv[1:] if arguments is None else arguments)
            app(arguments, prog_name="lidbench")
    except Exception as error:
        if not is_explained(error):
            raise
        print(f"Error: {reason(error)}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)
