"""The run record: what a finished run stores in the files of `layout`, and how it is read."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import numpy as np
import polars as pl

from .. import UserError
from ..tasks import detection, metrics
from ..tasks.files import atomic, read_text, write_json
from .layout import (  # noqa: F401
    ATTRIBUTION_FILE,
    CONFIG_FILE,
    MEMBERS_FOLDER,
    RESULT_FILE,
    WEIGHTS_FILE,
    scores_path,
    summary_paths,
)
from .scores import LOG_PROBABILITY_PREFIX, Scores
from .summary import Summary, summarise_split

FORMAT = 1
UNRANKED_SPLITS = ("train", "dev")

LOGISTICS_KEYS = frozenset(
    {"data", "speech", "test_sets", "out", "cache", "feed", "device", "devices"}
    | {"launcher", "workers", "slurm", "wandb", "attribute"}
)
"""Config keys that say where and how a run executes, not which experiment it is."""


class TaskFacts(TypedDict):
    name: str
    decision: str
    """How a language is chosen, such as `pooled`. Different rules never share a ranking."""
    metrics: dict[str, str]
    """Each headline metric and whether `higher` or `lower` is better. The first one ranks."""
    departures: NotRequired[list[str]]
    """From the task's official recipe. Runs that have any are ranked apart."""


class UpstreamFacts(TypedDict):
    name: str
    source: str
    revision: str | None
    """The Hub commit, where there is one."""
    fingerprint: str
    """Covers the weights, the preprocessing and any plugin code."""
    licence: str | None
    languages: str | None
    pretrained_on: list[str]
    """Corpus names in the spelling of `DataFacts.name`, such as `voxlingua107`."""
    parameters: int
    states: int
    width: int
    frames_per_second: float
    precision: str
    """What `precision=auto` resolved to."""
    bf16_error: float | None
    variant: NotRequired[int]
    """Counts changes in a plugin's output that its fingerprint did not show."""
    candidates: NotRequired[str | None]
    """With `select=upstream`, a fingerprint of all the upstreams among which dev chooses."""


class SplitFacts(TypedDict):
    fingerprint: str
    """Covers the audio and labels of the split's clips, not their order or location."""
    clips: int
    minutes: float
    speakers: int
    """0 if the corpus names none."""
    speakers_seen_in_train: int
    domain: str
    """`speech` or `singing`."""


class DataFacts(TypedDict):
    name: str
    fingerprint: str
    languages: list[str]
    """The trained languages, in the order of the head's outputs."""
    splits: dict[str, SplitFacts]
    """Including `train` and `dev`."""
    excluded: dict[str, int]
    notes: list[str]
    audit: dict[str, Any]
    is_ml_superb: NotRequired[bool]
    """The corpus has ML-SUPERB's training lists and languages."""
    augmentation: NotRequired[dict[str, Any]]
    """The copies that were added to train, and their sources."""
    tokens: NotRequired[list[str]]
    """A CTC head's outputs, in order."""


class Epoch(TypedDict):
    epoch: int
    train_loss: float
    dev_loss: float
    dev_accuracy: NotRequired[float]


class TrainingFacts(TypedDict):
    feed: str
    best_epoch: int
    """0, with no history, for a head that is fitted rather than trained."""
    too_long: NotRequired[int]
    """The training clips that got no CTC loss, as their target needs more frames."""
    averaged_epochs: NotRequired[list[int]]
    dev_loss: float
    """Of the kept weights. Choices between runs, such as the learning rate, are made on this."""
    history: list[Epoch]
    layer_weights: dict[str, float]
    """The softmax weight of each state that was used, by its index."""
    trained_parameters: int
    head_precision: str
    head_fingerprint: str | None
    """Of a plugin head's code."""


class MemberFacts(TypedDict):
    id: str
    upstream: str
    weight: float
    """Multiplies the log-likelihoods of the member's Gaussian back-end."""
    relevance: int
    """The clips a language that the back-end's prior counted for."""


class FusionFacts(TypedDict):
    members: list[MemberFacts]
    """In the order of their folders' numbers."""
    offsets: dict[str, float]
    label_smoothing: float
    dev_shares_training_voices: bool | None
    """None if dev names no speakers."""
    dev_lacks: list[str]
    """Trained languages with no dev clip."""
    withheld_sharpening: float | None
    """The factor by which a dev of heard voices would have raised a calibration's confidence."""


class Cost(TypedDict):
    seconds: float
    """The three below together: what this run takes on its own with an empty cache."""
    extraction_seconds: float
    """What its stored features cost to compute, even if an earlier run paid for them."""
    training_seconds: float
    scoring_seconds: float
    upstream_audio_seconds: float
    """Audio that this run itself sent through the upstream; 0 if all was cached."""


class Environment(TypedDict):
    versions: dict[str, str]
    hardware: str


class Result(TypedDict):
    format: int
    id: str
    run_dir: str
    created: str
    config: dict[str, Any]
    task: TaskFacts
    upstream: UpstreamFacts
    data: DataFacts
    training: TrainingFacts
    fusion: NotRequired[FusionFacts]
    """Only in what `lidbench fuse` made."""
    metrics: dict[str, dict[str, Any]]
    """By split; `dev` is stored but never ranked."""
    cost: Cost
    environment: Environment


class Attribution(TypedDict):
    """Which states a run relies on. Every list has one number for each of `states`."""

    states: list[int]
    splits: list[str]
    clips: int
    target: str
    baseline: str
    integrated_gradients: list[float] | None
    """Mean signed attribution, in logits; None if the head is not differentiable."""
    completeness_error: float | None
    by_language: dict[str, list[float]]
    by_domain: dict[str, list[float]]
    weights: list[float]
    ablation: list[float]
    """The accuracy lost when the state is removed."""
    probes: list[float]
    """The accuracy of a linear probe on the state alone."""


def score_table(
    clips: pl.DataFrame, log_probabilities: np.ndarray, languages: Sequence[str]
) -> pl.DataFrame:
    """One row per clip: its manifest columns, `predicted`, and `logp_<language>` for each."""
    return with_scores(clip_table(clips), log_probabilities, languages)


def clip_table(clips: pl.DataFrame) -> pl.DataFrame:
    """`audio_key` pairs a clip across runs and `content` identifies its recording."""
    audio_key = pl.concat_str("content", "start_sample", "end_sample", separator=":")
    table = clips.with_columns(audio_key=audio_key)
    return table.drop("origin", "split", "start_sample", "end_sample", "vocals", strict=False)


def num_outputs(data: Mapping[str, Any]) -> int:
    """Of a head on the data that these `DataFacts` describe."""
    return len(data.get("tokens", data["languages"]))


def with_scores(
    clips: pl.DataFrame, log_probabilities: np.ndarray, languages: Sequence[str]
) -> pl.DataFrame:
    table = clips.with_columns(
        predicted=pl.Series(languages).gather(log_probabilities.argmax(axis=1))
    )
    names = [LOG_PROBABILITY_PREFIX + language for language in languages]
    scores = pl.from_numpy(log_probabilities.astype(np.float32), names, orient="row")
    first = ("id", "language", "predicted")
    return table.select(*first, pl.exclude(first)).hstack(scores)


def summarise(scores: pl.DataFrame, languages: Sequence[str]) -> dict[str, Any]:
    """The metrics of one split's score table."""
    split = Scores(scores, languages)
    found = metrics.classification(split.truth, split.predicted, languages)
    if split.log_probabilities is None:
        return found
    return found | detection.detection_metrics(split.truth, split.log_probabilities)


def write_run(run_dir: Path, result: Result, scores: dict[str, pl.DataFrame]) -> None:
    """Finish a run folder that already holds its config and weights."""
    for split, table in scores.items():
        with atomic(scores_path(run_dir, split)) as scratch:
            table.write_parquet(scratch)
        if split not in UNRANKED_SPLITS:
            summary, left_out = _summarise_split(table, result)
            summary_path, groups_path = summary_paths(run_dir, split)
            with atomic(groups_path) as scratch:
                left_out.write_parquet(scratch)
            scores_bytes = scores_path(run_dir, split).stat().st_size
            write_json(summary_path, {**summary, "scores_bytes": scores_bytes})
    write_json(run_dir / RESULT_FILE, result)


def read_result(run_dir: Path) -> Result:
    path = run_dir / RESULT_FILE
    if not path.is_file():
        raise UserError(f"{run_dir} holds no finished run. Give a folder that has {RESULT_FILE}.")
    try:
        result = json.loads(read_text(path))
        if result["format"] > FORMAT:
            raise UserError(f"{path} is from a newer lidbench. Upgrade lidbench to open it.")
        if missing := Result.__required_keys__ - result.keys():
            raise KeyError(min(missing))
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged ({error!r}). Delete it and repeat the run.") from error
    # The folder may have been moved since it was written.
    return result | {"run_dir": str(run_dir.absolute())}


def read_scores(run_dir: Path, split: str) -> pl.DataFrame:
    path = scores_path(run_dir, split)
    try:
        return pl.read_parquet(path, glob=False)
    except (OSError, pl.exceptions.PolarsError) as error:
        raise UserError(f"Cannot read {path} ({error}). Repeat the run.") from error


def scored_lyrics(result: Result) -> bool:
    """Whether the run only applied a recogniser to songs, and so trained nothing."""
    return result["task"]["name"].startswith("lyrics-")


def ranking_metric(result: Result) -> str:
    return next(iter(result["task"]["metrics"]))


def read_summary(run_dir: Path, result: Result, split: str) -> tuple[Summary, pl.DataFrame]:
    """A split's summary and its rows per group. The scores are read only if these are stale."""
    summary_path, groups_path = summary_paths(run_dir, split)
    with suppress(OSError, ValueError, KeyError, pl.exceptions.PolarsError):
        summary = json.loads(summary_path.read_bytes())
        if summary.pop("scores_bytes") == scores_path(run_dir, split).stat().st_size:
            return summary, pl.read_parquet(groups_path, glob=False)
    return _summarise_split(read_scores(run_dir, split), result)


def _summarise_split(table: pl.DataFrame, result: Result) -> tuple[Summary, pl.DataFrame]:
    return summarise_split(Scores(table, result["data"]["languages"]), result["task"]["metrics"])
