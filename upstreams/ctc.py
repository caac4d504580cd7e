"""A CTC recogniser's output as one state: its logits, or phone log-likelihood ratios (PLLR)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import UserError
from .contract import Stream
from .fast.wav2vec2 import PackedWav2Vec2
from .vocabulary import Vocabulary

# Wide enough to be rare: frames piled up at a limit would collapse a Gaussian fitted to them.
PLLR_LIMIT = 30.0
# wav2vec2-base-960h is this sure of its blank in half the frames, and of no letter in a tenth.
_SURE_POSTERIOR, _LEAST_BLANK_SHARE = 0.8, 0.25
_MOST_RANDOM_TOKENS = 8


class CtcOutput(nn.Module):
    """Keeps the blank and the tokens that stand for speech, in the vocabulary's order."""

    columns: Tensor

    def __init__(self, vocabulary: Vocabulary, probe_logits: Tensor, kind: str) -> None:
        super().__init__()
        if not (spoken := vocabulary.spoken(probe_logits.shape[1])):
            raise UserError(f"{vocabulary.path} names none of the head's columns. Save it again.")
        self.blank_column = blank = find_blank(vocabulary, probe_logits)
        """Among the head's columns; `blank` is its place among those that are kept."""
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
        stacked, lengths = self.whole(waves, [len(self.stack.layers)])
        return list(self.output(self.lm_head(stacked)).split(lengths, dim=1))

    def encode_lone(self, wave: Tensor, states: Sequence[int]) -> Tensor:
        return self.output(self.lm_head(self.whole_lone(wave, [len(self.stack.layers)])))


def pllr(logits: Tensor) -> Tensor:
    """log(p / (1 - p)) of each posterior, where p is the softmax along the last axis."""
    log_posteriors, best = logits.log_softmax(dim=-1), logits.argmax(dim=-1, keepdim=True)
    others = log_posteriors.scatter(-1, best, -torch.inf)
    # Only the best posterior can round to 1, so its complement is summed from the others.
    log_complements = torch.log1p(-others.exp()).scatter(-1, best, others.logsumexp(-1, True))
    return (log_posteriors - log_complements).clamp(-PLLR_LIMIT, PLLR_LIMIT)


def find_blank(vocabulary: Vocabulary, logits: Tensor) -> int:
    """The column that a trained model writes for much of a clip; else the one its files state.

    `logits` are `(frames, columns)` on real speech.
    """
    num_columns = logits.shape[1]
    stated = vocabulary.stated_blank(num_columns)
    shares = (logits.softmax(dim=1) > _SURE_POSTERIOR).float().mean(dim=0)
    # Some models hold the word break through every pause.
    shares[[c for c in range(num_columns) if vocabulary.is_break(c)]] = 0
    best, stated_share = int(shares.argmax()), 0 if stated is None else shares[stated]
    if shares[best] > max(_LEAST_BLANK_SHARE, 4 * stated_share):
        if best == vocabulary.config_blank or not vocabulary.is_letter(best):
            return best
        # Random weights may dwell on a letter too, but are not sure of many others.
        if shares.count_nonzero() > _MOST_RANDOM_TOKENS:
            raise UserError(
                f"The model writes column {best} as its blank, but {vocabulary.path} calls that "
                f"'{vocabulary.tokens[best]}'. Save the model's own tokenizer there, or, if this "
                f"is it, set pad_token_id to {best} in config.json."
            )
    if stated is None:
        path = vocabulary.path.with_name("config.json")
        raise UserError(f"{path} names no blank. Correct its pad_token_id.")
    return stated
