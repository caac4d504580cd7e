"""A whole linear run from an empty cache, beside s3prl, which pays for the upstream every epoch."""

import subprocess
import sys
import tempfile
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...tasks.audio import SAMPLE_RATE
from ...tasks.progress import duration, say
from ...upstreams.checkpoint import quiet
from ...upstreams.seeding import seeded
from ...upstreams.sources.s3prl_shim import import_hub
from ..errors import RunError
from .subject import Row, Subject

_S3PRL_BATCHES, _S3PRL_BATCH_SIZE = 4, 8


def cold_linear_run(subject: Subject) -> list[Row]:
    epochs, windows = subject.config.train.epochs, subject.data.windows
    say(f"Timing a cold {epochs}-epoch linear run, then a few of s3prl's batches.")
    ours = subject.race({"lidbench": lambda: _run_command(subject)}, 1)["lidbench"]

    batches = subject.sorted_batches(_S3PRL_BATCHES, _S3PRL_BATCH_SIZE)
    with seeded(0):
        step = _S3prlStep(subject)
        step(batches[0])  # the first call also compiles kernels
        timed = subject.race({"s3prl": lambda: [step(batch) for batch in batches]}, 1)["s3prl"]
    timed_samples = sum(len(wave) for batch in batches for wave in batch)
    train_samples = int(windows.num_samples[subject.data.rows("train")].sum())
    needed_samples = (epochs - 1) * train_samples + int(windows.num_samples.sum())
    theirs = timed * needed_samples / timed_samples
    return [
        {
            "job": f"cold {epochs}-epoch linear run",
            "beside": "s3prl, length-sorted (scaled)",
            "lidbench": ours,
            "other": theirs,
            "unit": "s",
            "ratio": theirs / ours,
            "method": f"Cold run: the whole `lidbench run` command with an empty cache on "
            f"{duration(windows.num_samples.sum() / SAMPLE_RATE)} of audio. s3prl's time is scaled "
            f"from {len(batches)} batches of {_S3PRL_BATCH_SIZE} "
            f"({timed_samples / SAMPLE_RATE:.0f} s) "
            f"to {epochs} passes over train and one over the rest, with no start-up or decoding.",
        }
    ]


def _run_command(subject: Subject) -> None:
    config = subject.config
    with tempfile.TemporaryDirectory(prefix="lidbench-") as folder:
        keys = {key: getattr(config, key) for key in ("data", "upstream", "device", "precision")}
        keys |= {"out": folder, "cache.dir": folder}
        command = [sys.executable, "-P", "-m", "lidbench", "run"]
        arguments = (f"{key}={value}" for key, value in keys.items())
        if subprocess.run([*command, *arguments], stdout=subprocess.DEVNULL).returncode:
            raise RunError("The timed run failed; its message is above.")


class _S3prlStep:
    """A training step as in s3prl's recipes: its upstream and weighted sum, a linear head."""

    def __init__(self, subject: Subject) -> None:
        import_hub()
        from s3prl.nn import Featurizer, S3PRLUpstream

        model: Any = subject.upstream.module.model
        entry = "hf_hubert_custom" if model.config.model_type == "hubert" else "hf_wav2vec2_custom"
        with quiet():
            upstream = S3PRLUpstream(entry, path_or_url=str(subject.checkpoint))
        self._upstream = upstream.to(subject.device).eval()
        self._mix = Featurizer(upstream).to(subject.device)
        self._head = nn.Linear(subject.upstream.width, len(subject.data.languages)).to(
            subject.device
        )
        self._optimizer = torch.optim.Adam([*self._mix.parameters(), *self._head.parameters()])

    def __call__(self, waves: list[Tensor]) -> None:
        lengths = torch.tensor([len(wave) for wave in waves], device=waves[0].device)
        with torch.no_grad():
            states = self._upstream(nn.utils.rnn.pad_sequence(waves, batch_first=True), lengths)
        frames, frame_counts = self._mix(*states)
        means = [clip[:count].mean(dim=0) for clip, count in zip(frames, frame_counts, strict=True)]
        self._optimizer.zero_grad()
        functional.cross_entropy(
            self._head(torch.stack(means)), torch.zeros_like(lengths)
        ).backward()
        self._optimizer.step()
