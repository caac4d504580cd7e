"""The answer that needs no audio: the commonest training language."""

import numpy as np

from ....tasks.metrics.baselines import train_counts
from ....tasks.protocol.windows import Windows
from ..base import System


class Majority(System):
    """Each language is as likely as its share of the training clips."""

    kind = "baseline"

    def log_probabilities(self, windows: Windows, rows: np.ndarray) -> np.ndarray:
        counts = train_counts(self.data.facts)
        return np.tile(np.log(counts / counts.sum()), (len(rows), 1))
