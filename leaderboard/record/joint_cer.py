"""Recounts the joint CER of older runs, which left out the space after the language's tag."""

from collections.abc import Mapping
from typing import Any

import polars as pl

from ...tasks.metrics.error_rates import error_columns
from ...tasks.protocol.transcripts import Target

_JOINT = Target(has_tag=True, has_text=True)


def is_outdated(metrics: Mapping[str, Any]) -> bool:
    """Whether these are one split's metrics from before the reference's size was among them."""
    return {"cer", "accuracy", "too_long"} <= metrics.keys() and "reference_units" not in metrics


def recounted(scores: pl.DataFrame) -> pl.DataFrame:
    """Any run's scores, with today's `cer` and `cer_weight`."""
    if scores.is_empty() or not {"predicted", "output", "reference"} <= set(scores.columns):
        return scores
    if "cer_weight" not in scores or scores["cer_weight"][0] > len(
        _JOINT.units(scores["reference"][0])
    ):
        return scores
    return scores.with_columns(**error_columns(_JOINT, scores["reference"], scores["output"]))
