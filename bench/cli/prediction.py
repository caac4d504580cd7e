"""`lidbench predict`."""

import sys
from collections import Counter
from inspect import signature
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import typer

from ... import UserError
from .output import Json, Run, Trust, percent, report, split_keys, table

app = typer.Typer()
_STEP_SECONDS = 10


def _option(text: str, metavar: str | None = None) -> Any:
    return typer.Option(help=text, metavar=metavar, show_default=False)


@app.command()
def predict(
    run: Run,
    audio: Annotated[list[str], typer.Argument(metavar="AUDIO_OR_MANIFEST... [KEY=VALUE]...")],
    out: Annotated[
        Path | None, _option("A .csv of the clips, which is resumed, or a .rttm of turns.", "FILE")
    ] = None,
    languages: Annotated[str | None, _option("Answer only with these.", "de,fr")] = None,
    priors: Annotated[
        str | None, _option("Expected shares. The others share the rest.", "de=0.7,fr=0.2")
    ] = None,
    reject: Annotated[
        float | None,
        _option("The share of dev that would be `unknown`; 0 for none. [default: 0.05]", "SHARE"),
    ] = None,
    segments: Annotated[
        bool, typer.Option("--segments", help="Also find when each language is spoken.")
    ] = False,
    reference: Annotated[Path | None, _option("Score the turns against an RTTM.", "FILE")] = None,
    timeline: Annotated[
        bool, typer.Option("--timeline", help="Also give the language of equal stretches.")
    ] = False,
    step: Annotated[
        float | None, _option(f"The timeline's step. [default: {_STEP_SECONDS}]", "SECONDS")
    ] = None,
    confident: Annotated[
        Path | None, _option("Write a manifest of the sure clips.", "FILE")
    ] = None,
    contradicted: Annotated[
        Path | None, _option("List the labels that it is sure are wrong.", "FILE")
    ] = None,
    min_probability: Annotated[float | None, _option("What is sure. [default: 0.9]", "P")] = None,
    trust: Trust = False,
    as_json: Json = False,
) -> None:
    """Tell the language, or the text, of audio files and of those in folders and manifests.

    Each clip is `ok`, `no_speech`, `unknown` or, if it cannot be read, `error`, which exits with 1.
    """
    from ..api import prediction

    if step is not None and not timeline:
        raise UserError("--step is not used without --timeline. Add that, or leave it out.")
    sources, keys = split_keys(audio, signature(prediction.predict).parameters)
    keys |= {"languages": languages, "priors": priors, "segments": segments, "out": out}
    keys |= {"reference": reference, "confident": confident, "contradicted": contradicted}
    keys |= {"min_probability": min_probability, "reject": reject}
    seconds = _STEP_SECONDS if timeline and step is None else step

    def show(verdicts: list[dict[str, Any]]) -> None:
        if not out:
            _show_verdicts(verdicts)
        _show_errors([verdict for verdict in verdicts if "diarisation" in verdict])
        counts = Counter(verdict["status"] for verdict in verdicts).most_common()
        if out or verdicts[1:]:
            print("\n" + ", ".join(f"{count:,} {status}" for status, count in counts), end="")
            print(f". Written to {out}." if out else ".")

    verdicts = report(
        lambda: prediction.predict(run, sources, seconds, trust, **keys), as_json, show
    )
    if faults := [f"{each['path']}: {each['error']}" for each in verdicts if "error" in each]:
        fault = f"{len(faults):,} of {len(verdicts):,} clips have no verdict"
        print(
            UserError.listing(fault, faults, "Mend them, and repeat the command."), file=sys.stderr
        )
        raise typer.Exit(1)


def _show_verdicts(verdicts: list[dict[str, Any]]) -> None:
    has_text = any("text" in verdict for verdict in verdicts)
    has_languages = not has_text or any(verdict["probabilities"] for verdict in verdicts)

    def cells(name: str, verdict: dict[str, Any]) -> list[Any]:
        status, shares = verdict.get("status", "ok"), verdict.get("probabilities", {})
        top = islice(shares.items(), 3 * (verdict["language"] is not None))
        likeliest = ", ".join(f"{language} {share:.2f}" for language, share in top)
        answer = verdict["language"] if status == "ok" else status
        return [
            name,
            *[answer, likeliest] * has_languages,
            *[verdict.get("text", verdict.get("error", ""))] * has_text,
        ]

    rows = []
    for verdict in verdicts:
        rows.append(cells(_name(verdict), verdict))
        for part in verdict.get("timeline") or verdict.get("segments", []):
            rows.append(cells(f"  {part['start']:.1f} to {part['end']:.1f} s", part))
    table(["audio", *["language", "probabilities"] * has_languages, *["text"] * has_text], rows)


def _name(verdict: dict[str, Any]) -> str:
    span = "-".join(f"{verdict[side]:g}" if side in verdict else "" for side in ("start", "end"))
    return verdict["path"] + f" {span} s" * (span != "-")


def _show_errors(scored: list[dict[str, Any]]) -> None:
    from ...tasks.metrics.diarisation import RATES, pooled

    errors = [(_name(verdict), verdict["diarisation"]) for verdict in scored]
    errors += [("all", pooled(error for _, error in errors))] if errors[1:] else []
    if errors:
        headings = ["audio", ">DER", ">by name", ">missed", ">false alarm"]
        rows = ([name, *(percent(error[rate]) for rate in RATES)] for name, error in errors)
        table(headings, rows, "Diarisation error (%)")
