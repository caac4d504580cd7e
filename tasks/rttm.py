"""RTTM files, in which each line gives a recording, a span of it and its language."""

import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from .. import UserError
from .._utils.files import atomic, read_text
from .audio.paths import split_channel


class Recording(NamedTuple):
    name: str
    channel: str | None = None
    """Counted from 1. None is all of them."""


class Turn(NamedTuple):
    start: float
    end: float
    language: str


def word(text: str) -> str:
    """Spaces separate a line's fields."""
    return re.sub(r"\s", "_", text)


def recording_names(paths: Iterable[str]) -> dict[str, Recording]:
    """A file's stem or, if another has that too, its path below the folder that holds them all."""
    parts = {path: split_channel(path) for path in paths}
    files = {file for file, _ in parts.values()}
    top = os.path.commonpath([Path(file).parent for file in files])
    stems = Counter(word(Path(file).stem) for file in files)
    names = {
        file: stem if stems[stem] == 1 else word(Path(file).relative_to(top).as_posix())
        for file in files
        for stem in [word(Path(file).stem)]
    }
    if len({*names.values()}) < len(names):
        raise UserError(
            "Two files' names differ only in spaces, which RTTM cannot hold. Rename one."
        )
    return {
        path: Recording(names[file], None if channel is None else str(channel + 1))
        for path, (file, channel) in parts.items()
    }


def write_rttm(path: Path, turns: Mapping[Recording, Iterable[Turn]]) -> None:
    """As `SPEAKER` lines, which are all that the usual scoring tools read."""
    lines = (
        f"SPEAKER {name} {channel or 1} {start:.3f} {end - start:.3f} "
        f"<NA> <NA> {word(language)} <NA> <NA>\n"
        for (name, channel), own in turns.items()
        for start, end, language in own
    )
    with atomic(path) as scratch:
        scratch.write_text("".join(lines), encoding="utf-8")


def read_rttm(path: Path) -> dict[Recording, list[Turn]]:
    """By channel, and for all channels. Beside `LANGUAGE` lines, `SPEAKER` lines name people."""
    lines = [line.split() for line in read_text(path).splitlines()]
    by_type: dict[str, dict[Recording, list[Turn]]] = {"SPEAKER": {}, "LANGUAGE": {}}
    for number, fields in enumerate(lines, 1):
        if fields and (turns := by_type.get(fields[0].upper())) is not None:
            turn = _turn(fields, f"{path} line {number}")
            for channel in (None, fields[2]):
                turns.setdefault(Recording(fields[1], channel), []).append(turn)
    if not any(by_type.values()):
        raise UserError(f"{path} has no SPEAKER or LANGUAGE line, with spaces between its fields.")
    return by_type["SPEAKER"] | by_type["LANGUAGE"]


def _turn(fields: list[str], where: str) -> Turn:
    with suppress(ValueError, IndexError):
        start, seconds = (float(text.replace(",", ".")) for text in fields[3:5])
        if 0 <= start <= start + seconds < math.inf and fields[7].upper() != "<NA>":
            return Turn(start, start + seconds, fields[7])
    raise UserError(
        f"{where} is no turn. Write it as: SPEAKER RECORDING 1 START DURATION <NA> <NA> LANGUAGE, "
        "with times in seconds and no space in a name."
    )
