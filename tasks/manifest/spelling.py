"""The many ways in which people write one thing: a heading, a name, or nothing at all."""

import re
import unicodedata
from collections.abc import Callable, Mapping

import polars as pl

# As R, pandas, SQL and spreadsheets write it. `na` and `nan` are languages; `NA` and `NaN` are not.
_MISSING = r"NA(_\w+_)?|NaN|NaT|\\N|#[A-Z/0]+[!?]?|[\p{P}\p{S}\s]*|(?i:n[/.]a|<na>|none|null|blank)"
_UNKNOWN = (
    r"(?i:unk|und|(unknown|undefined|undetermined|unspecified|unlabell?ed|missing)( \w+)?|tbd|todo"
    r"|not? (available|applicable|given|known|data|label|value)|-1)"
)
SPLIT_OF_WORD = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["dev", "devel", "development", "val", "valid", "validation"], "dev"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}


def is_missing(cells: pl.Expr) -> pl.Expr:
    """Whether a cell is empty, or says that it is."""
    return _says(cells, _MISSING).fill_null(True)


def is_unknown(cells: pl.Expr) -> pl.Expr:
    return _says(cells, _UNKNOWN)


def _says(cells: pl.Expr, pattern: str) -> pl.Expr:
    return cells.str.normalize("NFKC").str.contains(rf"^[(<\[]?({pattern})[)>\].]?$")


def folded(text: str) -> str:
    """Without what typing adds: capitals, full-width forms, odd spaces and a closing full stop."""
    visible = re.sub(r"[\0\u200b\u200e\u200f\ufeff]", "", unicodedata.normalize("NFKC", text))
    return " ".join(visible.casefold().split()).rstrip(".,;")


def words(name: str) -> list[str]:
    """`speaker`, `id` for `SpeakerID`, `speaker_id` and `Speaker id (2)`."""
    return re.findall(r"[^\W\d_]+", re.sub(r"([a-z])([A-Z])", r"\1 \2", name).lower())


def split_in_name(name: str) -> str | None:
    """`train`, `dev` or `test`, if a word of a name says so."""
    found = re.findall(r"[a-z]+", name.lower())
    return next((SPLIT_OF_WORD[word] for word in found if word in SPLIT_OF_WORD), None)


def most_frequent_spellings(counts: Mapping[str, int], key: Callable[[str], str]) -> dict[str, str]:
    """Map each text to the most frequent of those that have its `key`."""
    usual: dict[str, str] = {}
    ordered = sorted(counts, key=lambda text: (-counts[text], text))
    return {text: usual.setdefault(key(text), text) for text in ordered}
