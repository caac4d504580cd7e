"""What is being timed: an upstream that the alternatives can load too, and a corpus."""

import json
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor

from ... import UserError, upstreams
from ..._utils.progress import say
from ...tasks.protocol.task_data import prepare
from ...upstreams.checkpoint import quiet
from ...upstreams.fast.encoder import PackedEncoder
from ...upstreams.fast.whisper import PackedWhisper
from ...upstreams.sources.hub import on_disk
from ...upstreams.sources.located import UnavailableError
from ..config.keys import Config
from ..config.resolution import resolve
from ..config.settings import Settings
from ..training.ranks import choose_device
from .stand_ins import ARCHITECTURES, save_stand_in
from .timing import lidbench


class ColdRun(NamedTuple):
    config: Config
    arguments: list[str]
    folder: Path
    seconds: float


class Subject:
    def __init__(self, settings: Settings, scratch: Path) -> None:
        self.config, self.scratch = resolve(settings), scratch
        self.device = choose_device(self.config.device)
        self.data = prepare(self.config.data_spec, self.config.cache_dir)
        card = upstreams.resolve(self.config.upstream)
        self.name = card.name
        try:
            upstreams.locate(card)
        except UnavailableError:
            if card.name not in ARCHITECTURES:
                raise
            say(f"{card.name} cannot be fetched, so its architecture is timed on random weights.")
            save_stand_in(card.name, scratch / card.name)
            settings = settings | {"upstream": f"hf:{scratch / card.name}"}
            self.config, self.name = resolve(settings), f"{card.name} with random weights"
        self.settings = settings
        self.upstream = upstreams.load(
            self.config.upstream, self.config.precision, str(self.device)
        )
        card, module = self.upstream.located.card, self.upstream.module
        is_comparable = card.source.startswith("hf:") and isinstance(module, PackedEncoder)
        if card.has_one_state or not (
            is_comparable and (found := on_disk(card, card.source.removeprefix("hf:")))
        ):
            raise UserError(
                f"{card.name} is no wav2vec2, HuBERT, WavLM or Whisper checkpoint. Name one."
            )
        self.checkpoint, self.is_whisper = found[0], isinstance(module, PackedWhisper)
        self._runs: dict[str, ColdRun] = {}

    def in_transformers(self) -> tuple[Any, Any]:
        """The encoder and its feature extractor, as transformers gives them."""
        options: dict[str, Any] = {"trust_remote_code": False}
        with quiet():
            model: Any = transformers.AutoModel.from_pretrained(
                self.checkpoint,
                dtype=torch.float32,
                attn_implementation=None,
                use_kernels=False,
                **options,
            )
            extractor = transformers.AutoFeatureExtractor.from_pretrained(
                self.checkpoint, **options
            )
        return (model.encoder if self.is_whisper else model).to(self.device).eval(), extractor

    def waves(self, rows: np.ndarray) -> list[Tensor]:
        return [torch.from_numpy(wave) for wave in self.data.windows.read(rows)]

    def sorted_batches(self, num_batches: int, size: int) -> list[list[Tensor]]:
        """Some of train's length-sorted batches, evenly spread from the shortest to the longest."""
        rows = self.data.rows("train")
        rows = rows[np.argsort(self.data.windows.num_samples[rows], kind="stable")]
        middles = (np.arange(num_batches) + 0.5) * len(rows) / num_batches
        firsts = np.unique(np.maximum(0, middles - size / 2).astype(int))
        return [self.waves(rows[first : first + size]) for first in firsts]

    def cold_run(self, head: str) -> ColdRun:
        """The whole `lidbench run` command from an empty cache, which later jobs start from."""
        if head not in self._runs:
            folder = str(self.scratch / head)
            settings = self.settings | {"head": head, "out": folder, "cache.dir": folder}
            if head == "ctc":
                # An official epoch is 10,000 batches. This one is about one pass over train.
                batches = 4 * max(1, round(len(self.data.rows("train")) / 32))
                settings |= {"task": "ml-superb-lid-10min", "train.batches_per_epoch": str(batches)}
            arguments = ["run", *(f"{key}={value}" for key, value in settings.items())]
            say(f"Timing a cold run with the {head} head.")
            started = time.perf_counter()
            run_dir = Path(json.loads(lidbench(*arguments, "--json"))["run_dir"])
            seconds = time.perf_counter() - started
            self._runs[head] = ColdRun(resolve(settings), arguments, run_dir, seconds)
        return self._runs[head]
