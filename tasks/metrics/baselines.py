"""Systems that ignore the audio, and answer from the training set's languages alone."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

BASELINES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "chance": lambda counts: np.full(len(counts), 1 / len(counts)),
    "majority": lambda counts: (np.arange(len(counts)) == counts.argmax()).astype(float),
}
"""From the training clips of each language to the probability of answering it."""


def train_counts(data_facts: Mapping[str, Any]) -> np.ndarray:
    """The training clips of each language, in the order of `languages`."""
    sizes = data_facts["audit"].get("sizes", [])
    clips = {size["language"]: size["clips"] for size in sizes if size["split"] == "train"}
    return np.array([clips.get(language, 0) for language in data_facts["languages"]], int)
