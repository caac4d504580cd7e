"""A plugin can change without its fingerprint, say through a file that it reads as it runs.

Each output on the fixed clip that an `out` folder has seen for a fingerprint gets a number. Runs
of different numbers are different systems.
"""

from filelock import FileLock

from ...leaderboard.record import ATTRIBUTION_FILE, RESULT_FILE, read_result
from ...tasks.progress import say
from ...upstreams.sources import is_plugin
from ...upstreams.upstream import Upstream
from ..features.probe import same_probe, save_probe
from .cell import Cell

# Wide enough for a GPU's reduced-precision convolutions: a false alarm would retrain a run.
_TOLERANCE = 0.01


def variant(cell: Cell, upstream: Upstream) -> int:
    if not is_plugin(cell.card):
        return 0
    number, stem = 0, cell.slot.folder / cell.upstream_fingerprint
    with FileLock(f"{stem}.lock"):
        while (path := stem.with_suffix(f".{number}.npy")).exists():
            if same_probe(path, upstream, _TOLERANCE):
                return number
            number += 1
        save_probe(path, upstream)
    return number


def reopen_if_outdated(cell: Cell, upstream: Upstream) -> None:
    if cell.is_trained and read_result(cell.run_dir)["upstream"].get("variant", 0) != variant(
        cell, upstream
    ):
        say(f"{cell.card.name} no longer gives the states that it gave, so the run is repeated.")
        for name in (RESULT_FILE, ATTRIBUTION_FILE):
            (cell.run_dir / name).unlink(missing_ok=True)
