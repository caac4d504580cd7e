"""What a CTC run writes for any audio."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl
import torch
from torch import Tensor

from ..._utils.progress import progress
from ...tasks.audio import SAMPLE_RATE
from ...tasks.protocol.transcripts import Target, tag
from ...tasks.protocol.windows import Windows
from ..objectives.ctc_decoding import decode
from ..runs.restore import Restored
from .recogniser import Recogniser

# Heads train on utterances; a longer recording is heard in parts, which also bounds the memory.
_PART_SECONDS = 60


def whole_or_parts(clips: pl.DataFrame) -> Windows:
    return Windows.covering(clips, _PART_SECONDS)


def transcribe(
    restored: Restored, target: Target, clips: pl.DataFrame, timeline_seconds: float | None
) -> list[dict[str, Any]]:
    """For each file, `text` if the run writes any, `language` and `probabilities`."""
    recogniser, languages = Recogniser(restored), restored.result["data"]["languages"]
    tags = [recogniser.tokens.index(tag(name)) for name in languages if target.has_tag]

    def heard(windows: Windows) -> Iterator[tuple[list[str], Tensor | None]]:
        with progress("Predicting", len(windows)) as advance:
            for row in range(len(windows)):
                frames = recogniser(windows.read([row]))[0]
                tokens = [recogniser.tokens[index] for index in decode(frames)]
                yield tokens, _tag_shares(frames, tags) if tags else None
                advance(1)

    def verdict(parts: list[tuple[list[str], Tensor | None]]) -> dict[str, Any]:
        read = [target.read(tokens) for tokens, _ in parts]
        language = next((language for language, _ in read if language), None)
        found: dict[str, Any] = {"language": language, "probabilities": {}}
        if shares := [own for _, own in parts if own is not None]:
            pairs = zip(languages, torch.stack(shares).mean(dim=0).tolist(), strict=True)
            found["probabilities"] = dict(sorted(pairs, key=lambda pair: -pair[1]))
        text = " ".join(text for _, text in read if text)
        return found | ({"text": text} if target.has_text else {})

    windows, parts = whole_or_parts(clips), [[] for _ in range(len(clips))]
    for clip, part in zip(windows.clip, heard(windows), strict=True):
        parts[clip].append(part)
    found = [{"path": path, **verdict(own)} for path, own in zip(clips["id"], parts, strict=True)]
    if timeline_seconds is not None:
        steps = Windows.covering(clips, timeline_seconds)
        spans = (np.stack([steps.start_sample, steps.end_sample], axis=1) / SAMPLE_RATE).round(3)
        for clip, (start, end), part in zip(steps.clip, spans.tolist(), heard(steps), strict=True):
            step = {"start": start, "end": end, **verdict([part])}
            found[clip].setdefault("timeline", []).append(step)
    return found


def _tag_shares(frames: Tensor, tags: list[int]) -> Tensor:
    """The probability that each tag is the first one written, given that any is."""
    on_tags = frames[:, tags].double()
    untagged = torch.log1p(-on_tags.exp().sum(dim=1).clamp_max(1 - 1e-12))
    none_before = untagged.cumsum(dim=0) - untagged
    return (on_tags + none_before[:, None]).logsumexp(dim=0).softmax(dim=0)
