"""Tasks are data: what is scored, and the defaults that make up each protocol."""

from dataclasses import dataclass, field, replace
from typing import Any

_CTC_RECIPE = {
    "layer_norm": False,
    "train.lr": 1e-4,
    "train.weight_decay": 1e-6,
    "train.clip_norm": 5.0,
    "train.sampler": "sorted",
    "train.batch_size": 8,
    "train.accumulate": 4,
    "train.average": 5,
}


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
    writes_tag: bool = True
    writes_text: bool = False
    """What a CTC head is to write. Text can be had from no other head."""
    is_monolingual: bool = False
    ctc_defaults: dict[str, Any] = field(default_factory=lambda: _CTC_RECIPE)
    """What differs for `head=ctc`."""
    annotations: tuple[str, ...] = ()
    """The manifest columns that a lyrics task scores against. Such a task trains nothing."""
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


def _ml_superb(track: str, minutes: float, batches_per_epoch: int) -> list[Task]:
    lid = replace(
        _LID,
        name=f"ml-superb-lid-{track}",
        defaults=_LID.defaults | {"head": "ctc"},
        ctc_defaults=_CTC_RECIPE | {"train.batches_per_epoch": batches_per_epoch},
        track=track,
        track_minutes=minutes,
    )
    metrics = {"cer": "lower", "accuracy": "higher"}
    joint = replace(lid, name=f"ml-superb-asr-lid-{track}", writes_text=True, metrics=metrics)
    asr = replace(joint, name=f"ml-superb-asr-{track}", writes_tag=False, metrics={"cer": "lower"})
    shorter = _CTC_RECIPE | {"train.batches_per_epoch": 500}
    mono = replace(asr, name=f"ml-superb-mono-{track}", is_monolingual=True, ctc_defaults=shorter)
    return [lid, asr, joint, mono]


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
        *_ml_superb("10min", 10, 10_000),
        *_ml_superb("1h", 60, 20_000),
    )
}
