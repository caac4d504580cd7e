"""RTTM files, in which each line gives a recording, a span of it and its language."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from .. import UserError
from .._utils.files import atomic, read_text
from .audio.paths import split_channel

_TYPES = ("SPEAKER", "LANGUAGE")


class Turn(NamedTuple):
    start: float
    end: float
    language: str


def word(text: str) -> str:
    """Spaces separate a line's fields."""
    return re.sub(r"\s", "_", text)


def recording_names(paths: Iterable[str]) -> dict[str, str]:
    """The files' stems or, if two are alike, their paths below the folder that holds them all."""
    files = {path: split_channel(path) for path in paths}
    top = os.path.commonpath([Path(file).parent for file, _ in files.values()])
    for name_of in (lambda file: file.stem, lambda file: file.relative_to(top).as_posix()):
        names = {
            path: word(name_of(Path(file))) + ("" if channel is None else f"-{channel}")
            for path, (file, channel) in files.items()
        }
        if len({*names.values()}) == len(names):
            return names
    raise UserError("Two files' names differ only in spaces, which RTTM cannot hold. Rename one.")


def write_rttm(path: Path, turns: Mapping[str, Iterable[Turn]]) -> None:
    """As `SPEAKER` lines, which are all that the usual scoring tools read."""
    lines = (
        f"SPEAKER {name} 1 {start:.3f} {end - start:.3f} <NA> <NA> {word(language)} <NA> <NA>\n"
        for name, own in turns.items()
        for start, end, language in own
    )
    with atomic(path) as scratch:
        scratch.write_text("".join(lines), encoding="utf-8")


def read_rttm(path: Path) -> dict[str, list[Turn]]:
    """By recording. Where it has `LANGUAGE` lines, its `SPEAKER` lines name people."""
    lines = [line.split() for line in read_text(path).splitlines()]
    present = [kind for kind in _TYPES if any(own and own[0].upper() == kind for own in lines)]
    if not present:
        raise UserError(f"{path} has no SPEAKER or LANGUAGE line, with spaces between its fields.")
    turns = defaultdict(list)
    for number, fields in enumerate(lines, 1):
        if fields and fields[0].upper() == present[-1]:
            turn = _turn(fields, f"{path} line {number}")
            turns[fields[1]].append(turn)
    return dict(turns)


def _turn(fields: list[str], where: str) -> Turn:
    with suppress(ValueError, IndexError):
        start, seconds = (float(text.replace(",", ".")) for text in fields[3:5])
        if 0 <= start <= start + seconds < math.inf and fields[7].upper() != "<NA>":
            return Turn(start, start + seconds, fields[7])
    raise UserError(
        f"{where} is no turn. Write it as: SPEAKER RECORDING 1 START DURATION <NA> <NA> LANGUAGE, "
        "with times in seconds and no space in a name."
    )
