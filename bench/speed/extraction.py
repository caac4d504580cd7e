"""Extracting all states, beside transformers at its best batching."""

from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

from ...tasks.audio import SAMPLE_RATE
from ...tasks.progress import say
from ...upstreams.checkpoint import quiet
from .subject import Row, Subject

_ROUNDS = 3
# Batches, and clips in each: enough to keep the device busy.
_SAMPLE = {"cpu": (4, 4), "cuda": (8, 32)}


@torch.no_grad()
def extraction(subject: Subject) -> list[Row]:
    batches = subject.sorted_batches(*_SAMPLE[subject.device.type])
    waves = [wave for batch in batches for wave in batch]
    audio_seconds = sum(map(len, waves)) / SAMPLE_RATE
    say(f"Timing extraction on {len(waves)} clips ({audio_seconds:.0f} s).")
    with quiet():
        model: Any = transformers.AutoModel.from_pretrained(subject.checkpoint, dtype=torch.float32)
        extractor = transformers.AutoFeatureExtractor.from_pretrained(subject.checkpoint)
    model.to(subject.device).eval()

    def theirs(batches: list[list[Tensor]], bf16: bool) -> None:
        for batch in batches:
            clips = [wave.cpu().numpy() for wave in batch]
            inputs = extractor(clips, sampling_rate=SAMPLE_RATE, padding=True, return_tensors="pt")
            with torch.autocast(subject.device.type, torch.bfloat16, enabled=bf16):
                model(**inputs.to(subject.device), output_hidden_states=True)

    batchings = {"one clip at a time": [[wave] for wave in waves], "length-sorted batches": batches}
    modes = {"fp32": False} | (
        {"bf16 autocast": True} if subject.upstream.precision == "bf16" else {}
    )
    contenders = {"lidbench": partial(subject.upstream, waves)} | {
        f"transformers {mode}, {batching}": partial(theirs, own, bf16)
        for mode, bf16 in modes.items()
        for batching, own in batchings.items()
    }
    seconds = subject.race(contenders, _ROUNDS)
    fastest = [
        min((name for name in seconds if mode in name), key=seconds.__getitem__) for mode in modes
    ]
    return [
        {
            "job": "extraction",
            "beside": name,
            "lidbench": audio_seconds / seconds["lidbench"],
            "other": audio_seconds / seconds[name],
            "unit": "x real time",
            "ratio": seconds[name] / seconds["lidbench"],
            "method": f"Extraction: all states of {len(waves)} decoded clips "
            f"({audio_seconds:.0f} s), "
            f"median of {_ROUNDS} rounds; the faster of transformers' two batchings.",
        }
        for name in fastest
    ]
