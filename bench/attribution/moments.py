"""Each frame's part in the score of what was predicted; together they make up the clip's."""

from typing import Any

import numpy as np

from ... import UserError
from ...tasks.audio import SAMPLE_RATE
from ..downstream import Downstream
from ..features.feeds import Feed
from ..objectives.base import Objective
from . import gradients


def attribute_moments(model: Downstream, objective: Objective, feed: Feed) -> dict[str, Any]:
    """`feed` has the windows of one clip."""
    (prediction,), targets = objective.label_clips(model, feed)
    windows, frames, difference = feed.windows, [], 0.0
    with gradients.exact(model):
        for row, batch in enumerate(feed.stream(np.arange(len(windows))[:, None])):
            integral = gradients.over_frames(model, objective, batch.states, targets[row])
            if integral is None:
                raise UserError("No gradient passes through this run's head, so time has none.")
            shares = (integral.attributions[0] / len(windows)).tolist()
            bounds = windows.start_sample[row], windows.end_sample[row]
            edges = (np.linspace(*bounds, len(shares) + 1) / SAMPLE_RATE).round(3).tolist()
            frames += [
                {"start": start, "end": end, "attribution": share}
                for start, end, share in zip(edges, edges[1:], shares, strict=False)
            ]
            difference += float(integral.differences) / len(windows)
    total = sum(frame["attribution"] for frame in frames)
    return {
        **{key: value for key, value in prediction.items() if key != "probabilities"},
        "target": objective.explains.format("predicted"),
        "baseline": gradients.BASELINE,
        "completeness_error": abs(total - difference) / max(abs(difference), 1e-12),
        "frames": frames,
    }
