"""The audio file behind a Kaldi or Lhotse command. Commands are read, never run."""

import os
import re
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import soundfile


class _Program(NamedTuple):
    """Patterns for the arguments that change only the encoding, sample rate or channel count."""

    flags: str
    options: str
    """Those that take a value."""


_PROGRAMS = {
    "sox": _Program(
        r"-[DGqRVsuLB]\d?|--no-dither|--ignore-length",
        r"-[tcrbe]|--(type|channels|rate|bits|encoding)|rate|channels",
    ),
    "ffmpeg": _Program(
        r"-(i|y|vn|nostdin|nostats|hide_banner|bitexact)",
        r"-(f|ar|ac|ab|acodec|c:a|b:a|codec:a|sample_fmt|v|loglevel|threads)",
    ),
    "flac": _Program(r"-[cdsf]+|--(stdout|decode|silent|totally-silent|force)", ""),
    "sph2pipe": _Program(r"-[pua]", r"-[fc]"),
    "cat": _Program("", ""),
}
_STANDARD_STREAMS = ("-", "pipe:", "pipe:0", "pipe:1", "/dev/stdin", "/dev/stdout")
NEXT_STEP = (
    "lidbench runs no commands: it reads the file out of plain sox, ffmpeg, flac, sph2pipe and cat "
    "conversions. Write the audio of the others to files, and list those."
)


class Input(NamedTuple):
    path: str
    one_channel: bool = False
    """A single channel is meant, which is the whole file only if that is mono."""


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
    operands = [_operands(stage) for stage in stages]
    first = operands[0]
    if not first or len(first) > 1 or any(later != [] for later in operands[1:]):
        return None
    return Input(first[0], Path(stages[0][0]).name == "sph2pipe" and "-c" in stages[0])


def _operands(words: list[str]) -> list[str] | None:
    """What is left of a command without its harmless arguments; None if any is unknown."""
    program = _PROGRAMS.get(Path(words[0]).name) if words else None
    if program is None:
        return None
    operands, arguments = [], iter(words[1:])
    for word in arguments:
        if word in _STANDARD_STREAMS or re.fullmatch(program.flags, word):
            continue
        if re.fullmatch(program.options, word):
            next(arguments, None)
        elif not word.startswith("-"):
            operands.append(word)
        elif not (re.fullmatch(program.options, word[:2]) and word[2:3].isdigit()):  # as in -r16k
            return None
    return operands


def has_several_channels(path: str) -> bool:
    try:
        return soundfile.info(path).channels > 1
    except soundfile.LibsndfileError:
        return False  # reported with all other unreadable audio, when that is indexed


def recipe_folder(list_folder: Path, paths: Iterable[str]) -> Path:
    """The folder that relative paths start at: the list's own, or one of the three above it."""
    relative = [path for path in paths if not path.startswith(("/", "~"))][:20]
    candidates = (list_folder, *list_folder.parents[:3])
    holding = (f for f in candidates if any(os.path.lexists(f / path) for path in relative))
    return next(holding, list_folder)
