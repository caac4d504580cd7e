"""`lidbench speed`: our jobs beside the alternatives, timed side by side in one run."""

import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from ... import UserError
from ...tasks import DEMO_MANIFEST
from ..config.arguments import gather
from ..config.settings import only
from ..runs.results import hardware
from .attribution import time_attribution
from .cold_runs import time_cold_run
from .commands import time_commands
from .extraction import time_extraction
from .finetuning import time_finetuning
from .prediction import time_prediction
from .subject import Subject

_JOBS = {
    "extraction": time_extraction,
    "linear-run": partial(time_cold_run, head="linear"),
    "ecapa-run": partial(time_cold_run, head="ecapa"),
    "ctc-run": partial(time_cold_run, head="ctc"),
    "finetuning": time_finetuning,
    "attribution": time_attribution,
    "predict": time_prediction,
    "commands": time_commands,
}
# s3prl has no Whisper, and transformers gives it another classifier.
_WHISPER_JOBS = ["extraction", "commands"]
_KEYS = ["upstream", "data", "device", "precision", "train.epochs", "jobs"]


def measure(*arguments: str | Mapping, **keys: Any) -> dict[str, Any]:
    settings = only(gather(arguments, keys), _KEYS)
    asked = settings.pop("jobs", None) or []
    asked = asked.split(",") if isinstance(asked, str) else asked
    for job in (job for job in asked if job not in _JOBS):
        raise UserError.unknown("job", job, _JOBS)
    defaults = {"upstream": "wav2vec2-base-960h", "data": str(DEMO_MANIFEST)}
    with tempfile.TemporaryDirectory(prefix="lidbench-") as folder:
        subject = Subject(defaults | settings, Path(folder))
        possible = _WHISPER_JOBS if subject.is_whisper else list(_JOBS)
        if subject.upstream.precision == "int8":
            possible = [job for job in possible if job != "finetuning"]
        for job in (job for job in asked if job not in possible):
            what = f"job for {subject.name} in {subject.upstream.precision}:"
            raise UserError.unknown(what, job, possible)
        return {
            "upstream": subject.name,
            "precision": subject.upstream.precision,
            "hardware": hardware(subject.device),
            "rows": [row for job in asked or possible for row in _JOBS[job](subject)],
        }
