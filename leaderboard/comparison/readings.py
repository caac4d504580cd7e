"""Each system's scores on chosen splits and metrics, by the value of one key if that is asked."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import NamedTuple

from ...tasks.metrics import metric_named, statistics
from ..record import storage
from ..record.identity import is_upstream_option
from ..record.schema import flat_config
from ..record.summary import summarise_split
from ..typesetting.wrapping import shared_length
from .board import Benchmark, Board
from .curves import BUDGET_KEYS, Stop, other_settings, parts_of, stops_in
from .estimates import Interval, estimate_of, estimate_over, held_out, interval_of
from .naming import Name, value_text
from .paths import corpus_name, file_name
from .ranking import Ranking, Scored
from .rows import Row, grouped
from .runs import Run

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
class Reading:
    place: Place
    system: Name
    """Without the key."""
    stop: Stop
    ranking: Ranking | None
    """There is none on dev."""
    by_seed: list[float]
    interval: Interval
    estimate: statistics.Estimate | None = None

    @property
    def value(self) -> float:
        return fmean(self.by_seed)

    @property
    def deviation(self) -> float | None:
        """The sample standard deviation over seeds."""
        return stdev(self.by_seed) if self.by_seed[1:] else None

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


def lines(board: Board, rows: Mapping[Benchmark, Sequence[Row]], key: str | None) -> list[Line]:
    """A row that would take another's place goes by its whole name and title."""
    found, taken, defaults = [], set(), _defaults(board, key)
    titles = {own: _family_title(own, board) if key in BUDGET_KEYS else own.title for own in rows}
    placed = [(titles[benchmark], row) for benchmark, own in rows.items() for row in own]
    systems = _systems(placed, key)
    for benchmark, own in rows.items():
        title = titles[benchmark]
        for row in sorted(own, key=lambda row: (key in row.chosen, len(row.name.settings))):
            stops = _stops_of(row, key, benchmark, defaults.get(parts_of(row)))
            names = [(title, systems[row]), (title, row.name), (benchmark.title, row.name)]
            places = [{(task, str(name), stop.value) for stop in stops} for task, name in names]
            free = next((n for n, own in enumerate(places) if taken.isdisjoint(own)), -1)
            taken |= places[free]
            found += [Line(benchmark, *names[free], stops)] * bool(stops)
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


def _defaults(board: Board, key: str | None) -> dict[tuple, str | None]:
    """A run records an option's default only if it sets another value."""
    rows = (row for benchmark in board.benchmarks for row in benchmark.rows)
    known = ((row, row.result["system"].get("defaults", {})) for row in rows)
    return {parts_of(row): own[key] for row, own in known if key in own}


def _family_title(benchmark: Benchmark, board: Board) -> str:
    family = next(family for family in board.families if benchmark in family)
    return shared_title([own.title for own in family]) or benchmark.title


def _stops_of(row: Row, key: str | None, benchmark: Benchmark, default: str | None) -> list[Stop]:
    if key is None:
        return [Stop("", row, row.runs)]
    if key == SEED:
        return [Stop(value_text(run.seed), row, [run]) for run in row.runs]
    if key in BUDGET_KEYS:
        amount = benchmark.train_minutes / (60 if key == "train.hours" else 1)
        return [Stop(value_text(float(f"{amount:.3g}")), row, row.runs)] * bool(amount)
    if key != "upstream" and (row.is_fused or "upstream" not in row.result):
        return []
    stops = list(stops_in(row, key, default)) or [Stop(setting(row, key) or UNSET, row, row.runs)]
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
    if key in row.chosen:  # its name lists every candidate of the keys that stay fixed
        settings |= {name: row.chosen[name] for name in settings.keys() & row.chosen}
    if "id" in row.name.settings and not _names_weights(key):
        settings["id"] = row.name.settings["id"]
    return Name("", settings) if key == "upstream" else row.name._replace(settings=settings)


def _named(split: str, benchmark: Benchmark) -> Iterator[Ranking | None]:
    yield from [None] * (split == DEV)
    yield from (ranking for ranking in benchmark.all_rankings if ranking.split == split)


def _read(line: Line, stop: Stop, ranking: Ranking | None, metric: str) -> Reading | None:
    if not ranking:
        if metric != line.benchmark.rankings[0].metric or not (found := held_out(stop.runs)):
            return None
        by_seed = [own[0] for run in stop.runs if (own := held_out([run]))]
        return Reading(
            Place(line.task, DEV, metric, ""), line.system, stop, None, by_seed, found[1]
        )
    runs = _scored(stop, ranking)
    splits = [run.splits[ranking.key] for run in runs]
    if not splits or any(metric not in split.metrics for split in splits):
        return None
    is_ranked = metric == ranking.metric
    estimate = estimate_of(splits, metric) if is_ranked else _estimate(runs, ranking, metric)
    place = Place(line.task, ranking.label, metric, ranking.summary["grouping"])
    by_seed = [split.metrics[metric] for split in splits]
    return Reading(place, line.system, stop, ranking, by_seed, interval_of(estimate), estimate)


def _scored(stop: Stop, ranking: Ranking) -> list[Run]:
    """One run for each seed. A later test set may lie in another folder."""
    if not stop.value:
        return stop.row.scored.get(ranking.key, [])
    systems = {run.result["system"]["key"] for run in stop.runs}
    runs = (run for run in [*stop.row.all_runs, *stop.runs] if ranking.key in run.splits)
    by_system = {run.result["system"]["key"]: run for run in runs}
    return [run for system, run in by_system.items() if system in systems]


def _estimate(runs: Sequence[Run], ranking: Ranking, metric: str) -> statistics.Estimate | None:
    """For another metric than the board has read."""
    if not metric_named(metric).jackknife:
        return None
    by_seed = []
    for run in runs:
        groups = storage.read_summary(run.folder, run.result, ranking.split)[1]
        if metric not in groups:
            table = storage.read_scores(run.folder, ranking.split)
            groups = summarise_split(storage.scores_of(run.result, table), [metric])[1]
        if metric not in groups:
            return None
        by_seed.append((run.splits[ranking.key].metrics[metric], groups[metric].to_numpy()))
    return estimate_over(by_seed, runs[0].splits[ranking.key].group_clips, metric)
