"""What `predict` is asked for beyond a verdict on each clip, checked before any work."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ... import UserError
from ...tasks.protocol.task_data import MAX_WINDOW_SECONDS

_SUFFIXES = {"out": (".csv", ".rttm"), "confident": (".csv",), "contradicted": (".csv",)}


@dataclass(frozen=True)
class Wanted:
    timeline_seconds: float | None
    asks_for_segments: bool
    min_probability: float | None
    reference: Path | None
    out: Path | None
    confident: Path | None
    contradicted: Path | None

    @property
    def rttm(self) -> Path | None:
        return self.out if self.out and self.out.suffix.lower() == ".rttm" else None

    @property
    def csv(self) -> Path | None:
        return None if self.rttm else self.out

    @property
    def segments(self) -> bool:
        """An RTTM file has them, unless it is to have the timeline."""
        is_implied = self.timeline_seconds is None and bool(self.rttm or self.reference)
        return self.asks_for_segments or is_implied

    @property
    def stretches(self) -> bool:
        return self.segments or self.timeline_seconds is not None

    @property
    def selects(self) -> bool:
        return bool(self.confident or self.contradicted)

    def check(self, sources: Sequence[Path]) -> None:
        step, least = self.timeline_seconds, self.min_probability
        if step is not None and not 0.1 <= step <= MAX_WINDOW_SECONDS:
            raise UserError(f"Give the timeline a step of 0.1 to {MAX_WINDOW_SECONDS} seconds.")
        if step is not None and self.segments:
            raise UserError("--timeline has equal steps, and --segments finds the turns. Keep one.")
        if self.stretches and self.csv:
            raise UserError(f"{self.csv} has one row for each clip. Write turns to a .rttm file.")
        if least is not None and not self.selects:
            raise UserError("--min-probability is only used with --confident or --contradicted.")
        if least is not None and not 0 <= least <= 1:
            raise UserError(f"--min-probability {least:g} is out of range. Give 0 to 1.")
        self._check_files([*sources, *filter(None, [self.reference])])

    def _check_files(self, read: list[Path]) -> None:
        taken = {path.resolve() for path in read}
        for option, suffixes in _SUFFIXES.items():
            if (path := getattr(self, option)) is None:
                continue
            if path.suffix.lower() not in suffixes or path.is_dir():
                raise UserError(f"--{option} {path} must name a {' or '.join(suffixes)} file.")
            if path.resolve() in taken:
                raise UserError(f"--{option} would overwrite {path}, which is in use. Rename it.")
            if option != "out" and path.exists() and not _is_selection(path):
                raise UserError(f"--{option} would overwrite {path}. Name another file.")
            taken.add(path.resolve())


def _is_selection(path: Path) -> bool:
    """Whether an earlier `--confident` or `--contradicted` wrote it."""
    with path.open("rb") as file:
        header = {*file.readline().strip().split(b",")}
    return b"probability" in header and b"audio_key" not in header
