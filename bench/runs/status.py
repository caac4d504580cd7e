"""What became of each cell, kept in `OUT/.cells` so that any process can tell."""

import subprocess
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypedDict

from ... import UserError
from ..._utils.errors import reason
from ..._utils.files import read_json, write_json
from ..._utils.locks import is_locked
from .integrity import CELLS_FOLDER, is_whole, lacks_attribution

STATES = ("done", "running", "pending", "failed")
SLURM_FOLDER = ".slurm"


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
        return self.out / CELLS_FOLDER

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
        old = read_json(self._path)
        if (new := old | {"cell": self.label} | facts) != old:
            write_json(self._path, new)

    def read(self) -> dict[str, Any]:
        return read_json(self._path)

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
    found = [_status(path, queue) for path in (out / CELLS_FOLDER).glob("*.json")]
    if not found:
        raise UserError(f"{out} holds no runs. Give the folder that was named with out=.")
    # Several requests, such as one with a further test set, may have led to one run.
    found = {status["run_dir"] or id(status): status for status in found}.values()
    return sorted(found, key=lambda status: (STATES.index(status["state"]), status["cell"]))


def queued_jobs() -> set[str] | None:
    """This user's Slurm jobs, or None where the queue cannot be asked. Needs no accounting."""
    with suppress(OSError, subprocess.SubprocessError):
        command = ["squeue", "--me", "--noheader", "--format", "%F"]
        return set(subprocess.check_output(command, text=True, timeout=60).split())
    return None


def _status(path: Path, queue: Callable[[], set[str] | None]) -> Status:
    facts = read_json(path)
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
    if state == "done" and lacks_attribution(run_dir, bool(facts.get("attribute"))):
        state, why = "pending", "Its attribution was removed or damaged."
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
