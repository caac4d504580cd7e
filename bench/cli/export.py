"""`lidbench export`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ... import UserError
from .output import Json, Run, Trust, report, split_keys

app = typer.Typer()


@app.command()
def export(
    run: Run,
    out: Annotated[Path, typer.Option(metavar="FILE.onnx", help="The file to write.")],
    keys: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...")] = None,
    trust: Trust = False,
    as_json: Json = False,
) -> None:
    """Write a run as one ONNX file, from a 16 kHz wave to the languages' probabilities."""
    from ..api import exporting

    others, settings = split_keys(keys)
    if others:
        raise UserError(f"'{others[0]}' is no KEY=VALUE. Export one run at a time.")
    if "out" in settings:
        raise UserError("out= is no key of export. Name the file with --out alone.")
    report(lambda: exporting.export(run, out, trust, **settings), as_json, _show)


def _show(file: dict[str, Any]) -> None:
    print(
        f"Wrote {file['path']}: {file['bytes'] / 1e6:,.1f} MB, {len(file['languages'])} languages. "
        f"On the test speech it is within {file['largest_difference']:.1g} of the run in fp32."
    )
