"""One score across tasks, in the manner of SUPERB: Fbank is 0, the best everywhere is 1000."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from .board import Benchmark, Board, Entry, Ranking
from .rows import Row, dev_loss, grouped

BASELINE = "fbank"


class Column(NamedTuple):
    task: str
    higher_is_better: bool
    values: Mapping[str, float]
    """By system."""

    def best(self, pool: Sequence[str]) -> float:
        return (max if self.higher_is_better else min)(self.values[system] for system in pool)


@dataclass(frozen=True)
class Overall:
    scores: dict[str, float]
    """Of the pool, which is every system with a result in each counted column; best first."""
    incomplete: dict[str, list[str]]
    """What each other system lacks."""
    counted: list[str]
    left_out: dict[str, str]
    """Columns that do not count, and why."""


def superb_scores(
    columns: Sequence[Column], pool: Sequence[str], baseline: str
) -> dict[str, float]:
    """Scale each column from the baseline to the pool's best; average within, then over, tasks."""

    def share(column: Column, system: str) -> float:
        floor = column.values[baseline]
        return (column.values[system] - floor) / (column.best(pool) - floor)

    tasks = grouped(columns, lambda column: column.task).values()
    return {
        system: 1000 * fmean(fmean(share(column, system) for column in task) for task in tasks) + 0
        for system in pool
    }


def overall(board: Board) -> Overall | None:
    """None unless something beats the baseline. A task counts once, with one training set."""
    columns, left_out = {}, {}
    for benchmark, *_ in board.families:
        for ranking in benchmark.rankings:
            name, column = f"{benchmark.title}: {ranking.split}", _column(benchmark, ranking)
            name = f"{name} ({ranking.id[-6:]})" if name in columns else name
            if ranking not in benchmark.common:
                left_out[name] = "few of the task's systems were scored on it"
            elif _only_heard_voices(ranking) and any(
                other.facts["domain"] == ranking.facts["domain"] and not _only_heard_voices(other)
                for other in benchmark.common
            ):
                left_out[name] = "all its voices are in train and another split has new ones"
            elif BASELINE in column.values:
                columns[name] = column
            else:
                left_out[name] = f"it has no {BASELINE} row"
    systems = sorted({system for column in columns.values() for system in column.values})
    lacks = {s: [name for name, c in columns.items() if s not in c.values] for s in systems}
    pool = [system for system in systems if not lacks[system]]
    for name, column in list(columns.items()):
        if column.best(pool) == column.values[BASELINE]:
            left_out[name] = f"nothing in the pool beats {BASELINE}"
            del columns[name]
    if not columns:
        return None
    scores = superb_scores(list(columns.values()), pool, BASELINE)
    return Overall(
        dict(sorted(scores.items(), key=lambda item: -item[1])),
        {system: missing for system, missing in lacks.items() if missing},
        list(columns),
        left_out,
    )


def front_ends(entries: Sequence[Entry]) -> dict[str, Entry]:
    """Each front-end's entry with the lowest dev loss. A fusion of scores is no front-end."""
    plain = (entry for entry in entries if not entry.row.is_fused)
    return {
        name: min(alike, key=lambda entry: (dev_loss(entry.row.runs), entry.row.id))
        for name, alike in grouped(plain, lambda entry: system_name(entry.row)).items()
    }


def system_name(row: Row) -> str:
    """A front-end: an upstream, and how it was tuned."""
    if row.is_fused:
        return "fused or calibrated"
    tuning = row.settings.get("tuning")
    return f"{row.front_end} tuning={tuning}" if tuning else row.front_end


def _only_heard_voices(ranking: Ranking) -> bool:
    """Even Fbank nearly solves such a split, so scaling from it would magnify a clip or two."""
    facts = ranking.facts
    has_heard_all_voices = 0 < facts["speakers"] == facts["speakers_seen_in_train"]
    return has_heard_all_voices or facts.get("heard_clips") == facts["clips"]


def _column(benchmark: Benchmark, ranking: Ranking) -> Column:
    values = {system: entry.value for system, entry in front_ends(ranking.entries).items()}
    return Column(benchmark.id, ranking.higher_is_better, values)
