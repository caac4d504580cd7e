"""`lidbench align`, and how a lyrics task's scores are shown."""

from pathlib import Path
from typing import Annotated

import typer

from .output import Json, Trust, report, table

app = typer.Typer()


@app.command()
def align(
    audio: Annotated[Path, typer.Argument(metavar="AUDIO")],
    lyrics: Annotated[Path, typer.Argument(metavar="LYRICS")],
    settings: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...")] = None,
    out: Annotated[
        list[Path] | None, typer.Option(help="A .json, .csv, .lrc or .TextGrid file; repeatable.")
    ] = None,
    segments: Annotated[Path | None, typer.Option(help="Write the lines as a manifest.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Align lyrics that do not fit.")] = False,
    trust: Trust = False,
    as_json: Json = False,
) -> None:
    """Time each word of a song. Keys: upstream, run, language, separate, precision, device."""
    from ..alignment.formats import TimedWord, lines_of
    from ..api import alignment as api

    def work() -> list[TimedWord]:
        options = {"out": out or [], "segments": segments, "force": force, "trust": trust}
        return api.align(audio, lyrics, *settings or [], **options)

    def show(words: list[TimedWord]) -> None:
        rows = ([f"{line.start:.2f}", f"{line.end:.2f}", line.text] for line in lines_of(words))
        table([">start", ">end", "line"], rows)

    report(work, as_json, show)
