"""What the pages' tables need beside their cells: their columns, and what the filter searches."""

import re
from typing import NamedTuple

from ..comparison.board import Benchmark
from ..comparison.rows import Row
from . import wording

ASCENDING, DESCENDING = "ascending", "descending"
# The parts of a trained system. A name leaves out those that have their default.
_PARTS = ("layers", "head", "tuning")


class Column(NamedTuple):
    label: str
    first: str | None = DESCENDING
    """The order that the first click gives, with the best end first; None if it cannot sort."""
    meaning: str = ""
    css: str = "num"
    is_sorted: bool = False


SYSTEM = Column("System", ASCENDING, css="name")
INTERVAL = Column("95% interval", None, css="span")


def best_first(higher_is_better: bool) -> str:
    return DESCENDING if higher_is_better else ASCENDING


def of_metric(name: str, higher_is_better: bool, is_sorted: bool = False) -> Column:
    direction = f"{'Higher' if higher_is_better else 'Lower'} is better"
    meaning = ". ".join(filter(None, [wording.metric(name).meaning, direction]))
    return Column(wording.heading(name), best_first(higher_is_better), meaning, is_sorted=is_sorted)


def filter_terms(benchmark: Benchmark) -> dict[str, list[str]]:
    """By the row's id, all that is true of it as `key=value`."""
    return {row.id: _terms(row) for row in benchmark.rows}


def _terms(row: Row) -> list[str]:
    words, config = re.split(r"[\s()]+", str(row.name)), row.result["config"]
    if "training" in row.result and not row.is_fused:
        unnamed = (key for key in _PARTS if key not in row.name.settings and config.get(key))
        words += [f"{key}={config[key]}" for key in unnamed]
    if licence := row.result.get("upstream", {}).get("licence"):
        words.append(f"licence={licence}")
    pairs = (word.split("=", 1) if "=" in word else ("upstream", word) for word in words)
    return [f"{key}={value}" for key, values in pairs for value in values.split(",") if value]
