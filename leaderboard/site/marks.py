"""What a row is marked for, declared once for the page, the exports and the terminal."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ..comparison.ranking import ZERO_SHOT, Scored
from ..record.schema import chooses_on_heard_voices


class Mark(NamedTuple):
    field: str
    """Of the CSV and JSON."""
    symbol: str
    label: str
    meaning: str
    find: Callable[[Scored], Any]
    """True of a marked row; or a list, which says more."""
    is_caution: bool = True


def _of_upstream(field: str) -> Callable[[Scored], bool]:
    """A repeat of an older run may know what that did not record."""
    return lambda entry: any(
        result.get("upstream", {}).get(field)
        for run in entry.row.all_runs
        for result in run.systems
        if _fingerprint(result) in map(_fingerprint, entry.runs[0].systems)
    )


def _fingerprint(result: Mapping[str, Any]) -> str | None:
    return result.get("upstream", {}).get("fingerprint")


def takes_cautious_values(entry: Scored) -> bool:
    if "fusion" in entry.result:
        return entry.result["fusion"].get("has_equal_weights", False)
    return "training" in entry.result and entry.result["data"].get("lacks_new_voices", False)


def _chose_on_heard_voices(entry: Scored) -> bool:
    chooses = "training" in entry.result and not entry.row.is_fused
    is_heard = chooses_on_heard_voices(entry.result["data"])
    return chooses and is_heard and not takes_cautious_values(entry)


MARKS = (
    Mark(
        "pretrained_on_test", "†", "Pretrained on test corpus", "Pretrained on the test corpus",
        lambda entry: entry.pretrained_on_test,
    ),
    Mark(
        "fused_on_training_voices", "*", "Dev shares training voices",
        "Fitted on a dev that shares the training voices",
        lambda entry: entry.row.is_fused_on_training_voices and not takes_cautious_values(entry),
    ),
    Mark(
        "chosen_on_heard_voices", "‡", "Chosen on heard voices",
        "Its choices were made on a dev that shares the training voices", _chose_on_heard_voices,
    ),
    Mark(
        "at_edge", "^", "At the edge of what was tried",
        "Its chosen rate, setting or epoch lies at the edge of those tried",
        lambda entry: entry.row.edges,
    ),
    Mark(
        "second_choice", "°", "Not dev's choice",
        "The run that dev chose lacks this split, so the next best is shown",
        lambda entry: entry.is_second_choice,
    ),
    Mark(
        "lacks_languages", "¬", "Lacks languages",
        "It cannot answer some of the split's languages, whose clips count as errors",
        lambda entry: entry.lacking_languages,
    ),
    Mark(
        "zero_shot", "¤", "Zero-shot",
        "The checkpoint's own classifier, with no training here",
        lambda entry: entry.kind == ZERO_SHOT, is_caution=False,
    ),
    Mark(
        "imported", "«", "Imported",
        "Imported from another tool, so its training data and its cost are unknown",
        lambda entry: entry.is_imported,
    ),
    Mark(
        "saw_language_labels", "§", "Saw language labels",
        "Its upstream was trained with language labels",
        _of_upstream("saw_language_labels"), is_caution=False,
    ),
    Mark(
        "has_undisclosed_data", "¶", "Undisclosed data",
        "Its upstream's training data is not fully disclosed",
        _of_upstream("has_undisclosed_data"), is_caution=False,
    ),
)  # fmt: skip

Flags = Mapping[str, Any]
"""What each mark finds of one row, by its field. An export's record will do."""


class Legend(NamedTuple):
    """A mark that all of a table's rows have is said once, and drawn on none."""

    drawn: list[Mark]
    shared: list[Mark]

    def symbols(self, row: Flags) -> str:
        return "".join(mark.symbol for mark in self.drawn if row[mark.field])

    def after(self, name: str, row: Flags) -> str:
        return f"{name} {self.symbols(row)}".rstrip()

    @property
    def lines(self) -> list[str]:
        shared = [f"Every row: {m.meaning[0].lower()}{m.meaning[1:]}." for m in self.shared]
        return [*(f"{mark.symbol} {mark.meaning}." for mark in self.drawn), *shared]


def flags(entry: Scored) -> Flags:
    return {mark.field: mark.find(entry) for mark in MARKS}


def legend(rows: Sequence[Flags]) -> Legend:
    used = [mark for mark in MARKS if any(row[mark.field] for row in rows)]
    shared = [mark for mark in used if rows[1:] and all(row[mark.field] for row in rows)]
    return Legend([mark for mark in used if mark not in shared], shared)
