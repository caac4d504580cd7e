"""Stops where a role is empty and something unused looks like it, by its name or its cells.

Ignoring a speaker, split, span or channel changes a result, and guessing one may do so too.
"""

import shlex
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import polars as pl

from ... import UserError
from . import spans
from .roles import NONE, SPAN, Choices
from .spelling import is_missing, split_in_name, words


def _set(text: str) -> frozenset[str]:
    return frozenset(text.split())


_FILLERS = _set("id name no nr num number code key label hash idx index uuid list data")
_VOICES = _set(
    "speaker spk spkr talker voice person participant subject informant reader narrator user "
    "client author actor performer artist singer vocalist caller contributor"
)
# These describe a voice or a text. They may well follow the language without naming a speaker.
_DESCRIPTIONS = _set(
    "accent dialect variety variant region country locale language lang gender sex age genre "
    "emotion licence license domain corpus dataset text transcript transcription sentence prompt "
    "word title duration length seconds samples frames rate size date year votes"
)
_SPLITS = _set("split fold kfold partition holdout heldout")
_STARTS = _set("start begin onset offset from since beg tbeg tmin xmin starttime begintime tstart")
_ENDS = _set("end stop to until till tend tmax xmax endtime")
_DURATIONS = _set("duration dur")
_CHANNELS = _set("channel chan ch side leg party track")
_TIME = r"\d[\d.,:]*"
_MIN_REPEATS = 8  # fewer clips than these may share a cell and a language by chance


class Lookalike(NamedTuple):
    what: str
    headings: dict[str, str]
    """By the role that each would take."""

    @property
    def columns(self) -> str:
        return " and ".join(f"'{name}'" for name in self.headings.values())

    @property
    def refusal(self) -> str:
        return f"columns.{next(iter(self.headings))}={NONE}"


def refuse_columns(
    clips: pl.DataFrame, unused: list[pl.Series], choices: Choices, where: str
) -> None:
    """`clips` has the roles that were filled, and `unused` the same rows' other columns."""
    faults = []
    for found in lookalikes(clips, unused, open_roles(clips, choices)):
        keys = (shlex.quote(f"columns.{role}={name}") for role, name in found.headings.items())
        faults.append(
            f"Nothing gives {found.what}, but {found.columns} may. If so, add {' '.join(keys)}; "
            f"if not, add {found.refusal}."
        )
    if faults:
        raise UserError("\n  ".join([f"{where} has columns that would be ignored:", *faults]))


def open_roles(clips: pl.DataFrame, choices: Choices) -> set[str]:
    """The roles that no row fills, and that the user has not declined."""
    declined = {role for role, name in choices.items() if name.lower() == NONE}
    declined |= set(SPAN) if declined.intersection(SPAN) else set()
    empty = {role for role in ("speaker", "split", "start", "end") if not clips[role].count()}
    has_channels = clips["path"].str.contains("#channel=", literal=True).any()
    return (empty if has_channels else empty | {"channel"}) - declined


def lookalikes(
    clips: pl.DataFrame, unused: Sequence[pl.Series], roles: set[str]
) -> Iterator[Lookalike]:
    columns = [_cells(column) for column in unused if not column.dtype.is_nested()]
    columns = [column for column in columns if column.count() and not column.name.endswith("_")]
    if roles & {"start", "end"} and (headings := _span(clips, columns, roles)):
        yield Lookalike("the clips' spans", headings)
    tests: dict[str, list[Callable[[pl.DataFrame, pl.Series], object]]] = {
        "speaker": [_is_named_speaker, _follows_the_language],
        "split": [_is_split],
        "channel": [_is_channel],
    }
    for role in (role for role in tests if role in roles):
        found = (column for test in tests[role] for column in columns if test(clips, column))
        if (column := next(found, None)) is not None:
            yield Lookalike(f"the {role}", {role: column.name})


def _cells(column: pl.Series) -> pl.Series:
    cell = pl.col("cell")
    cells = column.cast(pl.String).alias("cell").to_frame()
    return cells.select(pl.when(~is_missing(cell)).then(cell)).to_series().alias(column.name)


def _noun(column: pl.Series) -> str:
    """What a heading is about: `speaker` in `main_speaker_id`, but `age` in `speaker_age`."""
    named = [word.removesuffix("id") or word for word in words(column.name)]
    return next((word for word in reversed(named) if word not in _FILLERS), "")


def _is_named_speaker(clips: pl.DataFrame, column: pl.Series) -> bool:
    is_flag = column.str.contains(r"^(?i:yes|no|y|n|true|false)$").all()
    is_count = words(column.name)[:1] in (["n"], ["num"], ["number"])
    return _noun(column).removesuffix("s") in _VOICES and not is_flag and not is_count


def _follows_the_language(clips: pl.DataFrame, column: pl.Series) -> bool:
    """Whether the cells group the clips more finely than languages do, and seldom across them."""
    is_description = {_noun(column), _noun(column).removesuffix("s")} & _DESCRIPTIONS
    if is_description or column.str.contains(r"^-?\d*[.,]\d*[1-9]|.{200}").any():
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
    if _noun(column) in _SPLITS or split_in_name(_noun(column)):
        return True
    cells = column.drop_nulls().unique()
    if len(cells) > 20:
        return False
    named = [split for cell in cells if (split := split_in_name(" ".join(words(cell)[:2])))]
    return 2 * len(named) >= len(cells) and (len(set(named)) > 1 or column.has_nulls())


def _is_channel(clips: pl.DataFrame, column: pl.Series) -> bool:
    if not spans.names_channels(column):
        return False
    rows = clips.select("path", "start", "end").with_columns(cell=column)
    tells_rows_apart = rows.n_unique() > rows.drop("cell").n_unique()
    is_side = column.str.contains("^(?i:left|right)$").any()
    is_named = _noun(column) in _CHANNELS and "num" not in words(column.name)[:1]
    probed = spans.probed(rows.select("path"))["path"]
    return (is_named or is_side or tells_rows_apart) and (spans.channel_counts(probed) > 1).any()


def _span(clips: pl.DataFrame, columns: list[pl.Series], roles: set[str]) -> dict[str, str]:
    """Columns of times that would give other audio than the rows now mean."""
    times = [column for column in columns if column.str.contains(f"^{_TIME}$").all()]

    def named(nouns: frozenset[str]) -> pl.Series | None:
        return next((column for column in times if nouns.intersection(words(column.name))), None)

    candidates = {"start": named(_STARTS), "end": named(_ENDS)}
    found = {role: c for role, c in candidates.items() if role in roles and c is not None}
    if "end" in roles and "end" not in found and (duration := named(_DURATIONS)) is not None:
        found["duration"] = duration
    if found and _cuts_files(clips, found):
        return {role: column.name for role, column in found.items()}
    if not roles.issuperset(["start", "end"]):
        return {}
    # Whatever their names: a cell such as 1.5-4, or two times that tell a file's rows apart.
    for column in columns:
        is_range = column.str.contains(rf"^\W*{_TIME}\s*(-+>?|–|to|,\s)\s*{_TIME}\W*$").all()
        if is_range and _noun(column) not in _DESCRIPTIONS and _varies_in_a_file(clips, column):
            return {"start": column.name}
    for start, end in pairwise(times):
        if _varies_in_a_file(clips, start) and (_number(start) < _number(end)).all():
            return {"start": start.name, "end": end.name}
    return {}


def _cuts_files(clips: pl.DataFrame, found: dict[str, pl.Series]) -> bool:
    """Files are asked where they can tell: not about a start alone, nor about samples."""
    times = {side: clips[side] for side in ("start", "end") if clips[side].count()} | found
    in_other_units = any(spans.FILE_UNITS.intersection(words(c.name)) for c in found.values())
    return (
        list(times) == ["start"]
        or (in_other_units and "start" in times)
        or any(_varies_in_a_file(clips, column) for column in found.values())
        or spans.cuts_files(clips, times)
    )


def _varies_in_a_file(clips: pl.DataFrame, column: pl.Series) -> bool:
    rows = clips.select("path", "start", "end")
    return rows.with_columns(cell=column).n_unique() > rows.n_unique()


def _number(column: pl.Series) -> pl.Series:
    return column.str.replace(",", ".").str.replace_all(":", "").cast(pl.Float64, strict=False)
