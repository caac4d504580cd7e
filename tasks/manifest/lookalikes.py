"""Stops where a role is empty and something unused looks like it, by its name or its cells.

Ignoring a speaker, split, span or channel changes a result, and guessing one may do so too.
"""

import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import polars as pl

from ... import UserError
from ..audio.paths import CHANNEL_MARK
from . import spans
from .headings import is_count, is_description, noun, word_set
from .roles import NONE, SPAN, Choices, declined_roles
from .span_lookalikes import unused_span, varies_in_a_file
from .spelling import is_missing, split_in_name, words

VOICES = word_set(
    "speaker spk spkr talker voice person participant subject informant reader narrator user "
    "client author actor performer artist singer vocalist caller contributor"
)
_SPLITS = word_set("split fold kfold partition")
_SPLIT_CELLS = (
    r"train\w*|trn?",
    r"dev\w{0,3}|val|valid\w*|cv",
    r"test\w*|tst|t[et]|eval\w*|h[eo]ld.*",
)
_CHANNELS = word_set("channel chan ch side leg party")
_MIN_REPEATS = 8  # fewer clips than these may share a cell and a language by chance
# For a column that no key could use as it is.
_REWRITES = {
    "start": "give its times in seconds as 'start' and 'end'",
    "split": "write train, dev or test in a column 'split'",
}


class UnsettledError(UserError):
    """`columns.ROLE=none` for each of `roles` would settle it."""

    def __init__(self, message: str, *roles: str) -> None:
        super().__init__(message)
        self.roles = roles


class Lookalike(NamedTuple):
    columns: dict[str, pl.Series]
    """By the role that each would take."""

    @property
    def role(self) -> str:
        return next(iter(self.columns))

    @property
    def what(self) -> str:
        return "the clips' spans" if self.role in SPAN else f"the {self.role}"

    @property
    def headings(self) -> str:
        return " and ".join(f"'{column.name}'" for column in self.columns.values())

    @property
    def next_step(self) -> str:
        first = self.columns[self.role]
        if self.role in SPAN and not all(map(spans.is_readable, self.columns.values())):
            return _REWRITES["start"]
        if self.role == "split" and not first.str.contains("^(?i:train(ing)?|test(ing)?)$").any():
            return _REWRITES["split"]
        keys = (f"columns.{role}={column.name}" for role, column in self.columns.items())
        return f"add {shlex.join(keys)}"


def refuse_columns(
    clips: pl.DataFrame, unused: list[pl.Series], choices: Choices, where: str
) -> None:
    """`clips` has the roles that were filled, and `unused` the same rows' other columns."""
    found = list(lookalikes(clips, unused, open_roles(clips, choices)))
    faults = [
        f"Nothing gives {each.what}, but {each.headings} may. If so, {each.next_step}; "
        f"if not, add columns.{each.role}={NONE}."
        for each in found
    ]
    if faults:
        message = "\n  ".join([f"{where} has columns that would be ignored:", *faults])
        raise UnsettledError(message, *(each.role for each in found))


def open_roles(clips: pl.DataFrame, choices: Choices) -> set[str]:
    """The roles that no row fills, and that the user has not declined."""
    declined = declined_roles(choices)
    declined |= set(SPAN) if declined.intersection(SPAN) else set()
    empty = {role for role in ("speaker", "split", "start", "end") if not clips[role].count()}
    has_channels = clips["path"].str.contains(CHANNEL_MARK, literal=True).any()
    return (empty if has_channels else empty | {"channel"}) - declined


def lookalikes(
    clips: pl.DataFrame, unused: Sequence[pl.Series], roles: set[str]
) -> Iterator[Lookalike]:
    columns = [_cells(column) for column in unused if not column.dtype.is_nested()]
    columns = [column for column in columns if column.count() and not column.name.endswith("_")]
    if roles & {"start", "end"} and (times := unused_span(clips, columns, roles)):
        yield Lookalike(times)
    tests: dict[str, list[Callable[[pl.DataFrame, pl.Series], object]]] = {
        "speaker": [_is_named_speaker, _follows_the_language],
        "split": [_is_split],
        "channel": [_is_channel],
    }
    for role in (role for role in tests if role in roles):
        found = (column for test in tests[role] for column in columns if test(clips, column))
        if (column := next(found, None)) is not None:
            yield Lookalike({role: column})


def _cells(column: pl.Series) -> pl.Series:
    cell = pl.col("cell")
    cells = column.cast(pl.String).alias("cell").to_frame()
    return cells.select(pl.when(~is_missing(cell)).then(cell)).to_series().alias(column.name)


def _is_named_speaker(clips: pl.DataFrame, column: pl.Series) -> bool:
    is_flag = column.str.contains(r"^(?i:yes|no|y|n|true|false|(fe)?male|[mf])$").all()
    return noun(column.name) in VOICES and not is_flag and not is_count(column.name)


def _follows_the_language(clips: pl.DataFrame, column: pl.Series) -> bool:
    """Whether the cells group the clips more finely than languages do, and seldom across them."""
    if is_description(column.name) or column.str.contains(r"^-?\d*[.,]\d*[1-9]|.{200}").any():
        return False
    groups = pl.DataFrame({"cell": column, "language": clips["language"]}).drop_nulls()
    num_languages = groups["language"].n_unique()
    groups = groups.group_by("cell").agg(clips=pl.len(), languages=pl.n_unique("language"))
    repeated = groups.filter(pl.col("clips") > 1)
    return (
        len(repeated) > num_languages > 1
        and repeated["clips"].sum() >= max(column.count() / 2, len(repeated) + _MIN_REPEATS)
        and (repeated["languages"] == 1).sum() >= 0.75 * len(repeated)
    )


def _is_split(clips: pl.DataFrame, column: pl.Series) -> bool:
    name, cells = noun(column.name), column.drop_nulls().unique()
    if name in _SPLITS or re.search("h[eo]ldout", "".join(words(column.name))):
        return True
    is_flag = len(cells) + column.has_nulls() <= 2
    if is_flag and (name in ("train", "dev", "val", "test") or _is_asking(column.name)):
        return True
    if len(cells) > 20:
        return False
    kinds = [found[0] for cell in cells if len(found := _splits_named_by(cell)) == 1]
    has_rest = column.has_nulls() or len(cells) == 2
    return 2 * len(kinds) >= len(cells) and (
        len({*kinds}) > 1 or (has_rest and _spells_a_split(cells))
    )


def _splits_named_by(cell: str) -> list[str]:
    own = words(cell) if len(cell) < 40 else []
    return [kind for kind in _SPLIT_CELLS if any(re.fullmatch(kind, word) for word in own)]


def _is_asking(heading: str) -> bool:
    """Such as `is_valid`, which is how fastai marks dev."""
    return words(heading)[:1] in (["is"], ["in"], ["for"]) and split_in_name(heading) is not None


def _spells_a_split(cells: pl.Series) -> bool:
    return cells.str.contains("^(?i:train|training|dev|test)$").any()


def _is_channel(clips: pl.DataFrame, column: pl.Series) -> bool:
    if not spans.names_channels(column) or is_count(column.name):
        return False
    has_sides = column.str.contains("^(?i:left|right|f?[lr]|ch.*)$").all()
    if not (noun(column.name) in _CHANNELS or has_sides or varies_in_a_file(clips, column)):
        return False
    return (spans.channel_counts(spans.probed(clips.select("path"))["path"]) > 1).any()
