"""A CTC recogniser's output as one state: its logits, or phone log-likelihood ratios (PLLR)."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .. import UserError
from .contract import Stream
from .fast.wav2vec2 import PackedWav2Vec2

# Wide enough to be rare: frames piled up at a limit would collapse a Gaussian fitted to them.
PLLR_LIMIT = 30.0
_SPECIAL_TOKEN = re.compile(r"[<\[](/?s|bos|eos|pad|unk)[>\]]", re.IGNORECASE)


class CtcOutput(nn.Module):
    """Keeps the blank and the tokens that stand for speech, in the vocabulary's order."""

    columns: Tensor

    def __init__(self, vocabulary: Path, config: Any, kind: str) -> None:
        super().__init__()
        blank = config.pad_token_id
        if blank not in range(config.vocab_size):
            path = vocabulary.with_name("config.json")
            raise UserError(f"{path} names no blank. Correct its pad_token_id.")
        spoken = _spoken_tokens(vocabulary, config.vocab_size)
        columns = sorted({blank, *spoken})
        self.tokens, self.blank = [spoken.get(c, "") for c in columns], columns.index(blank)
        self.register_buffer("columns", torch.tensor(columns), persistent=False)
        self._is_pllr = kind == "pllr"
        self.stream = Stream(len(columns), self.blank if self._is_pllr else None)

    def forward(self, logits: Tensor) -> Tensor:
        logits = logits.index_select(-1, self.columns)
        return pllr(logits) if self._is_pllr else logits


class PackedRecogniser(PackedWav2Vec2):
    def __init__(self, recogniser: Any, standardise: bool, output: CtcOutput) -> None:
        super().__init__(recogniser.base_model, standardise)
        self.lm_head, self.output, self.streams = recogniser.lm_head, output, [output.stream]

    def forward(self, waves: list[Tensor], states: Sequence[int] | None = None) -> list[Tensor]:
        # The head stays fp32: bf16 would round a logit of 20 in steps of 0.125.
        clips = super().forward(waves, [len(self.stack.layers)])
        return [self.output(self.lm_head(clip)) for clip in clips]


def pllr(logits: Tensor) -> Tensor:
    """log(p / (1 - p)) of each posterior, where p is the softmax along the last axis."""
    log_posteriors, best = logits.log_softmax(dim=-1), logits.argmax(dim=-1, keepdim=True)
    others = log_posteriors.scatter(-1, best, -torch.inf)
    # Only the best posterior can round to 1, so its complement is summed from the others.
    log_complements = torch.log1p(-others.exp()).scatter(-1, best, others.logsumexp(-1, True))
    return (log_posteriors - log_complements).clamp(-PLLR_LIMIT, PLLR_LIMIT)


def _spoken_tokens(path: Path, num_columns: int) -> dict[int, str]:
    """By name, since a config's `bos_token_id` is often a default that points at a letter."""
    try:
        vocabulary = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"Cannot read {path}: {error}. Save the tokenizer again.") from error
    columns = {
        column: token
        for token, column in (vocabulary.items() if isinstance(vocabulary, dict) else ())
        if column in range(num_columns) and not _SPECIAL_TOKEN.fullmatch(token)
    }
    if not columns:
        raise UserError(
            f"{path} maps no tokens to the head's columns. If it holds several languages, "
            "save a copy of the checkpoint with the vocabulary of one."
        )
    return columns
