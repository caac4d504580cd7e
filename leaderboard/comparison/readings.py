"""Each system's scores on chosen splits and metrics, by the value of one key if that is asked."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...tasks.metrics import metric_named
from ..record.identity import is_upstream_option
from ..record.schema import flat_config
from ..typesetting.wrapping import shared_length
from .board import Benchmark, Board
from .naming import Name, value_text
from .paths import corpus_name, file_name
from .ranking import Ranking, Scored
from .rows import Row, grouped
from .stops import (
    BUDGET_KEYS,
    Defaults,
    Score,
    Stop,
    option_defaults,
    other_settings,
    score,
    stops_in,
)

DEV, SEED = "dev", "seed"
UNSET = "null"


class Place(NamedTuple):
    """What was measured. The readings of one place can be tested against each other."""

    task: str
    """A benchmark's title; without the training set, where that is what varies."""
    split: str
    metric: str
    grouping: str


@dataclass(frozen=True, eq=False)
class Reading(Score):
    place: Place
    system: Name
    """Without the key."""
    ranking: Ranking | None
    """There is none on dev."""

    @property
    def scored(self) -> Scored | None:
        """Its row on its test split."""
        return Scored(self.stop.row, self.ranking.key) if self.ranking else None

    @property
    def higher_is_better(self) -> bool:
        declared, metric = self.stop.row.result["task"]["metrics"], self.place.metric
        return declared.get(metric, metric_named(metric).better) == "higher"


class Line(NamedTuple):
    """A system in one benchmark, at each value that the key takes in its row."""

    benchmark: Benchmark
    task: str
    system: Name
    stops: list[Stop]

    @property
    def cells(self) -> set[tuple[str, str, str]]:
        """Those that it fills in a table."""
        return {(self.task, str(self.system), stop.value) for stop in self.stops}


def lines(board: Board, rows: Mapping[Benchmark, Sequence[Row]], key: str | None) -> list[Line]:
    """A row that would take another's cell goes by its whole name, and then its whole title."""
    defaults = option_defaults(row for benchmark in board.benchmarks for row in benchmark.rows)
    titles = {own: _family_title(own, board) if key in BUDGET_KEYS else own.title for own in rows}
    placed = [(titles[benchmark], row) for benchmark, own in rows.items() for row in own]
    systems = _systems(placed, key)
    found, taken = [], set()
    for benchmark, own in rows.items():
        for row in sorted(own, key=lambda row: (key in row.chosen, len(row.name.settings))):
            if not (stops := _stops_of(row, key, benchmark, defaults)):
                continue
            line = Line(benchmark, titles[benchmark], systems[row], stops)
            if line.cells & taken:
                line = line._replace(system=row.name)
            if line.cells & taken:
                line = line._replace(task=benchmark.title)
            taken |= line.cells
            found.append(line)
    return found


def readings(
    of: Sequence[Line], splits: Sequence[str] = (), metrics: Sequence[str] = ()
) -> list[Reading]:
    """By default of each task's ranking metric, on its clean splits with new voices first."""
    found = []
    for benchmark, own in grouped(of, lambda line: line.benchmark).items():
        rankings = [r for split in splits for r in _named(split, benchmark)]
        for ranking in rankings if splits else benchmark.new_voices_first:
            for metric in metrics or [benchmark.rankings[0].metric]:
                read = (_read(line, stop, ranking, metric) for line in own for stop in line.stops)
                found += filter(None, read)
    return found


def setting(row: Row, key: str) -> str | None:
    """The value that the row was run with, or that dev chose for it."""
    result = row.result
    values = flat_config(result["config"]) | result["system"].get("defaults", {})
    values |= {k: v for k, v in flat_config(result["config"]).items() if v is not None}
    values |= result["system"]["chosen_on_dev"] | row.name.settings
    values |= {"upstream": row.name.title, "data": corpus_name(result)} | row.chosen
    return file_name(value_text(values[key])) if key in values else None


def shared_title(titles: Sequence[str]) -> str:
    """The details with which all begin."""
    details = [title.split(", ") for title in titles]
    return ", ".join(details[0][: shared_length(details)])


def _family_title(benchmark: Benchmark, board: Board) -> str:
    family = next(family for family in board.families if benchmark in family)
    return shared_title([own.title for own in family]) or benchmark.title


def _stops_of(row: Row, key: str | None, benchmark: Benchmark, defaults: Defaults) -> list[Stop]:
    if key is None:
        return [Stop("", row, row.runs)]
    if key == SEED:
        return [Stop(value_text(run.seed), row, [run]) for run in row.runs]
    if key in BUDGET_KEYS:
        amount = benchmark.train_minutes / (60 if key == "train.hours" else 1)
        return [Stop(value_text(float(f"{amount:.3g}")), row, row.runs)] * bool(amount)
    if key != "upstream" and (row.is_fused or "upstream" not in row.result):
        return []
    stops = list(stops_in(row, key, defaults)) or [Stop(setting(row, key) or UNSET, row, row.runs)]
    # Of the trials that have one value, the first is dev's choice.
    by_value = grouped(stops, lambda stop: file_name(stop.value))
    mark = (
        f" id={row.name.settings['id']}"
        if _names_weights(key) and "id" in row.name.settings
        else ""
    )
    return [same[0]._replace(value=value + mark) for value, same in by_value.items()]


def _names_weights(key: str | None) -> bool:
    """Rows that differ only by their id are then two values of the key, and not two systems."""
    return key == "upstream" or is_upstream_option(key or "")


def _systems(placed: Sequence[tuple[str, Row]], key: str | None) -> dict[Row, Name]:
    """Other weights under one name are another system, unless the key is what changes them."""
    systems = {row: _without(row, key) for _, row in placed}
    if key and not _names_weights(key):
        namesakes = grouped(placed, lambda item: (item[0], str(systems[item[1]])))
        for alike in namesakes.values():
            marks = {row: row.front_end.partition(" id=")[2] for _, row in alike}
            if len(set(marks.values())) > 1:
                systems.update({row: systems[row].adding({"id": m}) for row, m in marks.items()})
    return systems


def _without(row: Row, key: str | None) -> Name:
    settings = other_settings(row, key or "")
    if "id" in row.name.settings and not _names_weights(key):
        settings["id"] = row.name.settings["id"]
    return Name("", settings) if key == "upstream" else row.name._replace(settings=settings)


def _named(split: str, benchmark: Benchmark) -> Iterator[Ranking | None]:
    yield from [None] * (split == DEV)
    yield from (ranking for ranking in benchmark.all_rankings if ranking.split == split)


def _read(line: Line, stop: Stop, ranking: Ranking | None, metric: str) -> Reading | None:
    if not (found := score(stop, ranking and ranking.key, metric)):
        return None
    split, grouping = (ranking.label, ranking.summary["grouping"]) if ranking else (DEV, "")
    place = Place(line.task, split, metric, grouping)
    return Reading(stop, found.by_seed, found.estimate, place, line.system, ranking)
