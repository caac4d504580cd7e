"""`--dry-run`: what a sweep would do and cost. It downloads no model and trains nothing."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from ... import UserError, upstreams
from ...leaderboard.record.storage import num_outputs
from ...tasks.audio import SAMPLE_RATE
from ...tasks.protocol.task_data import TaskData
from ...upstreams.contract import probe_wave
from ...upstreams.sources import pending_download
from ...upstreams.upstream import Upstream
from ..config.keys import Config
from ..features.cache import FeatureCache, Need
from ..features.planning import Demand, need_of, ordered_needs, stored_kind
from ..features.states import States
from ..heads import head_of
from ..heads.downstream import System, state_indices
from ..objectives.classification import objective_of
from ..runs.cell import Cell, slot_of
from ..training.ranks import choose_device
from .grid import Grid
from .plan import make_cell, prepare_data

# A training step costs about three forward passes, and its backward pass misses the fast kernels.
_FINETUNING_PASSES = 4


def forecast(grid: Grid) -> dict[str, Any]:
    """Times are estimates, scaled from a few seconds of audio on this machine."""
    datas = prepare_data([config for config, _ in grid.configs])
    by_upstream = defaultdict(list)
    for config, label in grid.configs:
        by_upstream[config.upstream, config.precision].append((config, label))
    rows: dict[str, dict[str, Any]] = {label: {"state": "done"} for _, label in grid.configs}
    downloads, disk_bytes, seconds = [], 0, 0.0
    for (name, precision), configs in by_upstream.items():
        card = upstreams.resolve(name)
        with _broken_on_error(rows, [label for _, label in configs]):
            if download := pending_download(card):
                downloads.append(download)
                rows |= {label: _unmeasured(config) for config, label in configs}
                continue
            located = upstreams.locate(card)
            upstream = Upstream(located, precision, str(choose_device(configs[0][0].device)))
            demands = {}
            for config, label in configs:
                with _broken_on_error(rows, [label]):
                    data = datas[config.data_spec]
                    cell = make_cell(config, label, located.fingerprint, data)
                    indices = state_indices(config.layers, upstream)
                    if not cell.is_done:
                        demands[cell] = Demand(config, cell.head.pools_first, indices, data)
            if demands:
                estimate = _Estimate(upstream, demands)
                rows |= {
                    c.slot.label: {"state": "pending", "feed": f} for c, f in estimate.feeds.items()
                }
                disk_bytes += estimate.disk_bytes
                seconds += estimate.seconds
    cells = [{"cell": label, **row} for label, row in rows.items()]
    label_of = {slot_of(config, label).key: label for config, label in grid.configs}
    return {
        "cells": cells,
        "failed": [cell for cell in cells if cell["state"] == "broken"],
        "left_out": grid.left_out,
        "fusions": [[label_of[key] for key in members] for members in grid.fusions],
        "downloads": list(dict.fromkeys(downloads)),
        "disk_gb": min(disk_bytes / 1e9, grid.configs[0][0].cache.max_gb),
        "estimated_seconds": seconds,
    }


@contextmanager
def _broken_on_error(rows: dict[str, dict[str, Any]], labels: list[str]) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        rows |= {label: {"state": "broken", "reason": str(error)} for label in labels}


def _unmeasured(config: Config) -> dict[str, Any]:
    kind = stored_kind(config, head_of(config).pools_first)
    feed = "frames if they fit, else live" if kind == "frames" else kind or "live"
    return {"state": "needs download", "feed": feed}


class _Estimate:
    """The feeds, new disk space and time of one upstream's unfinished cells."""

    def __init__(self, upstream: Upstream, demands: dict[Cell, Demand]) -> None:
        self.feeds: dict[Cell, str] = {}
        self.disk_bytes, self.seconds = 0, 0.0
        self._upstream = upstream
        waves = [probe_wave()] * (upstream.batch_samples // len(probe_wave()))
        with torch.no_grad():
            pass_seconds = _timed(lambda: upstream(waves), upstream.device)
        self._seconds_per_sample = pass_seconds / sum(map(len, waves))
        stored = self._store(next(iter(demands)).config, list(demands.values()))
        live_passes, step_seconds = {}, {}
        for cell, demand in demands.items():
            need, config = need_of(demand), cell.config
            feed = need.kind if need and need in stored else "live"
            self.feeds[cell] = feed
            if config.scores_lyrics:
                live_passes[cell] = float(demand.data.windows.num_samples.sum())
            if cell.head.is_fitted:
                continue  # its cost cannot be had without fitting it
            key = (
                cell.head.name,
                feed,
                config.data_spec,
                config.train.batch_size,
                len(demand.indices),
            )
            if key not in step_seconds:
                step_seconds[key] = self._head_step_seconds(cell, demand, feed)
            num_steps = config.train.epochs * _batches_per_epoch(demand)
            self.seconds += num_steps * step_seconds[key]
            if feed == "live":
                live_passes[config.schedule_key if config.frozen else cell] = _live_samples(demand)
        self.seconds += sum(live_passes.values()) * self._seconds_per_sample

    def _store(self, config: Config, demands: list[Demand]) -> list[Need]:
        """The needs that fit the budget, counting their bytes and one pass for each data set."""
        cache = FeatureCache(config.cache_dir, config.cache.max_gb, self._upstream)
        stored: list[Need] = []
        shares: dict[TaskData, float] = defaultdict(float)
        for need in ordered_needs(demands):
            alike = (
                other for other in stored if (other.kind, other.data) == (need.kind, need.data)
            )
            is_served = any(set(need.indices) <= set(other.indices) for other in alike)
            new_bytes = 0 if is_served else cache.look_up(need, verify=False)[1]
            if not new_bytes or self.disk_bytes + new_bytes <= config.cache.max_gb * 1e9:
                stored.append(need)
                self.disk_bytes += new_bytes
                whole_bytes = cache.bytes_for(
                    need.kind, need.indices, need.data.windows.num_samples
                )
                shares[need.data] = max(shares[need.data], new_bytes / whole_bytes)
        samples = sum(share * data.windows.num_samples.sum() for data, share in shares.items())
        self.seconds += float(samples) * self._seconds_per_sample
        return stored

    def _head_step_seconds(self, cell: Cell, demand: Demand, feed: str) -> float:
        upstream, data = self._upstream, demand.data
        system = System(cell.config, cell.head, upstream, num_outputs(data.facts)).to(
            upstream.device
        )
        optimizer = torch.optim.Adam(system.parameters(), fused=True)
        mean_seconds = data.windows.num_samples[data.rows("train")].mean() / SAMPLE_RATE
        frames = 1 if feed == "pooled" else max(1, int(mean_seconds * upstream.frames_per_second))
        batch_size = cell.config.train.batch_size
        num_clips = batch_size if feed == "pooled" else min(batch_size, 8)
        values = torch.ones(
            len(demand.indices), num_clips * frames, upstream.width, device=upstream.device
        )

        objective = objective_of(data)

        def step() -> None:
            states = States(values, [frames] * num_clips, demand.indices)
            objective.loss(
                system, states, np.resize(data.rows("train"), num_clips)
            ).total.backward()
            optimizer.step()

        return _timed(step, upstream.device) * batch_size / num_clips


def _batches_per_epoch(demand: Demand) -> float:
    train = demand.config.train
    return train.batches_per_epoch or len(demand.data.rows("train")) / train.batch_size


def _live_samples(demand: Demand) -> float:
    windows, config = demand.data.windows, demand.config
    train, dev = (windows.num_samples[demand.data.rows(split)].sum() for split in ("train", "dev"))
    passes = _batches_per_epoch(demand) * config.train.batch_size / len(demand.data.rows("train"))
    per_epoch = train * passes * (1 if config.frozen else _FINETUNING_PASSES) + dev
    return float(config.train.epochs * per_epoch + np.sum(windows.num_samples) - train)


def _timed(function: Callable[[], object], device: torch.device) -> float:
    """The second call's seconds: the first also compiles kernels."""
    seconds = 0.0
    for _ in range(2):
        started = time.perf_counter()
        function()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        seconds = time.perf_counter() - started
    return seconds
