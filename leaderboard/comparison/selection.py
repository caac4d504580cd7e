"""The readings that a user asks for. Whatever is asked for and not found is refused."""

from collections.abc import Mapping, Sequence

from ... import UserError
from ..._utils.wording import some
from ...tasks.metrics import METRICS
from ..record.schema import flat_config
from .board import Benchmark, Board
from .naming import RATES, canonical
from .readings import DEV, SEED, UNSET, Line, Reading, lines, readings, setting
from .rows import Row, narrowed, with_ids
from .stops import BUDGET_KEYS

# They say where a run ran or what it was tested on, so the runs of one row may differ in them.
_NOT_OF_A_SYSTEM = (
    "out",
    "device",
    "devices",
    "cache",
    "feed",
    "test_sets",
    "conditions",
    "speech",
)
# Their values are ranked apart, and so are columns already.
_OF_A_BENCHMARK = ("task", "data", "mono")


def selected(
    board: Board,
    key: str | None,
    splits: Sequence[str],
    metrics: Sequence[str],
    only: Mapping[str, Sequence[str]],
) -> tuple[list[Reading], list[str]]:
    """And the names of the rows that passed `only`, but have none of these readings."""
    rows = _kept(board, only)
    found = lines(board, rows, key and _checked(key, rows))
    if key and all(stop.value == UNSET for line in found for stop in line.stops):
        raise UserError(f"No run sets {key}. {_varying(rows)}")
    read = readings(found, splits, metrics)
    _refuse_missing(found, read, splits, metrics)
    shown = {each.stop.row for each in read}
    return read, [str(row.name) for own in rows.values() for row in own if row not in shown]


def _keys(rows: Mapping[Benchmark, Sequence[Row]]) -> set[str]:
    keys = {
        key
        for own in rows.values()
        for row in own
        for key in (*flat_config(row.result["config"]), *row.name.settings, *row.chosen)
    }
    return {key for key in keys if key.partition(".")[0] not in _NOT_OF_A_SYSTEM} - {"candidates"}


def _checked(key: str, rows: Mapping[Benchmark, Sequence[Row]]) -> str:
    if key in _OF_A_BENCHMARK:
        raise UserError(
            f"Runs that differ in {key} are never ranked together, and stand side by side in a "
            f"table as it is. {_varying(rows)}"
        )
    if key not in (known := _keys(rows) | {*BUDGET_KEYS, *RATES}):
        raise UserError(f"{UserError.unknown('key', key, known)} {_varying(rows)}")
    return key


def _varying(rows: Mapping[Benchmark, Sequence[Row]]) -> str:
    flat = [row for own in rows.values() for row in own]
    named = {key for row in flat for key in ("upstream", *row.name.settings, *RATES)}
    keys = {key for key in named - {"id"} if len({setting(row, key) for row in flat}) > 1}
    keys |= {key for row in flat for key in row.chosen}
    return f"These runs differ in: {', '.join(sorted(keys))}." if keys else "Sweep a key first."


def _kept(board: Board, only: Mapping[str, Sequence[str]]) -> dict[Benchmark, list[Row]]:
    by_size = (sorted(family, key=lambda own: own.train_minutes) for family in board.families)
    rows = {benchmark: benchmark.rows for family in by_size for benchmark in family}
    for key, wanted in only.items():
        if key not in (known := _keys(rows) - {SEED}):
            raise UserError.unknown("key for --only", key, known)
        have = {value for own in rows.values() for row in own for value in _values(row, key)}
        for value in wanted:
            if canonical(value) not in map(canonical, have):
                raise UserError(f"No row has {key}={value}. Choose from: {some(sorted(have))}.")
        matches = {value for value in have if canonical(value) in map(canonical, wanted)}
        rows = {each: _having(own, key, matches) for each, own in rows.items()}
    if not any(rows.values()):
        raise UserError("These runs are all baselines. Add a folder with another system.")
    return {benchmark: own for benchmark, own in rows.items() if own}


def _values(row: Row, key: str) -> set[str]:
    """Those that dev chose among, or else its one value."""
    return {own[key] for own in row.tried if key in own} or {setting(row, key) or UNSET}


def _having(rows: Sequence[Row], key: str, values: set[str]) -> list[Row]:
    """Dev chooses anew among the trials that are left."""
    kept = []
    for row in rows:
        if own := _values(row, key) & values:
            kept.append(narrowed(row, key, own) if any(key in each for each in row.tried) else row)
    return with_ids(kept)


def _refuse_missing(
    of: Sequence[Line], read: Sequence[Reading], splits: Sequence[str], metrics: Sequence[str]
) -> None:
    rankings = {ranking for line in of for ranking in line.benchmark.all_rankings}
    known = {DEV, *(ranking.split for ranking in rankings)}
    for split in set(splits) - known:
        raise UserError.unknown("split", split, known)
    runs = (run for line in of for stop in line.stops for run in stop.runs)
    stored = {name for run in runs for split in run.splits.values() for name in split.metrics}
    stored &= {
        *METRICS,
        *(name for line in of for name in line.benchmark.result["task"]["metrics"]),
    }
    for metric in set(metrics) - stored:
        raise UserError.unknown("metric", metric, stored)
    found = {each.ranking.split if each.ranking else DEV for each in read}
    lacking = {*splits} - found or {*metrics} - {each.place.metric for each in read}
    if lacking or not read:
        why = " Dev has only the task's first metric." * (DEV in splits and bool(metrics))
        what = ", ".join(sorted(lacking)) or "any split"
        raise UserError(f"None of these rows has a score for {what}.{why} Ask for another.")
