"""A corpus: what a reader lists, and the checked clips that come of it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import polars as pl

from ..._utils.wording import listed, some
from . import labels
from .clips import Reading, to_clips
from .roles import NONE, Choices, met_choices
from .side_tables import refuse_tables, side_tables


@dataclass(frozen=True)
class Listing:
    """The rows of a corpus as its files give them, with an `origin` each."""

    name: str
    rows: pl.DataFrame
    where: str
    """Names the corpus in messages."""
    official: bool = False
    excluded: dict[str, int] = field(default_factory=dict)
    notes: Sequence[str] = ()
    choices: Choices = field(default_factory=dict)
    """The reader's own, which the user's overrule."""
    folder: Path = Path()
    """Where relative paths start."""
    tables: Sequence[Path] | None = None
    """Those that have been read, if `folder` is a user's and may hold others."""


@dataclass(frozen=True)
class Corpus:
    """A table of clips, with the corpus's name and other metadata.

    `clips` has `COLUMNS`, `origin` (where the row came from, for messages) and any others, all
    text but `start` and `end` (seconds) and `vocals` (a list of [start, end] in the file).
    Paths are absolute.
    """

    name: str
    clips: pl.DataFrame
    official: bool
    """The splits are a publisher's: overlaps between them are recorded, not refused."""
    excluded: dict[str, int]
    """How many items were left out, by reason."""
    notes: Sequence[str]
    account: Sequence[str]
    """How it was read: the layout, the columns' roles and the labels that were joined."""
    headings: Sequence[str]
    """Of the rows that were listed."""
    labels: dict[str, str]
    """Each language label as typed, and as it is spelled in `clips`."""
    declined: Choices
    """The roles that were chosen to stay empty."""


def to_corpus(listing: Listing, layout: str, choices: Choices) -> Corpus:
    # A choice may be meant for another corpus of the run, and then leaves the reader's own.
    choices = {**choices, **listing.choices, **met_choices(choices, listing.rows.columns)}
    read = to_clips(listing.rows, listing.folder, listing.where, choices)
    if listing.tables is not None:
        refuse_tables(read.clips, side_tables(read.clips, listing.folder, listing.tables), choices)
    return Corpus(
        listing.name,
        read.clips,
        listing.official,
        listing.excluded,
        [*listing.notes, *read.notes],
        [*_columns_account(layout, read), *_labels_account(read.labels)],
        [name for name in listing.rows.columns if name != "origin"],
        read.labels,
        {role: name for role, name in choices.items() if name.lower() == NONE},
    )


def _columns_account(layout: str, read: Reading) -> Iterator[str]:
    clips = read.clips
    roles = [
        role if heading == role else f"{role} (from '{heading}')"
        for role, heading in read.roles.items()
        if role not in clips.columns or clips[role].count()
    ]
    how = "as a manifest" if layout == "manifest" else f"in the {layout} layout"
    lacks = "" if clips["speaker"].count() else " It names no speakers."
    yield f"Read {how}, which gives {listed(roles)}.{lacks}"
    if read.unused:
        yield f"Kept only for breakdowns: {some(read.unused)}."


def _labels_account(spelled: dict[str, str]) -> Iterator[str]:
    typed, alike = defaultdict(list), defaultdict(set)
    for label, spelling in sorted(spelled.items()):
        typed[spelling].append(label)
        alike[labels.standard(spelling) or spelling].add(spelling)
    if joined := [f"{listed(own)} as {name}" for name, own in typed.items() if len(own) > 1]:
        yield f"Labels joined: {some(joined, 10, '; ')}."
    if respelled := [
        f"{own[0]} as {name}" for name, own in typed.items() if own[1:] == [] and own != [name]
    ]:
        yield f"Labels respelled: {some(respelled, 10)}."
    if apart := [listed(sorted(names)) for names in alike.values() if len(names) > 1]:
        yield f"Labels kept apart, as they may mean different things: {some(apart, 10, '; ')}."
