"""Closed-set classification metrics of one split."""

from collections.abc import Sequence
from typing import Any

import numpy as np


def classification(truth: np.ndarray, predicted: np.ndarray, languages: Sequence[str]) -> dict:
    """Metrics from indices into `languages`, where a `truth` of -1 is an untrained language.

    Those clips are only counted. Averages run over the languages present in the split.
    """
    in_set = truth >= 0
    size = len(languages)
    cells = truth[in_set].astype(np.int64) * size + predicted[in_set]
    confusion = np.bincount(cells, minlength=size * size).reshape(size, size)
    metrics: dict[str, Any] = {"n": int(in_set.sum()), "out_of_set": int((~in_set).sum())}
    if not in_set.any():
        return metrics | {"accuracy": None, "macro_f1": None, "uar": None}

    present: list[int] = np.flatnonzero(confusion.sum(axis=1)).tolist()
    hits, actual = confusion.diagonal()[present], confusion.sum(axis=1)[present]
    recall = hits / actual
    return metrics | {
        "accuracy": float(hits.sum() / actual.sum()),
        "macro_f1": float(np.mean(2 * hits / (actual + confusion.sum(axis=0)[present]))),
        "uar": float(recall.mean()),
        "recall": {languages[row]: float(r) for row, r in zip(present, recall, strict=True)},
        # Sparse, as true -> predicted -> clips: with many languages nearly every cell is zero.
        "confusion": {
            languages[row]: {
                languages[column]: int(confusion[row, column])
                for column in np.flatnonzero(confusion[row]).tolist()
            }
            for row in present
        },
    }
