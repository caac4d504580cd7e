"""Commands that start from finished runs or scores: compare, fuse and import."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ... import UserError
from .output import RUN_HELP, Json, Run, report, split_keys, table

app = typer.Typer()


@app.command()
def compare(run_a: Run, run_b: Run, as_json: Json = False) -> None:
    """Test whether A differs from B: whole systems by name, or single runs by folder."""
    from ...leaderboard.comparison import compare
    from ...leaderboard.site import wording
    from ...tasks.metrics.statistics import MIN_GROUPS

    def show(splits: dict[str, Any]) -> None:
        def cells(split: str, pair: dict[str, Any]) -> list[str]:
            metric, seeds = pair["metric"], ", ".join(map(str, pair["seeds"]))
            values = (wording.number(pair[key], metric) for key in ("a", "b", "difference"))
            test = [wording.span(pair["interval"], metric), f"{pair['p']:.3g}"]
            unit = pair["too_few"] or f"{pair['groups']:,} {pair['resampled']}"
            return [split, wording.heading(metric), *values, *test, seeds, unit]

        headings = ["split", "metric", ">A", ">B", ">A - B", ">95% interval", ">p", ">seeds"]
        title = "A: {}\nB: {}".format(*next(iter(splits.values()))["names"])
        table([*headings, "resampled"], (cells(*item) for item in splits.items()), title)
        for split, pair in splits.items():
            if pair["too_few"]:
                print(
                    f"\nNo verdict on {split}: {pair['too_few']} cannot show how much voices "
                    f"differ. That takes {MIN_GROUPS}."
                    + " Add a speaker column."
                    * (pair["resampled"] != "speakers")
                )

    report(lambda: compare.compare(run_a, run_b), as_json, show)


@app.command()
def fuse(
    runs: Annotated[list[str], typer.Argument(metavar="RUN... [out=DIR]", help=RUN_HELP)],
    as_json: Json = False,
) -> None:
    """Fuse the scores of several runs, or calibrate one, into a new run."""
    from ..api import fusion as api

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
        f"{result['task']['name']}: {naming.run_name(result, members)}",
    )
    print("", *wording.fusion_cautions(result["fusion"]), f"Run: {result['run_dir']}", sep="\n")


@app.command("import")
def import_scores(
    arguments: Annotated[
        list[str], typer.Argument(metavar="SCORES data=CORPUS name=NAME [KEY=VALUE]...")
    ],
    as_json: Json = False,
) -> None:
    """Make a row of another tool's scores or decisions.

    SCORES is a table with `path` or `id`, and `predicted` or a column of probabilities for each
    language. Further keys: task, speech, test_sets.NAME, label_map.NAME, columns.ROLE,
    skip_bad_audio, train.minutes, train.hours, normalise (softmax or sum), out and cache.dir.
    """
    from ..api import importing

    files, settings = split_keys(arguments)
    if len(files) != 1:
        raise UserError(f"Name one file of scores, not {len(files)}, then data= and name=.")
    report(lambda: importing.import_scores(files[0], **settings), as_json, _show_import)


def _show_import(result: Any) -> None:
    from ...leaderboard.site import wording

    names = list(result["task"]["metrics"])
    table(
        ["split", ">clips", *(f">{wording.heading(name)}" for name in names), ">out of set"],
        (
            [
                split,
                own["n"],
                *(wording.number(own.get(name), name) for name in names),
                own.get("out_of_set") or None,
            ]
            for split, own in result["metrics"].items()
        ),
        f"{result['task']['name']}: {result['config']['name']} (imported)",
    )
    print(f"\nRun: {result['run_dir']}")
