"""What became of each cell, kept in `OUT/.cells` so that any process can tell."""

import json
import traceback
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from ... import UserError
from ...tasks.files import write_json
from ..errors import reason
from ..locks import is_locked

STATES = ("done", "running", "pending", "failed")
_FOLDER = ".cells"


class Status(TypedDict):
    cell: str
    state: str
    reason: str | None
    run_dir: str | None
    log: str | None


@dataclass(frozen=True)
class Slot:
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
        write_json(self._path, _read(self._path) | {"cell": self.label} | facts)

    def enter(self, run_dir: Path, lock_path: Path, is_done: bool) -> None:
        if not is_locked(lock_path):
            names = {"run": run_dir.name, "lock": lock_path.name}
            self.record("done" if is_done else "pending", reason=None, **names)

    def fail(self, error: BaseException) -> None:
        self.log("".join(traceback.format_exception(error)))
        self.record("failed", reason=reason(error))

    def log(self, text: str) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        with self.log_path.open("a", encoding="utf-8") as file:
            print(text, file=file)

    @property
    def recorded_state(self) -> str | None:
        return _read(self._path).get("state")

    def status(self) -> Status:
        return _status(self._path)


def statuses(out: Path) -> list[Status]:
    found = [_status(path) for path in (out / _FOLDER).glob("*.json")]
    if not found:
        raise UserError(f"{out} holds no runs. Give the folder that was named with out=.")
    return sorted(found, key=lambda status: (STATES.index(status["state"]), status["cell"]))


def _read(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    return {}


def _status(path: Path) -> Status:
    facts = _read(path)
    state, why = facts.get("state", "pending"), facts.get("reason")
    run_dir = path.parents[1] / facts.get("run", "")
    if state == "running" and not is_locked(path.with_name(facts["lock"])):
        state, why = "pending", "It was interrupted. The same command resumes it."
    if state == "done" and not run_dir.exists():
        state, why = "pending", "Its run folder was removed."
    log = Path(facts.get("log") or path.with_suffix(".log"))
    return {
        "cell": facts.get("cell", path.stem),
        "state": state,
        "reason": why,
        "run_dir": str(run_dir.absolute()) if state == "done" else None,
        "log": str(log.absolute()) if log.exists() else None,
    }
