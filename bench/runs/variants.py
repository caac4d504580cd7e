"""A plugin can change without its fingerprint, say through a file that it reads as it runs.

Each output on the fixed clip that an `out` folder has seen for a fingerprint gets a number. Runs
of different numbers are different systems.
"""

from collections.abc import Sequence

from filelock import FileLock

from ..._utils.progress import say
from ...leaderboard.record.layout import ATTRIBUTION_FILE, RESULT_FILE
from ...leaderboard.record.storage import read_result
from ...upstreams.sources import locate
from ...upstreams.upstream import Upstream
from ..features.probe import same_probe, save_probe
from ..training.ranks import choose_device
from .cell import Cell

# Wide enough for a GPU's reduced-precision convolutions: a false alarm would retrain a run.
_TOLERANCE = 0.01


def variant(cell: Cell, upstream: Upstream) -> int:
    if not cell.may_vary:
        return 0
    number, stem = 0, cell.slot.folder / cell.upstream_fingerprint
    with FileLock(f"{stem}.lock"):
        while (path := stem.with_suffix(f".{number}.npy")).exists():
            if same_probe(path, upstream, _TOLERANCE):
                return number
            number += 1
        save_probe(path, upstream)
    return number


def reopen_outdated(cells: Sequence[Cell], upstream: Upstream) -> None:
    """Make unfinished the runs that were trained on other states than `upstream` now gives."""
    trained = [cell for cell in cells if cell.may_vary and cell.is_trained]
    current = variant(trained[0], upstream) if trained else 0
    for cell in trained:
        if read_result(cell.run_dir)["upstream"].get("variant", 0) != current:
            say(f"{upstream.name} no longer gives the same states: {cell.slot.label} is repeated.")
            for name in (ATTRIBUTION_FILE, RESULT_FILE):
                (cell.run_dir / name).unlink(missing_ok=True)
            cell.slot.record("pending")


def load_and_reopen(cells: Sequence[Cell]) -> None:
    """For cells of one upstream. A sweep on Slurm does this on the login node."""
    config = cells[0].config
    device = choose_device(config.device if config.launcher == "local" else "cpu")
    reopen_outdated(cells, Upstream(locate(cells[0].card), config.precision, str(device)))
