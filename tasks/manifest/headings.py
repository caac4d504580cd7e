"""What a column's heading suggests about its cells."""

import re

from .spelling import words


def word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


_FILLERS = word_set("id name no nr num number code key label hash idx index uuid list data")
_DESCRIPTIONS = word_set(
    "accent dialect variety variant region country locale language lang gender sex age genre "
    "emotion licence license domain corpus dataset text transcript transcription sentence prompt "
    "word title duration length second sample frame rate size date year vote"
)


def noun(heading: str) -> str:
    """What a heading is about: `speaker` in `main_speaker_ids`, but `age` in `speaker_age`."""
    named = [re.sub(r"(?<=..)(?<!^val)(ids?|s)$", "", word) for word in words(heading)]
    return next((word for word in reversed(named) if word not in _FILLERS), "")


def is_description(heading: str) -> bool:
    """Of a voice or a text. It may well follow the language, or hold numbers, and be no role."""
    return not _DESCRIPTIONS.isdisjoint([noun(heading), *words(heading)[-1:]])


def is_count(heading: str) -> bool:
    return words(heading)[:1] in (["n"], ["num"], ["number"])
