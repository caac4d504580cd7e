"""Whisper's language token here and in transformers: agreement, accuracy and speed in one run.

    python benchmarks/zero_shot.py CORPUS [MODEL [EVERY]]

It takes every EVERY-th test clip. Each side is timed from decoded waves to answers, in turns over
blocks of clips, so that a change in the machine's load reaches all alike. transformers is timed
one clip at a time and in batches, and the faster counts.

docs/zero-shot.md has the figures, for clips of 5.4 s on average. There, trimming costs at most 0.4
points of accuracy when the answer is one of the corpus's languages, and 2 when it is any.
"""

import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable

import numpy as np
import torch
import transformers
from transformers.models.whisper.tokenization_whisper import LANGUAGES

from lidbench import upstreams
from lidbench._utils.files import home
from lidbench.bench.systems.zero_shot_answers import Answers
from lidbench.tasks.protocol.task_data import DataSpec, prepare
from lidbench.upstreams.contract import SAMPLE_RATE
from lidbench.upstreams.sources.hub import on_disk
from lidbench.upstreams.upstream import Upstream

BLOCK_CLIPS, BATCH_CLIPS = 32, 8
Detector = Callable[[list[np.ndarray]], np.ndarray]
"""From waves to `(clips, labels)`, of which each row's largest is the answer."""


def theirs(card: upstreams.Card, num_labels: int) -> dict[str, Detector]:
    folder, _ = on_disk(card, card.source.removeprefix("hf:")) or sys.exit("No checkpoint.")
    extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
    model_class = transformers.WhisperForConditionalGeneration
    model = model_class.from_pretrained(folder, dtype=torch.float32)
    # lidbench may have fetched the weights without their generation config, which holds just this.
    first = model.config.decoder_start_token_id + 1
    tokens = {f"<|{code}|>": first + n for n, code in enumerate(list(LANGUAGES)[:num_labels])}
    model.generation_config.lang_to_id = tokens

    def detect(waves: list[np.ndarray], size: int) -> np.ndarray:
        batches = (waves[start : start + size] for start in range(0, len(waves), size))
        inputs = (extractor(own, sampling_rate=SAMPLE_RATE, return_tensors="pt") for own in batches)
        found = torch.cat([model.detect_language(own.input_features) for own in inputs])
        return np.eye(num_labels)[found.numpy() - first]

    return {
        "transformers, alone": lambda waves: detect(waves, 1),
        "transformers, batched": lambda waves: detect(waves, BATCH_CLIPS),
    }


def ours(name: str, precision: str) -> tuple[str, Detector]:
    located, _ = upstreams.locate(upstreams.resolve(name)).classifier()
    upstream = Upstream(located, precision)

    def detect(waves: list[np.ndarray]) -> np.ndarray:
        batches = upstream.batches(list(map(len, waves)))
        clips = [clip for own in batches for clip in upstream([*map(torch.from_numpy, waves[own])])]
        return torch.cat(clips)[:, 0].numpy()

    return f"{name}, {upstream.precision}", detect


def main(corpus: str, model: str = "whisper-base", every: str = "1") -> None:
    data = prepare(DataSpec("lid", corpus, eval_seconds=30, needs_train=False), home())
    splits = [split for split in data.scored_splits if split != "dev"]
    rows = np.concatenate([data.rows(split)[:: int(every)] for split in splits])
    located, labels = upstreams.locate(upstreams.resolve(model)).classifier()
    detectors = theirs(located.card, len(labels))
    references = list(detectors)
    variants = [(model, "fp32"), (f"{model}-trim", "fp32"), (f"{model}-trim", "auto")]
    detectors |= dict(ours(*variant) for variant in variants)

    seconds, outputs = Counter[str](), defaultdict(list)
    for detect in detectors.values():
        detect(data.windows.read(rows[:2]))  # the first call prepares kernels
    for start in range(0, len(rows), BLOCK_CLIPS):
        waves = data.windows.read(rows[start : start + BLOCK_CLIPS])
        for name, detect in detectors.items():
            started = time.perf_counter()
            outputs[name].append(detect(waves))
            seconds.update({name: time.perf_counter() - started})

    clips, mean_seconds = (
        data.windows.clip[rows],
        data.windows.num_samples[rows].mean() / SAMPLE_RATE,
    )
    truth, split_of = data.labels[clips], data.clips["split"].to_numpy()[clips]
    expected = np.concatenate(outputs[references[0]]).argmax(axis=1)
    print(f"{len(rows):,} windows of {mean_seconds:.1f} s on {torch.get_num_threads()} threads.\n")
    print(f"| system | agreement | seconds | speed | {' | '.join(splits)} |")
    print("|---" * (4 + len(splits)) + "|")
    for name in detectors:
        found, accuracies = np.concatenate(outputs[name]), []
        for from_all in [True] if name in references else [False, True]:
            hits = Answers(data.languages, labels, from_all)(found).argmax(axis=1) == truth
            accuracies.append([f"{hits[split_of == split].mean():.3f}" for split in splits])
        speed = min(map(seconds.__getitem__, references)) / seconds[name]
        cells = [f"{(found.argmax(axis=1) == expected).mean():.2%}", f"{seconds[name]:.1f}"]
        cells += [f"{speed:.1f}x", *map("; ".join, zip(*accuracies, strict=True))]
        print(f"| {name} | {' | '.join(cells)} |")
    print("\nAccuracy is from the corpus's languages; then from all, as transformers answers.")


if __name__ == "__main__":
    main(*sys.argv[1:])
