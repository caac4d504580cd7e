"""The order of training items in an epoch, which depends only on the seed and the epoch."""

import numpy as np


def shuffled(num_items: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(num_items)


class TwoLevelSampler:
    """mHuBERT-147's up-sampling: a language by its share of the items raised to one exponent,
    then one of its sources by its share within the language raised to another.

    An epoch has as many draws as there are items, and a source is exhausted before it repeats.
    """

    def __init__(
        self,
        languages: np.ndarray,
        sources: np.ndarray,
        language_exponent: float,
        source_exponent: float,
    ) -> None:
        pair = languages.astype(np.int64) * (sources.max() + 1) + sources
        _, first, sizes = np.unique(pair, return_index=True, return_counts=True)
        self._members = np.split(np.argsort(pair, kind="stable"), np.cumsum(sizes)[:-1])
        language = np.unique(languages[first], return_inverse=True)[1]
        language_weight = np.bincount(language, sizes) ** language_exponent
        source_weight = sizes**source_exponent
        within_language = source_weight / np.bincount(language, source_weight)[language]
        self._probabilities = (language_weight / language_weight.sum())[language] * within_language
        self._num_items = len(languages)

    def __call__(self, seed: int, epoch: int) -> np.ndarray:
        generator = np.random.default_rng([seed, epoch])
        draws = generator.multinomial(self._num_items, self._probabilities)
        items = [
            np.resize(generator.permutation(members), count)
            for members, count in zip(self._members, draws, strict=True)
        ]
        return generator.permutation(np.concatenate(items))
