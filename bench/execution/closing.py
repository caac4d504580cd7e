"""The end of a sweep, whichever launcher ran it: account for every cell, then publish."""

from itertools import count

from ... import UserError
from ..._utils.errors import RunError
from ..._utils.locks import is_locked
from ..._utils.progress import say
from ...leaderboard.record.schema import Result
from ...leaderboard.site.build import Site, build_site
from ...leaderboard.site.output import ForeignFileError
from ..features.space import unpin
from .plan import Plan
from .tracking import track


def close(plan: Plan) -> tuple[Site | None, list[Result]]:
    """Return the leaderboard, or None if no run has finished, and the sweep's fusions."""
    record_outcomes(plan)
    done = {cell.status_file.key: cell for cell in plan.cells if cell.run_dir}
    if not done:
        return None, []
    fused = []
    for members in plan.fusions:
        if all(key in done for key in members):
            from ..systems.fusion.fuse import fuse  # its optimiser is slow to import

            try:
                fused.append(fuse(*(done[key].run_dir or "" for key in members)))
            except UserError as error:
                say(f"A fusion is left out. {error}")
        else:
            say("A fusion is left out, as not all of its members have finished.")
    site = _publish(plan)
    for message in site.skipped:
        say(message)
    track(list(done.values()))
    return site, fused


def _publish(plan: Plan) -> Site:
    """A page that someone edited must not cost a finished sweep its outcome."""
    folder, spares = plan.site_folder, (f"{plan.site_folder.name}-{n}" for n in count(2))
    while True:
        try:
            return build_site([plan.out], folder)
        except ForeignFileError as error:
            spare = next(spares)
            say(f"{error.fault} Until you move {folder} away, the leaderboard goes to {spare}.")
            folder = folder.with_name(spare)


def record_outcomes(plan: Plan) -> None:
    for pin in plan.pins:
        unpin(plan.config.cache_dir, pin)
    for cell in plan.cells:
        if cell.is_done:
            cell.record("done")
        elif cell.status_file.recorded_state != "failed" and not is_locked(cell.lock_path):
            cell.status_file.fail(
                RunError("Its job ended early. See the log; the same command resumes it.")
            )
