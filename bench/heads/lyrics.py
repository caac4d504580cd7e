"""What a lyrics run depends on beside its upstream."""

from pathlib import Path

from ...leaderboard.record.storage import read_result
from ...upstreams.sources.located import fingerprint
from ..config.keys import Config

METHOD = "anchors-1"
"""Give it a new number whenever the times would change."""


def models_fingerprint(config: Config) -> str:
    run, separator = config.align.run, Path(config.align.separate or "")
    files = sorted({separator, *separator.parent.glob("*.th")}) if separator.is_file() else []
    return fingerprint([METHOD, run and read_result(Path(run))["id"]], files)
