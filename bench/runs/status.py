"""What became of each cell, kept in `OUT/.cells` so that any process can tell."""

import json
import subprocess
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, TypedDict

from ... import UserError
from ..._utils.errors import reason
from ..._utils.files import stamp, write_json
from ..._utils.locks import is_locked
from ...leaderboard.record.layout import RESULT_FILE, WEIGHTS_FILE, scores_path

STATES = ("done", "running", "pending", "failed")
SLURM_FOLDER = ".slurm"
_FOLDER = ".cells"


class Status(TypedDict):
    cell: str
    state: str
    reason: str | None
    run_dir: str | None
    log: str | None


@dataclass(frozen=True)
class StatusFile:
    """A cell's status file. It is keyed by the config alone, so a later try replaces an earlier."""

    out: Path
    key: str
    label: str

    @property
    def folder(self) -> Path:
        return self.out / _FOLDER

    @property
    def log_path(self) -> Path:
        return self.folder / f"{self.key}.log"

    @property
    def _path(self) -> Path:
        return self.folder / f"{self.key}.json"

    def record(self, state: str, **facts: Any) -> None:
        self.note(state=state, **facts)

    def note(self, **facts: Any) -> None:
        """Only a change is written, so finished runs can be had from a full or read-only disk."""
        old = _read(self._path)
        if (new := old | {"cell": self.label} | facts) != old:
            write_json(self._path, new)

    def read(self) -> dict[str, Any]:
        return _read(self._path)

    def fail(self, error: BaseException) -> None:
        self.log("".join(traceback.format_exception(error)))
        self.record("failed", reason=reason(error))

    def log(self, text: str) -> None:
        with suppress(OSError):  # a full disk is reported by the next write that matters
            self.folder.mkdir(parents=True, exist_ok=True)
            with self.log_path.open("a", encoding="utf-8", errors="backslashreplace") as file:
                print(text, file=file)

    @property
    def recorded_state(self) -> str | None:
        return self.read().get("state")

    def status(self) -> Status:
        return _status(self._path, lambda: None)


def statuses(out: Path) -> list[Status]:
    queue = cache(queued_jobs)
    found = [_status(path, queue) for path in (out / _FOLDER).glob("*.json")]
    if not found:
        raise UserError(f"{out} holds no runs. Give the folder that was named with out=.")
    # Several requests, such as one with a further test set, may have led to one run.
    found = {status["run_dir"] or id(status): status for status in found}.values()
    return sorted(found, key=lambda status: (STATES.index(status["state"]), status["cell"]))


def is_whole(run_dir: Path) -> bool:
    """Whether a run's result can be read, and the files that it promises are there."""
    path = run_dir / RESULT_FILE
    promised = _promised_files(path, stamp(path))
    return bool(promised) and all(file.is_file() for file in promised)


@lru_cache(maxsize=1 << 15)
def _promised_files(path: Path, version: object) -> list[Path]:
    """A sweep asks often, so each version of the result is parsed once."""
    result = _read(path)
    splits = result["metrics"] if isinstance(result.get("metrics"), dict) else ()
    weights = [path.with_name(WEIGHTS_FILE)] if splits and "training" in result else []
    return [*weights, *(scores_path(path.parent, split) for split in splits)]


def _read(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(path.read_bytes()))
    return {}


def queued_jobs() -> set[str] | None:
    """This user's Slurm jobs, or None where the queue cannot be asked. Needs no accounting."""
    with suppress(OSError, subprocess.SubprocessError):
        command = ["squeue", "--me", "--noheader", "--format", "%F"]
        return set(subprocess.check_output(command, text=True, timeout=60).split())
    return None


def _status(path: Path, queue: Callable[[], set[str] | None]) -> Status:
    facts = _read(path)
    state, why = facts.get("state"), facts.get("reason")
    if state not in STATES:
        state, why = "pending", "Its status file is damaged. The same command renews it."
    # The folder may be someone else's, so what it names is looked for inside it.
    run_name, lock_name = (Path(str(facts.get(key, "none"))).name for key in ("run", "lock"))
    run_dir = path.parents[1] / run_name
    if state == "running" and not is_locked(path.parent / lock_name):
        state, why = "pending", "It was interrupted. The same command resumes it."
    if state == "done" and not is_whole(run_dir):
        state, why = "pending", "Its run folder was removed or damaged."
    if state == "pending" and (job := facts.get("job")):
        jobs = queue()
        has_left = jobs is not None and job not in jobs
        why = (
            f"Slurm job {job} has ended. The same command resumes it."
            if has_left
            else f"Slurm job {job}."
        )
    log = path.with_suffix(".log")
    if slurm_log := facts.get("log"):
        log = path.parents[1] / SLURM_FOLDER / Path(str(slurm_log)).name
    return {
        "cell": facts.get("cell", path.stem),
        "state": state,
        "reason": why,
        "run_dir": str(run_dir.absolute()) if state == "done" else None,
        "log": str(log.absolute()) if log.exists() else None,
    }
