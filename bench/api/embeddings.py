"""A run's vectors of clips, for use elsewhere."""

from collections.abc import Callable, Sequence
from functools import partial
from numbers import Integral
from operator import index
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import polars as pl
import torch
from torch import Tensor

from ... import UserError
from ..._utils.progress import progress
from ...tasks.audio.index import AUDIO_KEY, FAULT, LOST
from ..config.settings import flatten
from ..downstream import Downstream
from ..features.feeds import Feed
from ..features.states import States
from ..objectives.scoring import run_over
from ..prediction import inputs
from ..systems.network import Network
from ..systems.own_corpus import own_corpus
from ..systems.restore import restore_network

_INTERNAL = ("origin", *AUDIO_KEY, FAULT, LOST, inputs.NAME, inputs.GIVEN_ID)


class Embeddings(NamedTuple):
    vectors: np.ndarray
    """`(clips, width)`, or `(clips, states, width)` for several states."""
    rows: pd.DataFrame
    """Each clip's row of its manifest, in the same order."""


def embeddings(
    run: str | Path,
    audio: inputs.Sources | None = None,
    state: int | Sequence[int] | str = "head",
    split: str | None = None,
    trust: bool = False,
    **keys: Any,
) -> Embeddings:
    """One vector for each clip of some files, folders or manifests, or else of the run's corpus.

    `state` is a hidden state's number, several, or `all`: its mean over time, after the run's
    `layer_norm`. `head` gives the head's embedding, or else the mean of what the head is given.
    """
    overrides = flatten(keys)
    columns = {} if audio is None else inputs.take_columns(overrides)
    system = restore_network(run, overrides, trust, reads_corpus=audio is None)
    indices, vectors_of = _chosen(system, state)
    if audio is None:
        with own_corpus(system, indices) as (_, feed):
            return _embed(feed, split, vectors_of)
    windows = system.windows(inputs.readable(inputs.as_paths(audio), overrides, columns))
    return _embed(Feed(windows, indices, system.upstream), split, vectors_of)


def _chosen(system: Network, state: Any) -> tuple[Sequence[int], Callable[[States], Tensor]]:
    """The states to compute, and how each window's vector follows from them."""
    model, every = system.model, range(system.upstream.num_encoder_states)
    if isinstance(state, str) and state == "head":
        return model.indices, partial(_head_vectors, model, every)
    try:
        asked = every if isinstance(state, str) and state == "all" else np.atleast_1d(state)
        chosen = [every[index(number)] for number in asked]
    except (TypeError, IndexError):
        chosen = []
    if not chosen:
        raise UserError(
            f"state={state!r} is not valid. Give numbers from 0 to {every[-1]}, 'all' or 'head'."
        )

    def means(states: States) -> Tensor:
        found = states.means(chosen, model.norm)
        return found[0] if isinstance(state, Integral) else found.transpose(0, 1)

    return sorted({*chosen}), means


def _head_vectors(model: Downstream, of_encoder: range, states: States) -> Tensor:
    states = model.seen(states)
    clips = model.head_input(model.mixed(states), states.lengths)
    if hasattr(model.head, "embed"):
        return model.embed(clips)
    means = torch.stack([clip.mean(dim=-2) for clip in clips])
    num_states = sum(number in of_encoder for number in model.indices)
    return means[:, :num_states].flatten(1) if model.spec.all_states else means


def _embed(feed: Feed, split: str | None, vectors_of: Callable[[States], Tensor]) -> Embeddings:
    windows, splits = feed.windows, feed.windows.clips["split"].drop_nulls().unique()
    if split is not None and split not in splits:
        raise UserError.unknown("split", split, splits)
    is_wanted = windows.clips.select(pl.col("split").eq_missing(split) | (split is None))
    rows = np.flatnonzero(is_wanted.to_series().to_numpy()[windows.clip])
    with progress("Embedding", len(rows)) as advance:
        (found,) = run_over(feed, rows, [lambda b: vectors_of(b.states).cpu().numpy()], advance)
    clips, vectors = windows.means(rows, found.values)
    table = windows.clips[clips].drop(_INTERNAL, strict=False)
    return Embeddings(vectors.astype(np.float32), table.to_pandas())
