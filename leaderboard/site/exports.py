"""The board as plain data, CSV, JSON, Markdown and LaTeX."""

import csv
import io
import json
import re
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from ..ranking.board import Board, Contest, Entry, Ranking
from ..ranking.overall import Overall
from ..ranking.privacy import without_folders
from ..ranking.rows import flat_config, is_fitted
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
        _public(_record(contest, ranking, entry))
        for contest in board.contests
        for ranking in contest.rankings
        for entry in ranking.entries
    ]


def export_files(board: Board, overall: Overall | None) -> dict[str, str]:
    """The text of each export, by file name."""
    rows = ranked_rows(board)
    document = {"rows": rows, "overall": _public(overall and asdict(overall))}
    tables = _public(list(_tables(board, overall)))
    return {
        "leaderboard.csv": _csv(rows),
        "leaderboard.json": json.dumps(document, indent=1, ensure_ascii=False) + "\n",
        "leaderboard.md": "\n".join(_markdown(*table) for table in tables),
        "leaderboard.tex": "% Needs \\usepackage{booktabs}.\n"
        + "\n".join(_latex(*table) for table in tables),
    }


def _public(value: Any) -> Any:
    if isinstance(value, dict):
        return {_public(key): _public(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_public, value))
    return without_folders(value) if isinstance(value, str) else value


def _record(contest: Contest, ranking: Ranking, entry: Entry) -> dict[str, Any]:
    row, upstream = entry.row, entry.row.result["upstream"]
    low, high = entry.interval or (None, None)
    config = {} if is_fitted(row.result) else flat_config(row.result["config"])
    names = row.runs[0].splits[ranking.split].metrics
    return {
        "title": contest.title,
        "task": row.result["task"]["name"],
        "split": ranking.split,
        "ranking": ranking.id,
        "rank": entry.rank,
        "rank_best": entry.rank_range[0],
        "rank_worst": entry.rank_range[1],
        "name": entry.name,
        "upstream": row.upstream,
        "metric": ranking.metric,
        "value": entry.value,
        "low": low,
        "high": high,
        "gap_to_leader": entry.gap and entry.gap.size,
        "gap_margin": entry.gap and entry.gap.margin,
        "p_against_leader": entry.gap and entry.gap.p,
        "seeds": len(row.runs),
        "resampled": ranking.summary["unit"],
        "groups": ranking.summary["groups"],
        "these_voices_only": ranking.summary["too_few"] is not None,
        "speakers_seen_in_train": ranking.facts["speakers_seen_in_train"],
        "pretrained_on_test": bool(entry.pretrained_on_test),
        "fused": row.is_fused,
        "fused_on_training_voices": row.is_fused_on_training_voices,
        "parameters": upstream["parameters"],
        "licence": upstream["licence"],
        "seconds": row.seconds,
        "train_minutes": contest.train_minutes,
        "lr": config.get("train.lr"),
        "upstream_lr": config.get("train.upstream_lr"),
        "metrics": {name: row.mean(ranking.split, name) for name in names},
    }


def _csv(rows: list[dict[str, Any]]) -> str:
    def as_text(cell: Any) -> Any:
        # A spreadsheet runs a cell that starts like a formula, and some split cells at semicolons.
        formula = r'(?:^|(?<=[;\t\n]))(?=[\s"]*[=+\-@])'
        return re.sub(formula, "'", cell) if isinstance(cell, str) else cell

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
    for contest in board.contests:
        for ranking in contest.rankings:
            first, *others = contest.result["task"]["metrics"]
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
                    *(wording.number(entry.row.mean(ranking.split, name), name) for name in others),
                    str(len(entry.row.runs)),
                    wording.parameters(entry.row.result["upstream"]["parameters"]),
                ]
                for entry in ranking.entries
            ]
            note = wording.resampling(ranking)
            if ranking.facts["speakers_seen_in_train"]:
                note += " Some test voices were heard in training."
            if any(entry.pretrained_on_test for entry in ranking.entries):
                note += " † Pretrained on the test corpus."
            if any(entry.row.is_fused_on_training_voices for entry in ranking.entries):
                note += " ‡ Fitted on a dev that shares the training voices."
            yield f"{contest.title}: {ranking.split}", note, [header, *cells]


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
