"""Predicted turns beside those of a reference."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from ... import UserError
from ..._utils.progress import say
from ..._utils.wording import some
from ...tasks.manifest.labels import matches
from ...tasks.metrics.diarisation import diarisation_error
from ...tasks.rttm import Turn, read_rttm, word


class Reference:
    def __init__(self, path: Path, recordings: Mapping[str, str], languages: Sequence[str]) -> None:
        """`recordings` are the RTTM names of the audio files, by path."""
        turns = read_rttm(path)
        spellings = {file: (name, name + Path(file).suffix) for file, name in recordings.items()}
        found = {
            file: turns.get(name) or turns.get(whole) for file, (name, whole) in spellings.items()
        }
        self._turns = {file: own for file, own in found.items() if own}
        if absent := [name for file, name in recordings.items() if file not in self._turns]:
            if not self._turns:
                raise UserError(
                    f"{path} is about {some([*turns], 3)}, and not about {some(absent, 3)}. "
                    "Name each recording as its file."
                )
            say(f"{path} has no turns of {some(absent, 5)}, so no error is given for those.")
        labels = {turn.language for own in self._turns.values() for turn in own}
        self._meant = matches(labels, languages) | {word(name): name for name in languages}
        if foreign := sorted(labels - self._meant.keys()):
            say(f"The run cannot answer {some(foreign, 5)}. `der` goes by no names.")

    def error(self, file: str, start: float, end: float, found: Sequence[Turn]) -> dict[str, float]:
        """On that span of a file. Empty if the reference has no turn in it."""
        truth = [
            Turn(
                max(start, turn.start),
                min(end, turn.end),
                self._meant.get(turn.language, turn.language),
            )
            for turn in self._turns.get(file, [])
            if min(end, turn.end) > max(start, turn.start)
        ]
        return diarisation_error(truth, found) if truth else {}
