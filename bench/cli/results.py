"""Commands that start from finished runs: leaderboard, compare, fuse, attribute and predict."""

from itertools import groupby, islice
from operator import itemgetter
from pathlib import Path
from typing import Annotated, Any

import typer

from ... import UserError
from .output import Json, Trust, percent, report, split_keys, table

app = typer.Typer()
Run = Annotated[Path, typer.Argument(help="A run folder.", show_default=False)]
_SHOWN_ROWS = 30
_TIME_BINS = 30
_STEP_SECONDS = 10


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
        tables = {"rankings": site.rows, "baselines": site.baselines, "ml_superb": site.ml_superb}
        return {"leaderboard": str(site.page), **tables, "skipped": site.skipped}

    def show(document: dict[str, Any]) -> None:
        show_rankings(document["rankings"], document["baselines"])
        show_suites(document["ml_superb"])
        print(f"\nLeaderboard: {document['leaderboard']}")

    page = Path(report(work, as_json, show)["leaderboard"])
    if open_page:
        import webbrowser

        webbrowser.open(page.as_uri())


def show_rankings(rows: list[dict[str, Any]], baselines: list[dict[str, Any]]) -> None:
    from ..._utils.progress import duration
    from ...leaderboard.site import wording

    for _, grouped in groupby(rows, lambda row: row["ranking"]):
        ranking = list(grouped)
        first, metric = ranking[0], ranking[0]["metric"]
        seen = f" ({heard} seen in training)" if (heard := first["heard_in_training"]) else ""
        table(
            [">rank", "system", f">{wording.heading(metric)}", ">95% interval", ">seeds", ">cost"],
            (
                [
                    "-".join(map(str, dict.fromkeys([row["rank_best"], row["rank_worst"]]))),
                    row["name"] + " *" * row["fused_on_training_voices"],
                    wording.number(row["value"], metric),
                    wording.span(None if row["low"] is None else (row["low"], row["high"]), metric),
                    row["seeds"],
                    duration(row["seconds"]),
                ]
                for row in ranking[:_SHOWN_ROWS]
            ),
            f"{first['title']}: {first['split']}{seen}",
        )
        if lines := [line for line in baselines if line["ranking"] == first["ranking"]]:
            values = (f"{line['name']} {wording.number(line['value'], metric)}" for line in lines)
            print(f"Baselines: {', '.join(values)}")
        if any(row["fused_on_training_voices"] for row in ranking[:_SHOWN_ROWS]):
            print("* Fitted on a dev that shares the training voices")
        if len(ranking) > _SHOWN_ROWS:
            print(f"... and {len(ranking) - _SHOWN_ROWS} more on the page")


def show_suites(suites: list[dict[str, Any]]) -> None:
    for suite in suites:
        columns = {
            standing["system"]: [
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
        recipe = "" if suite["is_official"] else f": modified recipe on {suite['corpus']}"
        table(
            ["figure", *(f">{system}" for system in columns)],
            map(list, zip(labels, *columns.values(), strict=True)),
            f"ML-SUPERB, {suite['track']} track{recipe}",
        )


@app.command()
def compare(run_a: Run, run_b: Run, as_json: Json = False) -> None:
    """Test, clip by clip, whether run A differs from run B."""
    from ...leaderboard.comparison import compare
    from ...leaderboard.site import wording

    def show(splits: dict[str, Any]) -> None:
        def cells(split: str, pair: dict[str, Any]) -> list[str]:
            metric = pair["metric"]
            values = (wording.number(pair[key], metric) for key in ("a", "b", "difference"))
            unit = (
                f"{pair['resampled']}{' (these voices only)' if pair['these_voices_only'] else ''}"
            )
            span = wording.span(pair["interval"], metric)
            return [split, wording.heading(metric), *values, span, f"{pair['p']:.3g}", unit]

        headings = ["split", "metric", ">A", ">B", ">A - B", ">95% interval", ">p", "resampled"]
        table(headings, (cells(*item) for item in splits.items()))

    report(lambda: compare.compare(run_a, run_b), as_json, show)


@app.command()
def fuse(
    runs: Annotated[list[str], typer.Argument(metavar="RUN... [out=DIR]")], as_json: Json = False
) -> None:
    """Fuse the scores of several runs, or calibrate one, into a new run."""
    from ..systems.fusion import fuse as api

    folders, settings = split_keys(runs)
    report(lambda: api.fuse(*folders, **settings), as_json, _show_fusion)


def _show_fusion(result: Any) -> None:
    from ...leaderboard.comparison import naming, runs
    from ...leaderboard.site import wording

    members = runs.read_members(Path(result["run_dir"]), result)
    names, facts = naming.system_names(members), result["fusion"]["members"]
    systems = [
        *zip(names, (f"{member['weight']:.3f}" for member in facts), members, strict=True),
        ("fused" if members[1:] else "calibrated", None, result),
    ]
    columns = [(split, metric) for split in result["metrics"] for metric in ("accuracy", "cllr")]
    table(
        ["system", ">weight", *(f">{split}\n{wording.heading(name)}" for split, name in columns)],
        (
            [name, weight, *(wording.number(own["metrics"][s].get(m), m) for s, m in columns)]
            for name, weight, own in systems
        ),
        f"{result['task']['name']}: {result['upstream']['name']}",
    )
    print("", *wording.fusion_cautions(result["fusion"]), f"Run: {result['run_dir']}", sep="\n")


@app.command()
def attribute(
    run: Run,
    keys: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...")] = None,
    audio: Annotated[Path | None, typer.Option(help="Attribute over this clip's time.")] = None,
    minutes: Annotated[float | None, typer.Option(help="Audio to use of each test split.")] = None,
    trust: Trust = False,
    as_json: Json = False,
) -> None:
    """Show which layers a run relies on; the leaderboard then shows it too."""
    from ..api import attribution as api

    others, settings = split_keys(keys)
    if others:
        raise UserError(f"'{others[0]}' is not key=value. For one clip, write --audio {others[0]}.")
    show = _show_over_time if audio else _show_layers
    report(lambda: api.attribute(run, audio, minutes, trust, **settings), as_json, show)


def _show_layers(found: Any) -> None:
    gradients = found["integrated_gradients"]
    rows = [
        [
            state,
            gradients and f"{gradients[position]:+.3f}",
            *(percent(found[name][position]) for name in ("weights", "ablation", "probes")),
        ]
        for position, state in enumerate(found["states"])
    ]
    headings = [
        ">state",
        ">integrated gradients",
        ">weight %",
        ">points lost without",
        ">probe alone %",
    ]
    table(headings, rows, f"{found['clips']:,} clips of {', '.join(found['splits'])}")
    _show_method(found)


def _show_over_time(found: Any) -> None:
    frames = found["frames"]
    size = -(-len(frames) // _TIME_BINS)
    bins = [frames[first : first + size] for first in range(0, len(frames), size)]
    sums = [sum(frame["attribution"] for frame in part) for part in bins]
    scale = 30 / max(*map(abs, sums), 1e-12)
    rows = (
        [f"{part[0]['start']:.2f}", f"{total:+.3f}", "+-"[total < 0] * round(abs(total) * scale)]
        for part, total in zip(bins, sums, strict=True)
    )
    verdict = " ".join(filter(None, [found["language"], found.get("text")]))
    table([">from s", ">attribution", ""], rows, f"{found['path']}: {verdict}")
    _show_method(found)


def _show_method(found: Any) -> None:
    if found["completeness_error"] is None:
        print("\nNo gradient passes through this head, so it has no integrated gradients.")
    else:
        print(f"\nTarget: {found['target']}. Baseline: {found['baseline']}.")
        print(f"Completeness error: {found['completeness_error']:.2%}")


@app.command()
def predict(
    run: Run,
    audio: Annotated[list[str], typer.Argument(metavar="AUDIO... [KEY=VALUE]...")],
    timeline: Annotated[
        bool, typer.Option("--timeline", help="Also give the language of each stretch.")
    ] = False,
    step: Annotated[
        float | None,
        typer.Option(help=f"The timeline's step in seconds. [default: {_STEP_SECONDS}]"),
    ] = None,
    trust: Trust = False,
    as_json: Json = False,
) -> None:
    """Tell the language, or the text, of audio files or of all those in folders."""
    from ..api import prediction

    def likeliest(verdict: dict[str, Any]) -> str:
        top = islice(verdict["probabilities"].items(), 3)
        return ", ".join(f"{language} {probability:.2f}" for language, probability in top)

    def show(predictions: list[dict[str, Any]]) -> None:
        lines = []
        for found in predictions:
            lines.append((found["path"], found))
            steps = found.get("timeline", [])
            lines += [(f"  {part['start']:.1f} to {part['end']:.1f} s", part) for part in steps]
        cells = {"language": itemgetter("language"), "probabilities": likeliest}
        cells = cells if predictions[0]["probabilities"] else {}
        cells |= {"text": itemgetter("text")} if "text" in predictions[0] else {}
        rows = ([name, *(cell(found) for cell in cells.values())] for name, found in lines)
        table(["audio", *cells], rows)

    paths, settings = split_keys(audio)
    if step is not None and not timeline:
        raise UserError("--step is not used without --timeline. Add that, or leave it out.")
    seconds = _STEP_SECONDS if timeline and step is None else step
    report(lambda: prediction.predict(run, paths, seconds, trust, **settings), as_json, show)
