"""Plugins that the tests run as `spies.py:Class`. They report through environment variables."""

import os
import signal
import time
from pathlib import Path

import torch
from torch import nn


def tally(variable, number):
    """Append to the file that `variable` names, and return how many entries it now has."""
    if variable not in os.environ:
        return 0
    with Path(os.environ[variable]).open("a") as file:
        print(number, file=file)
    return len(Path(os.environ[variable]).read_text().split())


class Spectra(nn.Module):
    """Three states of a coarse spectrum; only state 1 carries the signal."""

    def __init__(self, scale=1.0):
        super().__init__()
        self.scale = scale

    def forward(self, waves):
        return [self.states(wave) for wave in waves]

    def states(self, wave):
        calls = tally("SPY_CLIPS", len(wave))
        if calls == int(os.environ.get("SPY_KILL_AT_CLIP", -1)):
            os.kill(os.getpid(), signal.SIGKILL)
        bands = torch.fft.rfft(wave.unfold(0, 320, 320)).abs()[:, :48].unflatten(1, (12, 4)).mean(2)
        generator = torch.Generator().manual_seed(int(wave[:50].abs().sum() * 1e6))
        noise = torch.randn(2, *bands.shape, generator=generator).to(wave.device)
        return torch.stack([noise[0], self.scale * (1 + bands).log(), noise[1]])


class OneVector(Spectra):
    def states(self, wave):
        return super().states(wave)[1:2].mean(dim=1, keepdim=True)


class NanOnLongClips(Spectra):
    def states(self, wave):
        states = super().states(wave)
        states[2] *= torch.nan if 15_000 < len(wave) < 16_000 else 1
        return states


class Dropped(nn.Module):
    """A head on frames, with dropout and batch norm."""

    def __init__(self, width, num_classes):
        super().__init__()
        self.frames = nn.Sequential(
            nn.Linear(width, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Tanh()
        )
        self.classifier = nn.Linear(8, num_classes)

    def forward(self, clips):
        if self.training and tally("SPY_STEPS", 1) == int(os.environ.get("SPY_KILL_AT_STEP", -1)):
            os.kill(os.getpid(), signal.SIGKILL)
        frames = self.frames(torch.cat(clips)).split([len(clip) for clip in clips])
        return self.classifier(torch.stack([clip.mean(dim=0) for clip in frames]))


class Raising(Dropped):
    def forward(self, clips):
        raise ValueError("planted fault")


class Crashing(Dropped):
    def forward(self, clips):
        os.kill(os.getpid(), signal.SIGKILL)


class Quitting(Dropped):
    def forward(self, clips):
        os._exit(0)


class Diverging(Dropped):
    def forward(self, clips):
        return super().forward(clips) / 0


class Stepped(Dropped):
    """No gradient passes from its output back to its input."""

    def forward(self, clips):
        return super().forward([clip.detach() for clip in clips])


def SmallEcapa(width, num_classes):
    from lidbench.bench.heads.ecapa import Ecapa

    return Ecapa(width, num_classes, channels=32, se_channels=8, pooled_channels=48)


class Stalling(Dropped):
    """In a Slurm job's first try it stops at its fifth step, until the job is taken away."""

    steps = 0

    def forward(self, clips):
        self.steps += self.training
        if (
            self.steps == 5
            and "SLURM_JOB_ID" in os.environ
            and "SLURM_RESTART_COUNT" not in os.environ
        ):
            Path(f"stalled-{os.environ['SLURM_JOB_ID']}").touch()
            time.sleep(600)
        return super().forward(clips)
