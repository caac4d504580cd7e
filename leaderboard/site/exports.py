"""The board as plain data, CSV, JSON, Markdown and LaTeX."""

import csv
import io
import json
import re
from collections.abc import Iterator
from dataclasses import asdict
from itertools import starmap
from typing import Any

from ..comparison.board import Benchmark, Board, Entry, Ranking
from ..comparison.overall import Overall
from ..comparison.rows import upstream_name
from . import wording

_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "–": "--",
    "−": "$-$",
}


def ranked_rows(board: Board) -> list[dict[str, Any]]:
    """One record per row and ranking, in the page's order. Rates are fractions."""
    return [
        _record(benchmark, ranking, entry)
        for benchmark in board.benchmarks
        for ranking in benchmark.rankings
        for entry in ranking.entries
    ]


def baselines(board: Board) -> list[dict[str, Any]]:
    """One record per baseline and ranking."""
    return [
        {"ranking": r.id, "split": r.split, "name": name, "metric": r.metric, "value": value}
        for benchmark in board.benchmarks
        for r in benchmark.rankings
        for name, value in r.baselines.items()
    ]


def export_files(
    board: Board, rows: list[dict[str, Any]], overall: Overall | None
) -> dict[str, str]:
    """The text of each export, by file name. `rows` are the board's `ranked_rows`."""
    document = {"rows": rows, "overall": overall and asdict(overall), "baselines": baselines(board)}
    tables = list(_tables(board, overall))
    markdown, latex = ("\n".join(starmap(write, tables)) for write in (_markdown, _latex))
    return {
        "leaderboard.csv": _csv(rows),
        "leaderboard.json": json.dumps(document, indent=1, ensure_ascii=False) + "\n",
        "leaderboard.md": wording.printable(markdown),
        "leaderboard.tex": wording.printable(f"% Needs \\usepackage{{booktabs}}.\n{latex}"),
    }


def _record(benchmark: Benchmark, ranking: Ranking, entry: Entry) -> dict[str, Any]:
    row, chosen = entry.row, entry.result["system"]["chosen_on_dev"]
    low, high = entry.interval or (None, None)
    return {
        "title": wording.printable(benchmark.title),
        "task": row.result["task"]["name"],
        "split": ranking.split,
        "ranking": ranking.id,
        "rank": entry.rank,
        "rank_best": entry.rank_range[0],
        "rank_worst": entry.rank_range[1],
        "name": wording.printable(entry.name),
        "upstream": upstream_name(entry.result),
        "metric": ranking.metric,
        "value": entry.value,
        "low": low,
        "high": high,
        "gap_to_leader": entry.gap and entry.gap.size,
        "gap_margin": entry.gap and entry.gap.margin,
        "p_against_leader": entry.gap and entry.gap.p,
        "seeds": len(entry.runs),
        "resampled": ranking.summary["unit"],
        "groups": ranking.summary["groups"],
        "these_voices_only": ranking.summary["too_few"] is not None,
        "speakers_seen_in_train": ranking.facts["speakers_seen_in_train"],
        "heard_in_training": ranking.heard,
        "repeated_clips": ranking.facts.get("repeated_clips", 0),
        "pretrained_on_test": bool(entry.pretrained_on_test),
        "fused": row.is_fused,
        "fused_on_training_voices": row.is_fused_on_training_voices,
        "parameters": entry.parameters,
        "licence": entry.licence,
        "seconds": entry.seconds,
        "train_minutes": benchmark.train_minutes,
        "lr": chosen.get("train.lr"),
        "upstream_lr": chosen.get("train.upstream_lr"),
        "metrics": {name: entry.mean(name) for name in entry.splits[0].metrics},
    }


def _csv(rows: list[dict[str, Any]]) -> str:
    def as_text(cell: Any) -> Any:
        # A spreadsheet runs a cell that starts like a formula, and some split cells at semicolons.
        formula = r'(?:^|(?<=[;\t\n]))(?=[\s"]*[=+\-@])'
        return re.sub(formula, "'", wording.printable(cell)) if isinstance(cell, str) else cell

    flat = [{key: row[key] for key in row if key != "metrics"} for row in rows]
    flat = [own | row["metrics"] | own for own, row in zip(flat, rows, strict=True)]
    names = list(dict.fromkeys(name for row in flat for name in row))
    text = io.StringIO()
    lines = [names, *([row.get(name) for name in names] for row in flat)]
    csv.writer(text).writerows(map(as_text, line) for line in lines)
    return text.getvalue()


def _tables(board: Board, overall: Overall | None) -> Iterator[tuple[str, str, list[list[str]]]]:
    """A title, a note and cells, of which the first row is the header."""
    if overall:
        note = f"Fbank is 0; the pool is the rows shown. Counted: {'; '.join(overall.counted)}."
        scores = enumerate(overall.scores.items(), start=1)
        cells = [[str(rank), name, f"{score:.0f}"] for rank, (name, score) in scores]
        yield "Overall score", note, [["Rank", "Front-end", "Score"], *cells]
    for benchmark in board.benchmarks:
        for ranking in benchmark.rankings:
            first, *others = benchmark.result["task"]["metrics"]
            header = ["Rank", "System", wording.heading(first), "95% interval"]
            header += [*map(wording.heading, others), "Seeds", "Parameters"]
            cells = [
                [
                    wording.rank_range(entry),
                    entry.name
                    + " †" * bool(entry.pretrained_on_test)
                    + " ‡" * entry.row.is_fused_on_training_voices,
                    wording.number(entry.value, first),
                    wording.span(entry.interval, first),
                    *(wording.number(entry.mean(name), name) for name in others),
                    str(len(entry.runs)),
                    wording.parameters(entry.parameters),
                ]
                for entry in ranking.entries
            ]
            note = wording.resampling(ranking)
            for name, value in ranking.baselines.items():
                note += f" Baseline {name}: {wording.with_unit(value, first)}."
            if ranking.heard:
                note += f" Some test {ranking.heard} were heard in training."
            if count := ranking.facts.get("repeated_clips"):
                note += f" Training saw the audio of {wording.counted(count, 'test clip')}."
            if any(entry.pretrained_on_test for entry in ranking.entries):
                note += " † Pretrained on the test corpus."
            if any(entry.row.is_fused_on_training_voices for entry in ranking.entries):
                note += " ‡ Fitted on a dev that shares the training voices."
            yield f"{benchmark.title}: {ranking.split}", note, [header, *cells]


def _markdown(title: str, note: str, cells: list[list[str]]) -> str:
    def escape(text: str) -> str:
        return re.sub(r"[\\`*_{}\[\]<>|&$~#]", r"\\\g<0>", " ".join(text.split()))

    header, *body = ([escape(cell) for cell in row] for row in cells)
    rule = ["---", "---", *["---:"] * (len(header) - 2)]
    lines = [f"| {' | '.join(row)} |" for row in (header, rule, *body)]
    return "\n".join([f"## {escape(title)}", "", *lines, "", escape(note), ""])


def _latex(title: str, note: str, cells: list[list[str]]) -> str:
    def escape(text: str) -> str:
        return "".join(_LATEX.get(character, character) for character in " ".join(text.split()))

    header, *body = (" & ".join(map(escape, row)) + r" \\" for row in cells)
    return "\n".join(
        [
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{escape(title)}. {escape(note)}}}",
            rf"\begin{{tabular}}{{ll{'r' * (len(cells[0]) - 2)}}}",
            *(r"\toprule", header, r"\midrule", *body, r"\bottomrule"),
            r"\end{tabular}",
            r"\end{table}",
            "",
        ]
    )
