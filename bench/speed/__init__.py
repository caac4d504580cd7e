"""`lidbench speed`: our jobs beside the alternatives, timed side by side in one run."""

from collections.abc import Mapping
from typing import Any

from ... import UserError
from ...tasks import DEMO_MANIFEST
from ..resolution import resolve
from ..runs.results import hardware
from ..settings import gather, only
from .cold_run import cold_linear_run
from .extraction import extraction
from .subject import Subject

_JOBS = {"extraction": extraction, "linear-run": cold_linear_run}


def measure(*arguments: str | Mapping, **keys: Any) -> dict[str, Any]:
    settings = only(gather(arguments, keys), ["upstream", "data", "device", "precision", "jobs"])
    jobs = (settings.pop("jobs", None) or ",".join(_JOBS)).split(",")
    for job in (job for job in jobs if job not in _JOBS):
        raise UserError.unknown("job", job, _JOBS)
    subject = Subject(
        resolve({"upstream": "wav2vec2-base-960h", "data": str(DEMO_MANIFEST)} | settings)
    )
    return {
        "upstream": subject.upstream.name,
        "precision": subject.upstream.precision,
        "hardware": hardware(subject.upstream.device),
        "rows": [row for job in jobs for row in _JOBS[job](subject)],
    }
