"""A guess that knows nothing."""

import numpy as np
import xxhash

from ....tasks.protocol.windows import Windows
from ..base import System


class Chance(System):
    """Every language is equally likely. The tie is broken at random, by the clip and the seed."""

    kind = "baseline"

    def log_probabilities(self, windows: Windows, rows: np.ndarray) -> np.ndarray:
        size, clips = len(self.data.languages), windows.clips[windows.clip[rows]]
        spans = map(str.encode, map(str, clips.select("content", "start_sample").iter_rows()))
        guesses = [xxhash.xxh3_64_intdigest(span, self.config.seed) % size for span in spans]
        return 1e-5 * np.eye(size)[guesses] - np.log(size)
