"""Predicted turns beside those of a reference."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from ... import UserError
from ..._utils.progress import say
from ..._utils.wording import some
from ...tasks.audio.paths import file_of
from ...tasks.metrics.diarisation import diarisation_error
from ...tasks.rttm import Recording, Turn, read_rttm, word
from .model import Model
from .narrowing import meant_languages


class Reference:
    def __init__(self, path: Path, recordings: Mapping[str, Recording], model: Model) -> None:
        """`recordings` are the RTTM names of the audio, by path. They may also have its suffix."""
        turns = read_rttm(path)
        found = {
            file: turns.get(own)
            or turns.get(own._replace(name=own.name + Path(file_of(file)).suffix))
            for file, own in recordings.items()
        }
        self._turns = {file: own for file, own in found.items() if own}
        if absent := [own.name for file, own in recordings.items() if file not in self._turns]:
            if not self._turns:
                raise UserError(
                    f"{path} is about {some(sorted({name for name, _ in turns}), 3)}, and not "
                    f"about {some(absent, 3)}. Give each recording that name."
                )
            say(f"{path} has no turns of {some(absent, 5)}, so no error is given for those.")
        labels = {turn.language for own in self._turns.values() for turn in own}
        typed = {word(name): name for name in model.languages}
        self._meant = typed | meant_languages(labels - {*typed}, model.languages)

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
