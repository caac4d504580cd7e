"""The audio file behind a Kaldi or Lhotse command. Commands are read, never run."""

import os
import re
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ..audio.paths import file_of


class _Program(NamedTuple):
    """Patterns for the arguments that change only the encoding, sample rate or channel count."""

    flags: str
    options: str
    """Those that take a value."""
    pick: str = ""
    """An option with a value that keeps one channel: `side` counted from 1, or `index` from 0."""


_PROGRAMS = {
    "sox": _Program(
        r"-[DGqRVsuLB]\d?|--no-dither|--ignore-length",
        r"-[tcrbe]|--(type|channels|rate|bits|encoding)|rate|channels",
        r"remix (?:(?P<side>[1-9]\d?)|-)",
    ),
    "ffmpeg": _Program(
        r"-(i|y|vn|nostdin|nostats|hide_banner|bitexact)",
        r"-(f|ar|ac|ab|acodec|c:a|b:a|codec:a|sample_fmt|v|loglevel|threads)",
        r"(?:-map_channel 0\.0\.|-(?:af|filter:a|filter_complex) "
        r"(?:pan=(?:mono|1c) ?\| ?(?:c0|FC) ?= ?c?|channelmap=(?:map=)?))(?P<index>\d\d?|FL|FR)",
    ),
    "flac": _Program(r"-[cdsf]+|--(stdout|decode|silent|totally-silent|force)", ""),
    "sph2pipe": _Program(r"-[pua]", r"-f", r"-c (?P<side>[12])"),
    "cat": _Program("", ""),
}
_STANDARD_STREAMS = ("-", "pipe:", "pipe:0", "pipe:1", "/dev/stdin", "/dev/stdout")
NEXT_STEP = (
    "lidbench runs no commands: it reads the file out of plain sox, ffmpeg, flac, sph2pipe and cat "
    "conversions. Write the audio of the others to files, and list those."
)


class Input(NamedTuple):
    path: str
    side: int = 0
    """The one channel that is kept, counted from 1 as sox does; 0 if none is picked."""


def command_input(command: str) -> Input | None:
    """The one file that `command` converts, or None if it may do anything more than that."""
    command = re.sub(r"\s2>\s*/dev/null|\s<\s*/dev/null", " ", command).strip().removesuffix("|")
    lexer = shlex.shlex(command, posix=True, punctuation_chars=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    stages: list[list[str]] = [[]]
    try:
        for word in lexer:
            if word == "|":
                stages.append([])
            elif re.search(r"[$`]|^[;&<>()|]+$", word):
                return None
            else:
                stages[-1].append(word)
    except ValueError:  # an open quote
        return None
    parsed = [found for stage in stages if (found := _parse(stage))]
    if [len(operands) for operands, _ in parsed] != [1] + [0] * (len(stages) - 1):
        return None
    side, is_mono = 0, False
    for stage, (_, sides) in zip(stages, parsed, strict=True):
        if len(sides) > 1 or (is_mono and sides not in ([], [1])):
            return None
        side = side if is_mono else sum(sides)
        is_mono = is_mono or bool(sides) or makes_mono(" ".join(stage))
    return Input(parsed[0][0][0], side)


def makes_mono(command: str) -> bool:
    """Whether a command that picks no channel mixes them all."""
    return re.search(r"\s((-a?c|(--)?channels)\s*1|remix\s+-)(\s|\||$)", command) is not None


def _parse(words: list[str]) -> tuple[list[str], list[int]] | None:
    """A command's operands and the sides that it picks; None if any argument is unknown."""
    program = _PROGRAMS.get(Path(words[0]).name) if words else None
    if program is None:
        return None
    operands, sides, arguments = [], [], words[:0:-1]
    while arguments:
        word = arguments.pop()
        if word in _STANDARD_STREAMS or re.fullmatch(program.flags, word):
            continue
        if re.match(r"-[a-z]\d", word):  # as in -r16k
            word, arguments = word[:2], [*arguments, word[2:]]
        if arguments and (pick := re.fullmatch(program.pick, f"{word} {arguments[-1]}")):
            sides += [_side(name, value) for name, value in pick.groupdict().items() if value]
            del arguments[-1]
        elif re.fullmatch(program.options, word):
            del arguments[-1:]
        elif word.startswith("-"):
            return None
        else:
            operands.append(word)
    return operands, sides


def _side(group: str, value: str) -> int:
    return {"FL": 1, "FR": 2}.get(value) or int(value) + (group == "index")


def recipe_folder(list_folder: Path, paths: Iterable[str]) -> Path:
    """The folder that relative paths start at: the list's own, or one of the three above it."""
    relative = [path for path in paths if not path.startswith(("/", "~"))][:20]
    candidates = (list_folder, *list_folder.parents[:3])
    holding = (
        f for f in candidates if any(os.path.lexists(f / file_of(path)) for path in relative)
    )
    return next(holding, list_folder)
