"""From a table's raw rows to checked clips, with an account of how they were read."""

import os
import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

import polars as pl

from ... import UserError
from ..._utils.wording import listed, some
from ..audio.paths import CHANNEL_MARK
from ..limits import MAX_LABEL_CHARACTERS, MAX_LANGUAGES, MAX_SPLITS
from . import labels, spans, speakers
from .lookalikes import refuse_columns
from .roles import NONE, ROLES, SPAN, Choices, find_roles
from .spelling import folded, is_missing, is_unknown
from .tables import check_size, refuse

COLUMNS = ("id", "path", "language", "split", "speaker", "source", "start", "end")
FILE_COLUMNS = ("path", "lyrics", "words")
_SPLIT_SYNONYMS = {
    **dict.fromkeys(["valid", "validation", "val", "development", "devel"], "dev"),
    "training": "train",
    "testing": "test",
}
# Columns that lidbench adds to the clip and score tables; a user's get a trailing underscore.
_RESERVED = re.compile(r"(content|(start|end)_sample|num_samples|predicted|seconds|audio_key)_*")
# Score tables have `logp_` columns, and polars would take `*` and `^...$` for patterns.
_SPECIAL = re.compile(r"_*(logp_|\*$|\^|$)")
# These are read, and also stay under their own headings for breakdowns.
_KEPT_ROLES = ("duration", "channel")


class Reading(NamedTuple):
    clips: pl.DataFrame
    roles: dict[str, str]
    """The heading that serves as each role."""
    unused: list[str]
    labels: dict[str, str]
    """Each language label as typed, and as it is now spelled."""
    notes: list[str]


def to_clips(table: pl.DataFrame, folder: Path, where: str, choices: Choices) -> Reading:
    """Check and standardise raw rows, which need a path, a language and `origin`.

    Relative paths start at `folder`. `where` names the table in messages.
    """
    columns, roles, clips = _by_role(table, where, choices, ("path", "language"))
    _check_cells(clips, where)
    clips, roles = _located(clips, columns, roles, folder, choices)
    spelled = labels.unify(clips["language"])
    clips, notes = _with_speakers(_with_splits(clips), roles.get("speaker"))
    clips = clips.with_columns(pl.col("language").replace(spelled))

    unused = [name for name in columns if name not in roles.values()]
    refuse_columns(clips, [columns[name] for name in unused], choices, where)
    _check_spans_have_both_sides(clips)
    clips = _with_ids(clips)
    return Reading(_with_others(clips, columns, roles), roles, unused, spelled, notes)


def to_unlabelled_clips(
    table: pl.DataFrame, folder: Path, where: str, choices: Choices
) -> pl.DataFrame:
    """For audio that is only to be scored. A row needs just a path, and stays as typed."""
    columns, roles, clips = _by_role(table, where, choices, ("path",))
    clips, roles = _located(clips, columns, roles, folder, choices)
    unused = [column for name, column in columns.items() if name not in roles.values()]
    refuse_columns(clips, unused, {**choices, "speaker": NONE, "split": NONE}, where)
    _check_spans_have_both_sides(clips)
    language = pl.col("language")
    label = pl.when(~is_missing(language) & ~is_unknown(language)).then(language)
    return _with_others(clips.with_columns(label).drop("typed_path"), columns, roles)


def _by_role(
    table: pl.DataFrame, where: str, choices: Choices, required: tuple[str, ...]
) -> tuple[dict[str, pl.Series], dict[str, str], pl.DataFrame]:
    """The columns by heading, the heading of each role, and the roles' cells."""
    check_size(where, len(table))
    columns = _filled_columns(table, where, choices, required)
    origins = columns.pop("origin")
    # A column that is empty serves only where no other can.
    roles = find_roles(list(columns), choices)
    roles |= find_roles([name for name in columns if columns[name].count()], choices)
    clips = _with_roles(columns, roles, origins)
    refuse(clips.filter(pl.col("path").is_null()), "No path", "Fill it in or delete the row.")
    return columns, roles, clips


def _located(
    clips: pl.DataFrame,
    columns: dict[str, pl.Series],
    roles: Choices,
    folder: Path,
    choices: Choices,
) -> tuple[pl.DataFrame, dict[str, str]]:
    """With each row's file, channel and span; and the roles, less those that only describe."""
    clips = clips.with_columns(typed_path=pl.col("path").str.replace_all("\\", "/", literal=True))
    clips = clips.with_columns(
        pl.Series(name, [cell and _resolve(folder, cell) for cell in clips[name]], pl.String)
        for name in FILE_COLUMNS
        if name in clips.columns
    )
    roles = _without_descriptions(roles, columns, clips, choices)
    clips = spans.with_spans(clips, {role: columns[roles[role]] for role in SPAN if role in roles})
    if "channel" in roles:
        clips = spans.with_channels(clips, columns[roles["channel"]])
    return clips, roles


def _with_others(
    clips: pl.DataFrame, columns: dict[str, pl.Series], roles: Choices
) -> pl.DataFrame:
    if "vocals" in clips.columns and clips["vocals"].dtype == pl.String:
        clips = _with_vocal_spans(clips)
    taken = {name for role, name in roles.items() if role not in _KEPT_ROLES}
    kept = (column.alias(_kept_name(name)) for name, column in columns.items() if name not in taken)
    return clips.with_columns(kept).select(*COLUMNS, pl.exclude(COLUMNS))


def _filled_columns(
    table: pl.DataFrame, where: str, choices: Choices, required: tuple[str, ...]
) -> dict[str, pl.Series]:
    """The stripped cells of the rows that hold anything, by heading."""
    table = table.rename({name: f"_{name}" for name in table.columns if _SPECIAL.match(name)})
    headings = [name for name in table.columns if name != "origin"]
    names = listed([f"'{role}'" for role in required])
    for role in (role for role in required if role not in find_roles(headings, choices)):
        raise UserError(
            f"{where} has no '{choices.get(role, role)}' column (found: "
            f"{', '.join(headings) or 'nothing'}). Its header must name {names}, or "
            f"columns.{role}=HEADING must say which it is."
        )
    table = table.with_columns(pl.col(pl.String).str.strip_chars().replace("", None))
    table = table.filter(pl.any_horizontal(pl.exclude("origin").is_not_null()))
    if table.is_empty():
        raise UserError(f"{where} lists no clips. Add a row for each audio file.")
    return table.to_dict()


def _with_roles(columns: dict[str, pl.Series], roles: Choices, origins: pl.Series) -> pl.DataFrame:
    given = {role: columns[name] for role, name in roles.items() if role not in _KEPT_ROLES}
    absent = {name: None for name in COLUMNS if name not in given}
    clips = pl.DataFrame(given).with_columns(origins, **absent)
    # macOS stores an accented letter as two characters, so one name can be typed in two ways.
    return clips.with_columns(pl.col(COLUMNS).cast(pl.String)).with_columns(
        pl.col("language", "split", "speaker", "source").str.normalize()
    )


def _kept_name(heading: str) -> str:
    is_ours = _RESERVED.fullmatch(heading) or (heading in ROLES and heading not in _KEPT_ROLES)
    return f"{heading}_" if is_ours else heading


def _check_cells(clips: pl.DataFrame, where: str) -> None:
    language = pl.col("language")
    refuse(
        clips.filter(language.is_null()),
        "No language",
        "Fill it in or delete the row. pandas drops the code 'nan' unless keep_default_na=False.",
    )
    refuse(
        clips.filter(language.str.len_chars() > MAX_LABEL_CHARACTERS),
        f"These languages have over {MAX_LABEL_CHARACTERS} characters, which is the limit",
        "Check the language column.",
    )
    for name, limit in (("language", MAX_LANGUAGES), ("split", MAX_SPLITS)):
        if (count := clips[name].str.to_lowercase().n_unique()) > limit:
            raise UserError(
                f"{where} has {count:,} {name}s, such as '{clips[name][0]}'; the limit is "
                f"{limit:,}. Check its {name} column."
            )
    # `unknown` makes no class where it is the only label, or out of set in a test split.
    is_test = ~pl.col("split").str.contains("^(?i:train|dev|val)").fill_null(True)
    is_class = ~is_test & (language.n_unique() > 1)
    refuse(
        clips.filter(is_missing(language) | (is_unknown(language) & is_class)),
        "These cells say that the language is missing",
        "Fill it in or delete the row. If this is a class, give it another name; Nauruan is 'nau'.",
        show="language",
    )


def _without_descriptions(
    roles: Choices, columns: dict[str, pl.Series], clips: pl.DataFrame, choices: Choices
) -> dict[str, str]:
    """A `duration` may only state a file's length, and a `channel` may name a broadcaster."""

    def is_span(duration: pl.Series) -> bool:
        sides = (columns[roles[side]] for side in ("start", "end") if side in roles)
        if any(spans.is_given(side).any() for side in sides):
            return True
        # NeMo reads that much of each file, from its start.
        return roles["path"] == "audio_filepath" and spans.cuts_files(clips, {"duration": duration})

    tests = {"duration": is_span, "channel": spans.names_channels}
    return {
        role: name
        for role, name in roles.items()
        if role not in tests or choices.get(role, NONE) != NONE or tests[role](columns[name])
    }


def _with_speakers(clips: pl.DataFrame, heading: str | None) -> tuple[pl.DataFrame, list[str]]:
    speaker = pl.col("speaker")
    clips = clips.with_columns(
        speaker=pl.when(~is_missing(speaker) & ~is_unknown(speaker)).then(speaker)
    )
    for other in ("language", "id"):
        is_copy = clips.select(speaker.str.to_lowercase().eq(pl.col(other).str.to_lowercase()))
        if is_copy.to_series().fill_null(False).all() and len(clips) > 1:
            note = f"'{heading}' only repeats the {other}, so no speakers are known."
            return clips.with_columns(speaker=pl.lit(None, pl.String)), [note]
    notes = []
    if 0 < (unnamed := clips["speaker"].null_count()) < len(clips):
        notes.append(f"{unnamed:,} of {len(clips):,} clips name no speaker.")
    if respelled := speakers.unify(clips["speaker"]):
        pairs = [listed([repr(name), repr(usual)]) for name, usual in sorted(respelled.items())]
        notes.append(f"Joined as one speaker: {some(pairs, 3, '; ')}.")
    return clips.with_columns(speaker.replace(respelled)), notes


def _check_spans_have_both_sides(clips: pl.DataFrame) -> None:
    if bool(clips["start"].count()) != bool(clips["end"].count()):
        refuse(
            clips.filter(pl.col("path").is_duplicated()),
            f"These rows cut a file up but have no '{'start' if clips['end'].count() else 'end'}'",
            "Name the two columns 'start' and 'end'.",
        )


def _resolve(folder: Path, cell: str) -> str:
    path = os.path.join(folder, os.path.expanduser(cell.replace("\\", "/")))  # noqa: PTH111, PTH118
    return path if cell.isascii() or os.path.lexists(path) else _as_on_disk(path)


def _as_on_disk(path: str) -> str:
    """Spell each accented name as the disk does, composed or decomposed."""
    found = ""
    for name in Path(path).parts:
        forms = (name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD")))
        candidates = [os.path.join(found, form) for form in forms]  # noqa: PTH118
        found = next(filter(os.path.lexists, candidates), candidates[0])
    return found


def _with_splits(clips: pl.DataFrame) -> pl.DataFrame:
    typed = clips["split"].drop_nulls().unique()
    split = pl.col("split").replace({name: folded(name).replace(" ", "_") for name in typed})
    is_given = ~is_missing(pl.col("split")) & ~split.is_in(["na", "nan"])
    clips = clips.with_columns(split=pl.when(is_given).then(split.replace(_SPLIT_SYNONYMS)))
    if clips["split"].null_count() < len(clips):
        refuse(
            clips.filter(pl.col("split").is_null()),
            "No split, though other rows have one",
            "Give every row a split, or remove the column to have splits made.",
        )
    refuse(
        clips.filter(~pl.col("split").str.contains(r"^\w[\w.-]{0,99}$")).unique("split"),
        "A split's name becomes a file name, and this cannot",
        "Use letters, digits, '_', '.' and '-'.",
        show="split",
    )
    return clips


def _with_ids(clips: pl.DataFrame) -> pl.DataFrame:
    start, end = (pl.col(name).cast(pl.String) for name in ("start", "end"))
    span = pl.format("@{}-{}", start.fill_null("0.0"), end.fill_null("")).replace("@0.0-", "")
    channel = pl.col("path").str.extract(rf"({CHANNEL_MARK}\d+)$").fill_null("")
    place = pl.col("typed_path").str.strip_suffix(channel) + channel + span
    clips = clips.with_columns(pl.col("id").fill_null(place).str.normalize()).drop("typed_path")
    refuse(
        clips.filter(pl.struct("split", "id").is_duplicated()).sort("id", maintain_order=True),
        "These clips are listed more than once in a split",
        "Delete the repeats, or give each row its own id.",
        show="id",
    )
    return clips


def _with_vocal_spans(clips: pl.DataFrame) -> pl.DataFrame:
    """Parse `1.5-4 9-12`, the JSON list `[[1.5, 4], [9, 12]]`, or `none`."""
    cell = pl.col("vocals")
    text = pl.when(cell.str.starts_with("[")).then(cell).otherwise(cell.str.replace_all(",", "."))
    numbers = text.str.extract_all(r"[0-9]+(?:\.[0-9]+)?").cast(pl.List(pl.Float64))
    starts, ends = numbers.list.gather_every(2), numbers.list.gather_every(2, offset=1)
    fault = "'vocals' is not a list of spans"
    next_step = "Write start-end pairs in seconds, such as 1.5-4 9-12, or 'none'."
    malformed = ~cell.str.contains(r"^(?i:none|[0-9\s.,;\[\]-]*)$") | (numbers.list.len() % 2 == 1)
    refuse(clips.filter(malformed), fault, next_step)
    refuse(clips.filter((ends - starts).list.min() <= 0), fault, next_step)
    pairs = pl.concat_list(pl.element().gather_every(2), pl.element().gather_every(2, offset=1))
    return clips.with_columns(numbers.list.eval(pairs))
