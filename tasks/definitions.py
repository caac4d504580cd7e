"""Tasks are data: what is scored, and the defaults that make up each protocol."""

from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Task:
    name: str
    defaults: dict[str, Any]
    """Config values by dotted key."""
    baseline_defaults: dict[str, Any] = field(default_factory=dict)
    """What differs for signal-processing upstreams such as Fbank."""
    domain: str = "speech"
    adds_speech: bool = False
    """A second corpus, `speech=`, joins the singing in `data=`."""
    track: str | None = None
    """Which of a corpus's own training lists to use, where it has a `track` column."""
    track_minutes: float | None = None
    """The training audio per language where it has none."""
    annotations: tuple[str, ...] = ()
    """The manifest columns that a lyrics task scores against. Such a task trains nothing."""
    decision: str = "pooled"
    metrics: dict[str, str] = field(
        default_factory=lambda: {"accuracy": "higher", "macro_f1": "higher", "uar": "higher"}
    )


_ALIGNMENT = Task(
    "lyrics-alignment",
    {"head": "", "train.epochs": 1, "feed": "live", "align.segment": True},
    domain="singing",
    annotations=("lyrics", "words"),
    metrics={
        "mean_error": "lower",
        "median_error": "lower",
        "within_300ms": "higher",
        "peak_memory_gb": "lower",
    },
)
_TRANSCRIPTION = replace(
    _ALIGNMENT,
    name="lyrics-transcription",
    annotations=("lyrics",),
    metrics={"wer": "lower", "cer": "lower", "peak_memory_gb": "lower"},
)
_LID = Task("lid", {"head": "linear", "layer_norm": True, "train.epochs": 30})
_SLID = Task(
    "slid",
    {
        "head": "ecapa",
        "layer_norm": False,
        "train.epochs": 10,
        "train.lr": 1e-4,
        "train.upstream_lr": 1e-4,
        "train.batch_size": 32,
        "window.train_seconds": 3.0,
        "window.eval_seconds": 60.0,
        "window.vocals": True,
    },
    baseline_defaults={"train.lr": 1e-3},
    domain="singing",
)

TASKS = {
    task.name: task
    for task in (
        _LID,
        replace(_LID, name="lid-10min", track="10min", track_minutes=10),
        replace(_LID, name="lid-1h", track="1h", track_minutes=60),
        _ALIGNMENT,
        _TRANSCRIPTION,
        _SLID,
        replace(_SLID, name="ulid", adds_speech=True),
    )
}
