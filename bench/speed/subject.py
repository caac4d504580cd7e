"""What is being timed, and how."""

import time
from collections.abc import Callable, Mapping
from statistics import median
from typing import TypedDict

import numpy as np
import torch
from torch import Tensor

from ... import UserError, upstreams
from ...tasks.protocol import prepare
from ...upstreams.fast.wav2vec2 import PackedWav2Vec2
from ...upstreams.sources.hub import on_disk
from ..config import Config
from ..training.ranks import choose_device


class Row(TypedDict):
    job: str
    beside: str
    lidbench: float
    other: float
    unit: str
    ratio: float
    """How many times faster lidbench is."""
    method: str


class Subject:
    """An upstream that transformers and s3prl can load too, and a corpus."""

    def __init__(self, config: Config) -> None:
        self.config, self.device = config, choose_device(config.device)
        self.data = prepare(config.data_spec, config.cache_dir)
        self.upstream = upstreams.load(config.upstream, config.precision, str(self.device))
        card = self.upstream.located.card
        is_comparable = card.source.startswith("hf:") and isinstance(
            self.upstream.module, PackedWav2Vec2
        )
        if card.has_one_state or not (
            is_comparable and (found := on_disk(card, card.source.removeprefix("hf:")))
        ):
            raise UserError(
                f"{card.name} is no wav2vec2, HuBERT or WavLM checkpoint. Time one of those."
            )
        self.checkpoint = found[0]

    def sorted_batches(self, num_batches: int, size: int) -> list[list[Tensor]]:
        """Some of train's length-sorted batches, evenly spread from the shortest to the longest."""
        windows, rows = self.data.windows, self.data.rows("train")
        rows = rows[np.argsort(windows.num_samples[rows], kind="stable")]
        middles = (np.arange(num_batches) + 0.5) * len(rows) / num_batches
        firsts = np.unique(np.maximum(0, middles - size / 2).astype(int))
        return [
            [
                torch.from_numpy(wave).to(self.device)
                for wave in windows.read(rows[first : first + size])
            ]
            for first in firsts
        ]

    def race(self, contenders: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
        """Median seconds. Contenders take turns, so a drifting machine treats them alike."""
        seconds: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(rounds):
            for name, contender in contenders.items():
                started = time.perf_counter()
                contender()
                if self.device.type == "cuda":
                    torch.cuda.synchronize(self.device)
                seconds[name].append(time.perf_counter() - started)
        return {name: median(times) for name, times in seconds.items()}
