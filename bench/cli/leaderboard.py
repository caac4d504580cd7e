"""`lidbench leaderboard`, and rankings as the terminal shows them."""

import shutil
import sys
import textwrap
from pathlib import Path
from typing import Annotated, Any

import typer

from .output import Json, percent, report, table

app = typer.Typer()
_SHOWN_ROWS, _DIGEST_ROWS = 30, 10
_CONDITIONS_ABREAST = 6


@app.command()
def leaderboard(
    folders: Annotated[list[Path] | None, typer.Argument(help="[default: runs]")] = None,
    out: Annotated[Path, typer.Option(help="The site's folder.")] = Path("site"),
    open_page: Annotated[bool, typer.Option("--open", help="Open it in a browser.")] = False,
    embed_audio: Annotated[
        bool, typer.Option("--embed-audio", help="Include the audio of the most confident errors.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Rank the runs under some folders as a static site."""
    from ...leaderboard.site.build import build_site

    def work() -> dict[str, Any]:
        site = build_site(folders or [Path("runs")], out, embed_audio)
        for message in site.skipped:
            print(message)
        return site.document | {"skipped": site.skipped}

    def show(document: dict[str, Any]) -> None:
        show_site(document)
        print(f"\nLeaderboard: {document['leaderboard']}")

    page = Path(report(work, as_json, show)["leaderboard"])
    if open_page:
        import webbrowser

        webbrowser.open(page.as_uri())


def show_site(document: dict[str, Any]) -> None:
    """`document` holds the fields of `Site.document`, if there is a site."""
    for ranking in document.get("new_voices_first", ()):
        if rows := [row for row in document["rankings"] if row["ranking"] == ranking]:
            _show_ranking(rows, [b for b in document["baselines"] if b["ranking"] == ranking])
    for each in document.get("across_corpora", ()):
        _show_corpora(each)
    for each in document.get("conditions", ()):
        _show_conditions(each)
    show_suites(document.get("ml_superb", []))
    show_overall(document)


def _show_corpora(across: dict[str, Any]) -> None:
    from ...leaderboard.site import corpora, wording

    header, *cells = corpora.text_cells(across, across["rows"][:_DIGEST_ROWS])
    title = f"{across['title']}: across test sets, {wording.heading(across['metric'])}"
    table(["system", *(f">{name}" for name in header[1:])], cells, title)
    _print_rest(len(across["rows"]) - len(cells))
    for note in across["notes"]:
        _print_wrapped(note)


def _show_conditions(under: dict[str, Any]) -> None:
    from ...leaderboard.site import conditions, wording

    shown = conditions.shown_rows(under, _DIGEST_ROWS)
    lines = conditions.text_cells(under, shown, has_changes=False)
    title = f"{under['title']}: {under['split_label']} under conditions"
    title += f", {wording.heading(under['metric'])}"
    for start in range(2, len(lines[0]), _CONDITIONS_ABREAST):
        header, *cells = (line[:2] + line[start : start + _CONDITIONS_ABREAST] for line in lines)
        table(["system", *(f">{name}" for name in header[1:])], cells, title * (start == 2))
    _print_rest(len(under["rows"]) - len(shown))
    for line in (*conditions.key(shown), *under["findings"]):
        _print_wrapped(line)


def _print_rest(count: int) -> None:
    if count > 0:
        print(f"... and {count} more on the page")


def _show_ranking(ranking: list[dict[str, Any]], baselines: list[dict[str, Any]]) -> None:
    from ..._utils.progress import duration
    from ...leaderboard.site import marks, wording

    first, metric, shown = ranking[0], ranking[0]["metric"], ranking[:_SHOWN_ROWS]
    seen = f" ({heard} seen in training)" if (heard := first["heard_in_training"]) else ""
    seen += " (not audited against train)" * first["unaudited"]
    legend = marks.legend(shown)
    has_macs = any(row["macs_per_second"] is not None for row in shown)
    headings = [">rank", "system", f">{wording.heading(metric)}", ">95% interval", ">seeds"]
    table(
        [*headings, *[">GMAC/s"] * has_macs, ">time"],
        (
            [
                "-".join(map(str, dict.fromkeys([row["rank_best"], row["rank_worst"]]))),
                legend.after(row["name"], row),
                wording.number(row["value"], metric),
                wording.span(None if row["low"] is None else (row["low"], row["high"]), metric),
                row["seeds"],
                *[wording.macs(row["macs_per_second"])] * has_macs,
                None if row["seconds"] is None else duration(row["seconds"]),
            ]
            for row in shown
        ),
        f"{first['title']}: {first['split_label']}{seen}",
    )
    _print_rest(len(ranking) - len(shown))
    if baselines:
        values = (f"{line['name']} {wording.number(line['value'], metric)}" for line in baselines)
        print(f"Baselines: {', '.join(values)}")
    for line in (*legend.lines, first["verdict"]):
        _print_wrapped(line)


def show_overall(document: dict[str, Any]) -> None:
    """`document` holds the fields of `Site.overall`, if there is a site."""
    from ...leaderboard.site import exports, wording

    if overall := document.get("overall"):
        header, *cells = exports.overall_cells(overall)
        headings = [">" * (name != "System") + name.lower() for name in header]
        table(headings, cells[:_SHOWN_ROWS], "Overall score: Fbank is 0, the best everywhere 1000")
        for note in exports.overall_notes(overall)[:_SHOWN_ROWS]:
            _print_wrapped(note)
    elif why := document.get("no_overall_score"):
        print()
        _print_wrapped(f"No overall score. {wording.printable(why)}")


def _print_wrapped(text: str) -> None:
    """In a pipe or a log, a sentence stays on one line."""
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else len(text)
    print(textwrap.fill(text, width, break_on_hyphens=False))


def show_suites(suites: list[dict[str, Any]]) -> None:
    for suite in suites:
        columns = {
            standing["name"]: [
                *map(percent, standing["figures"].values()),
                *(
                    None if standing[key] is None else f"{standing[key]:.1f}"
                    for key in ("published_score", "local_score")
                ),
            ]
            for standing in suite["standings"]
        }
        labels = [f"{label} %" for label in suite["standings"][0]["figures"]]
        labels += ["Score, published pool", "Score, local pool"]
        table(
            ["figure", *(f">{system}" for system in columns)],
            map(list, zip(labels, *columns.values(), strict=True)),
            suite["title"],
        )
