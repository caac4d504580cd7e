"""`lidbench data ...`"""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from ... import UserError
from .output import Json, percent, report, table

app = typer.Typer(help="Prepare, fetch and check corpora.")
Columns = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[columns.ROLE=HEADING]...", help="As in a run, such as columns.speaker=TalkerId."
    ),
]


@app.command()
def prepare(
    corpus: Annotated[str, typer.Argument(help="The layout, such as slingua, kaldi or fleurs.")],
    source: Annotated[str, typer.Argument(help="The corpus's folder, or hf:org/name.")],
    out: Annotated[Path, typer.Option(help="The folder for the manifest.")],
    columns: Columns = None,
    download: Annotated[
        bool, typer.Option("--download", help="Slingua: fetch missing videos with yt-dlp.")
    ] = False,
    vocal_threshold: Annotated[
        float | None, typer.Option(help="Slingua: the singing probability that counts as vocals.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Write the manifest of a corpus in its publisher's layout."""
    from ...tasks import corpora

    threshold = corpora.VOCAL_THRESHOLD if vocal_threshold is None else vocal_threshold
    options = download, threshold, _choices(columns)
    _report_manifest(lambda: corpora.prepare(corpus, source, out, *options), as_json)


@app.command()
def fetch(
    name: Annotated[str, typer.Argument(help="fleurs-10min or fleurs-1h.")],
    languages: Annotated[str, typer.Option(help="A comma list, instead of the usual set.")] = "",
    out: Annotated[Path | None, typer.Option(help="[default: under LIDBENCH_HOME]")] = None,
    as_json: Json = False,
) -> None:
    """Download a small public corpus."""
    from ...tasks import corpora

    named = [language.strip() for language in languages.split(",") if language.strip()]
    _report_manifest(lambda: corpora.fetch(name, named, out), as_json)


def _report_manifest(write: Callable[[], Path], as_json: bool) -> None:
    from ...tasks.manifest.reader import read_manifest
    from ...tasks.protocol.facts import account_of

    def work() -> dict[str, Any]:
        path = write()
        corpus = read_manifest(path)
        counts = {"clips": len(corpus.clips), "languages": corpus.clips["language"].n_unique()}
        return {"manifest": str(path), **counts, "excluded": corpus.excluded, "notes": corpus.notes}

    def show(found: dict[str, Any]) -> None:
        size = f"{found['clips']:,} clips in {found['languages']} languages."
        print(size, *account_of(found), sep="\n")
        print(f"Use it with: data={shlex.quote(found['manifest'])}")

    report(work, as_json, show)


@app.command()
def check(
    manifest: Annotated[str, typer.Argument(help="Anything that data= takes.")],
    columns: Columns = None,
    skip_bad_audio: Annotated[
        bool, typer.Option("--skip-bad-audio", help="Check the rest, as skip_bad_audio=true would.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Say how a corpus is read, and show its sizes, shared speakers, source bias and leaks."""
    from ..._utils.files import home
    from ...tasks.protocol.checking import check_corpus

    choices = _choices(columns)
    report(lambda: check_corpus(manifest, home(), skip_bad_audio, choices), as_json, _show_audit)


def _choices(arguments: list[str] | None) -> dict[str, str]:
    choices = {}
    for argument in arguments or []:
        key, _, heading = argument.partition("=")
        if not (key.lower().startswith("columns.") and heading):
            raise UserError(
                f"'{argument}' is not columns.ROLE=HEADING. Name one corpus, and those."
            )
        choices[key.lower().removeprefix("columns.")] = heading
    return choices


def _show_audit(facts: dict[str, Any]) -> None:
    from ...tasks.protocol.facts import account_of

    audit, splits = facts["audit"], list(facts["splits"])
    cells = {
        (size["language"], size["split"]): f"{size['minutes']:,.1f} / {size['speakers'] or '-'}"
        for size in audit["sizes"]
    }
    languages = sorted({language for language, _ in cells})
    rows = ([name, *(cells.get((name, split)) for split in splits)] for name in languages)
    table(["language", *(f">{split}" for split in splits)], rows, "Minutes / speakers")
    print("", *account_of(facts), *facts["bad_audio"], sep="\n")
    untrained = sorted(set(languages) - set(facts["languages"]))
    if untrained and "train" in splits:
        print(f"Not in train, so scored as out-of-set: {', '.join(untrained)}.")
    for shared in audit["shared_speakers"]:
        one, other = shared["splits"]
        examples = ", ".join(shared["examples"][:3])
        print(f"{one} and {other} share {shared['speakers']:,} speaker(s), such as {examples}.")
    for split, rates in audit["source_predicts_language"].items():
        print(
            f"In {split}, the source alone gets {percent(rates['accuracy'])}% right "
            f"(the commonest language: {percent(rates['chance'])}%)."
        )
