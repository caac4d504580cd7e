"""The board as plain data, CSV, JSON, Markdown and LaTeX."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import chain
from typing import Any

from ..._utils.spreadsheets import csv_text
from ..comparison.board import Benchmark, Board
from ..comparison.naming import upstream_name
from ..comparison.overall import Overall
from ..comparison.ranking import Entry, Ranking
from ..comparison.readings import lines, readings
from ..typesetting.latex import latex
from ..typesetting.tables import Cell, Heading, Table, markdown
from . import captions, conditions, corpora, marks, verdicts, wording
from .renaming import Renaming
from .side_by_side import SideBySide


def ranked_rows(board: Board) -> list[dict[str, Any]]:
    """One record per row and ranking, in the page's order. Rates are fractions."""
    return [
        _record(benchmark, ranking, entry)
        for benchmark in board.benchmarks
        for ranking in benchmark.all_rankings
        for entry in ranking.entries
    ]


def baselines(board: Board) -> list[dict[str, Any]]:
    """One record per baseline and ranking."""
    return [
        {"ranking": r.id, "split": r.split, "name": name, "metric": r.metric, "value": value}
        for benchmark in board.benchmarks
        for r in benchmark.all_rankings
        for name, value in r.baselines.items()
    ]


def overall_fields(overall: Overall) -> dict[str, Any]:
    """Just one of the two is null."""
    fields = asdict(overall)
    why = fields.pop("why_none")
    return {"overall": None if why else fields, "no_overall_score": why}


def overall_cells(overall: Mapping[str, Any]) -> list[list[str]]:
    """From the `overall` field. The first row is the header."""
    cells = [
        [
            wording.rank_range(overall["rank_ranges"][system]),
            wording.printable(overall["names"][system]),
            wording.score(score),
            wording.score_span(overall["intervals"][system]),
            f"{overall['mean_ranks'][system]:.1f}",
        ]
        for system, score in overall["scores"].items()
    ]
    return [["Rank", "System", "Score", "95% interval", "Mean rank"], *cells]


def overall_notes(overall: Mapping[str, Any]) -> list[str]:
    notes = [f"Counted: {'; '.join(overall['counted'])}."]
    notes += [f"Not counted: {name}, as {why}." for name, why in overall["left_out"].items()]
    for system, missing in overall["incomplete"].items():
        more = f" and {len(missing) - 3} more" if missing[3:] else ""
        notes.append(f"Not ranked: {system} lacks {'; '.join(missing[:3])}{more}.")
    return list(map(wording.printable, notes))


def export_files(
    board: Board, rows: list[dict[str, Any]], overall: Overall, digests: Mapping[str, Any]
) -> dict[str, str]:
    """The text of each export, by file name, from `ranked_rows` and `Site.digests`."""
    document = {"rows": rows, **overall_fields(overall), "baselines": baselines(board), **digests}
    tables = list(_tables(board, overall, digests))
    across = [row for table in digests["across_corpora"] for row in corpora.csv_rows(table)]
    return {
        "leaderboard.csv": csv_text(list(map(_flat, rows))),
        "leaderboard.json": json.dumps(document, indent=1, ensure_ascii=False) + "\n",
        "leaderboard.md": wording.printable("\n".join(map(markdown, tables))),
        "leaderboard.tex": wording.printable(latex(tables)),
    } | ({"across-corpora.csv": csv_text(across)} if across else {})


def _record(benchmark: Benchmark, ranking: Ranking, entry: Entry) -> dict[str, Any]:
    row, chosen = entry.row, entry.result["system"]["chosen_on_dev"]
    (low, high), is_first = entry.interval or (None, None), entry is ranking.entries[0]
    return {
        "title": wording.printable(benchmark.title),
        "task": row.result["task"]["name"],
        "split": ranking.split,
        "split_label": wording.printable(ranking.label),
        "condition": ranking.condition,
        "clean_split": ranking.clean_split,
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
        "too_few": ranking.summary["too_few"],
        "verdict": wording.printable(verdicts.sentence(ranking)) if is_first else None,
        "best_on_dev": entry is ranking.grid[0] if entry in ranking.grid else None,
        "one_training_subset": entry.seeds_share_a_subset,
        "speakers_seen_in_train": ranking.facts["speakers_seen_in_train"],
        "heard_in_training": ranking.heard,
        "repeated_clips": ranking.facts.get("repeated_clips", 0),
        "unaudited": ranking.is_unaudited,
        "fused": row.is_fused,
        **{field: bool(found) for field, found in marks.flags(entry).items()},
        "parameters": entry.parameters,
        "used_parameters": entry.result["cost"].get("used_parameters"),
        "licence": entry.licence,
        "seconds": entry.seconds,
        "macs_per_second": entry.macs_per_second,
        "train_minutes": benchmark.train_minutes,
        "choice": row.choice and wording.printable(row.choice),
        "edges": wording.printable(" ".join(row.edges)) or None,
        "lr": chosen.get("train.lr"),
        "upstream_lr": chosen.get("train.upstream_lr"),
        "metrics": {name: entry.mean(name) for name in entry.splits[0].metrics},
    }


def _flat(row: dict[str, Any]) -> dict[str, Any]:
    own = {key: row[key] for key in row if key != "metrics"}
    return own | row["metrics"] | own


def _tables(board: Board, overall: Overall, digests: Mapping[str, Any]) -> Iterator[Table]:
    if overall.why_none:
        yield Table("No overall score", overall.why_none)
    else:
        fields, caption = asdict(overall), "Fbank is 0; the pool is the rows shown."
        yield _table(
            "Overall score", caption, "overall", overall_cells(fields), overall_notes(fields)
        )
    for benchmark in board.benchmarks:
        if read := readings(lines(board, {benchmark: benchmark.rows}, None)):
            yield SideBySide(read, Renaming()).table(f"tab:{benchmark.id}")
        yield from _ranking_tables(benchmark, benchmark.rankings)
    for table in digests["across_corpora"]:
        yield _table(
            f"{table['title']}: across test sets",
            f"{wording.heading(table['metric'])}.",
            f"corpora-{table['benchmark']}",
            corpora.text_cells(table, table["rows"]),
            [*table["notes"], *marks.legend(table["rows"]).lines],
        )
    for table in digests["conditions"]:
        rows = table["rows"]
        yield _table(
            f"{table['title']}: {table['split_label']} under conditions",
            f"{wording.heading(table['metric'])}, and its change from clean.",
            f"conditions-{table['ranking']}",
            conditions.text_cells(table, rows, has_changes=True),
            [*table["findings"], *conditions.key(rows), *marks.legend(rows).lines],
        )
    for benchmark in board.benchmarks:
        yield from _ranking_tables(benchmark, chain(*benchmark.conditioned.values()))


def _table(
    title: str, caption: str, name: str, cells: Sequence[Sequence[str]], notes: Sequence[str]
) -> Table:
    """The first row of `cells` is the header."""
    header, *body = cells
    rows, headings = [list(map(Cell, row)) for row in body], list(map(Heading, header))
    names = header.index("System")
    return Table(title, caption, f"tab:{name}", headings, rows, notes=notes, name_column=names)


def _ranking_tables(benchmark: Benchmark, rankings: Iterable[Ranking]) -> Iterator[Table]:
    for ranking in rankings:
        title = f"{benchmark.title}: {ranking.label}"
        table = _table(title, "", ranking.id, *_ranking_table(benchmark, ranking))
        best = ranking.contenders if ranking.is_tested and ranking.rival else []
        body = [
            [rank, name, value._replace(is_bold=entry in best), *rest]
            for entry, (rank, name, value, *rest) in zip(ranking.entries, table.body, strict=True)
        ]
        yield replace(table, body=body, caption="Bold rows could be first." * bool(best))


def _ranking_table(benchmark: Benchmark, ranking: Ranking) -> tuple[list[list[str]], list[str]]:
    (first, *others), entries = benchmark.result["task"]["metrics"], ranking.entries
    legend = marks.legend(flags := list(map(marks.flags, entries)))
    has_macs = any(entry.macs_per_second is not None for entry in entries)
    header = ["Rank", "System", wording.heading(first), "95% interval"]
    header += [*map(wording.heading, others), "Seeds", "Parameters", *["GMAC/s"] * has_macs]
    cells = [
        [
            wording.rank_range(entry.rank_range),
            legend.after(entry.name, own),
            wording.number(entry.value, first),
            wording.span(entry.interval, first),
            *(wording.number(entry.mean(name), name) for name in others),
            str(len(entry.runs)),
            wording.parameters(entry.used_parameters),
            *[wording.macs(entry.macs_per_second)] * has_macs,
        ]
        for entry, own in zip(entries, flags, strict=True)
    ]
    notes = [verdicts.sentence(ranking)] if entries else []
    notes.append(verdicts.resampling(ranking))
    for name, value in ranking.baselines.items():
        notes.append(f"Baseline {name}: {wording.with_unit(value, first)}.")
    notes += captions.split_cautions(ranking, ranking.label)
    return [header, *cells], [*notes, *legend.lines]
