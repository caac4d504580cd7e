"""Extracting all states, beside transformers at its best batching and the hardware's ceiling."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle, islice
from statistics import median

import numpy as np
import torch
from torch import Tensor

from ... import upstreams
from ..._utils.progress import say
from ...tasks.audio import SAMPLE_RATE
from ...tasks.protocol.sampling import shuffled
from ...upstreams.upstream import Upstream
from .ceiling import operations, peak_operations_per_second
from .subject import Subject
from .timing import Row, row, seconds_of

_ROUNDS, _TRIAL_SECONDS = 3, 10
_LONG = "60 s segments"
# The seconds of each clip (None: the corpus's own clips), and how many a round takes on a CPU.
_SHAPES = {"short clips": (None, 12), "3 s chunks": (3, 12), _LONG: (60, 2)}
_GPU_FACTOR, _MOST_BATCH_SECONDS = 16, {"cpu": 60, "cuda": 240}
_BATCH_SIZES = {"cpu": (1, 4, 12), "cuda": (1, 8, 32)}

Contender = Callable[[list[Tensor]], object]


@torch.no_grad()
def time_extraction(subject: Subject) -> list[Row]:
    ours = {subject.upstream.precision: subject.upstream}
    if "fp32" not in ours:
        ours["fp32"] = upstreams.load(subject.config.upstream, "fp32", str(subject.device))
    theirs = _Transformers(subject)
    factor = 1 if subject.device.type == "cpu" else _GPU_FACTOR
    rows = []
    for shape, (seconds, count) in _SHAPES.items():
        say(f"Timing extraction on {shape}.")
        clips = _clips(subject, seconds)
        trial, *rounds = (list(islice(clips, factor * count)) for _ in range(1 + _ROUNDS))
        # A trial is cut short to save time, and holds no more clips than fit in a batch.
        most = _MOST_BATCH_SECONDS[subject.device.type] // (seconds or 1)
        trial = [wave[: _TRIAL_SECONDS * SAMPLE_RATE] for wave in trial[:most]]
        contenders: dict[str, Contender] = {}
        for precision, upstream in ours.items():
            contenders[precision] = partial(_extract, upstream)
            contenders[precision](trial)
            name, contender = theirs.at_best_batching(trial, precision)
            contenders[name] = contender
        rows += _compared(subject, shape, contenders, rounds)
    return rows


def _extract(upstream: Upstream, waves: list[Tensor]) -> None:
    for batch in upstream.batches(list(map(len, waves))):
        upstream(waves[batch])


def _compared(
    subject: Subject, shape: str, contenders: dict[str, Contender], rounds: list[list[Tensor]]
) -> Iterator[Row]:
    """Contenders take turns on each round's clips, so a drifting machine treats them alike."""
    upstream, default = subject.upstream, subject.upstream.precision
    speeds: dict[str, list[float]] = {name: [] for name in contenders}
    rates, peaks = [], []
    for waves in rounds:
        peaks.append(peak_operations_per_second(upstream))
        for name, run in contenders.items():
            # One at a time, equally long segments cost the same, so one of them is enough.
            own = waves[:1] if shape == _LONG and name.endswith("batches of 1") else waves
            seconds = seconds_of(partial(run, own))
            speeds[name].append(sum(map(len, own)) / SAMPLE_RATE / seconds)
            rates += [operations(upstream, own) / seconds] if name == default else []
    method = (
        f"Extraction: all states of decoded clips, median of {_ROUNDS} rounds on new clips. "
        "transformers gets the fastest of up to three length-sorted batch sizes in a trial round. "
        "The ceiling is the fastest of several large matrix products in the same precision."
    )
    if subject.is_whisper and not upstream.module.padded_samples:
        method += " Only transformers pads each clip to 30 s, so it does more work."
    for own in (name for name in contenders if not name.startswith("transformers")):
        job = f"extraction of {shape}, {own}"
        for other in (name for name in contenders if name.startswith("transformers")):
            if own == default or own in other:
                speed, their_speed = median(speeds[own]), median(speeds[other])
                yield row(job, speed, other, their_speed, "x real time", method)
        if own == default:
            rate, peak = median(rates) / 1e9, median(peaks) / 1e9
            yield row(job, rate, "matrix-product ceiling", peak, "GFLOP/s", method)


def _clips(subject: Subject, seconds: int | None) -> Iterator[Tensor]:
    """The corpus's clips without end, or pieces of that many seconds cut from them."""
    rest = torch.zeros(0)
    for index in cycle(shuffled(len(subject.data.windows), 0, 0)):
        (wave,) = subject.waves(np.array([index]))
        if seconds is None:
            yield wave
            continue
        *whole, rest = torch.cat([rest, wave]).split(seconds * SAMPLE_RATE)
        yield from whole


class _Transformers:
    def __init__(self, subject: Subject) -> None:
        self._model, self._extractor = subject.in_transformers()
        self._device, self._is_whisper = subject.device, subject.is_whisper

    def at_best_batching(self, waves: list[Tensor], precision: str) -> tuple[str, Contender]:
        sizes = sorted({min(size, len(waves)) for size in _BATCH_SIZES[self._device.type]})
        contenders = {size: partial(self._extract, size, precision) for size in sizes}
        contenders[1]([waves[0][:SAMPLE_RATE]])  # the first call also compiles kernels
        size = sizes[0]
        if len(sizes) > 1:
            size = min(sizes, key=lambda size: seconds_of(partial(contenders[size], waves)))
        mode = "bf16 autocast" if precision != "fp32" else "fp32"
        return f"transformers {mode}, batches of {size}", contenders[size]

    def _extract(self, batch_size: int, precision: str, waves: list[Tensor]) -> None:
        # Whisper's extractor pads to 30 s, and would drop all beyond.
        padding = "max_length" if self._is_whisper else True
        if self._is_whisper:
            waves = [part for wave in waves for part in wave.split(self._extractor.n_samples)]
        clips = sorted((wave.numpy() for wave in waves), key=len)
        extract = partial(
            self._extractor, sampling_rate=SAMPLE_RATE, padding=padding, return_tensors="pt"
        )
        batches = [extract(clips[i : i + batch_size]) for i in range(0, len(clips), batch_size)]
        # Entered once, autocast converts each weight once.
        with torch.autocast(self._device.type, torch.bfloat16, enabled=precision != "fp32"):
            for inputs in batches:
                self._model(**inputs.to(self._device), output_hidden_states=True)
