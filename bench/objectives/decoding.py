"""From each frame's CTC log-probabilities to a loss, and to tokens."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from ...tasks.protocol.transcripts import BLANK_INDEX

# Frames this much less likely to start the next token cannot change which one it is.
_NEGLIGIBLE = 1e-12


def losses(clips: Sequence[Tensor], targets: Sequence[Tensor]) -> Tensor:
    """Each target's negative log-likelihood; zero if it is too long for its frames."""
    lengths = [len(clip) for clip in clips], [len(target) for target in targets]
    joined = torch.cat(list(targets)).to(clips[0].device)
    return functional.ctc_loss(
        pad_sequence(list(clips)),
        joined,
        *lengths,  # pyright: ignore[reportArgumentType]
        blank=BLANK_INDEX,
        reduction="none",
        zero_infinity=True,
    )


def is_too_long(target: Tensor, num_frames: int) -> bool:
    """A blank must part equal neighbours."""
    return len(target) + int((target[1:] == target[:-1]).sum()) > num_frames


def decode(log_probabilities: Tensor) -> list[int]:
    """CTC prefix search with a beam of one, as the recipe decodes.

    Each step appends the token that most outputs continue with, summed over all alignments. Unlike
    the best path, this finds a token whose probability is spread thinly over many frames.
    """
    frames = log_probabilities.detach().cpu().double().numpy()
    probabilities, tokens = np.exp(frames), []
    # The log-probability that the first 0, 1, ... frames spell the prefix, by how they end.
    on_blank = np.append(0.0, frames[:, BLANK_INDEX].cumsum())
    on_token = np.full_like(on_blank, -np.inf)
    while len(tokens) < len(frames):
        spelled = np.logaddexp(on_blank, on_token)
        weights = np.exp(spelled - spelled.max())
        live = np.flatnonzero(weights[:-1] > _NEGLIGIBLE)
        shares = weights[live] @ probabilities[live]
        if tokens:
            shares[tokens[-1]] = (
                np.exp(on_blank[:-1] - spelled.max()) @ probabilities[:, tokens[-1]]
            )
        shares[BLANK_INDEX] = weights[-1]  # stands for the end
        if (token := int(shares.argmax())) == BLANK_INDEX:
            break
        on_token = _held(on_blank if tokens[-1:] == [token] else spelled, frames[:, token])
        on_blank = _held(on_token, frames[:, BLANK_INDEX])
        tokens.append(token)
    return tokens


def _held(entered: np.ndarray, symbol: np.ndarray) -> np.ndarray:
    """Solves held[t + 1] = (held[t] + entered[t]) * symbol[t] in logs, without a loop."""
    totals = np.append(0.0, symbol.cumsum())
    return np.append(-np.inf, totals[1:] + np.logaddexp.accumulate((entered - totals)[:-1]))


def first_token_probabilities(log_probabilities: Tensor, tokens: list[int]) -> Tensor:
    """The probability that each of `tokens` is the first of them written, given that any is."""
    on_tokens = log_probabilities[:, tokens].double()
    on_others = torch.log1p(-on_tokens.exp().sum(dim=1).clamp_max(1 - 1e-12))
    none_before = on_others.cumsum(dim=0) - on_others
    return (on_tokens + none_before[:, None]).logsumexp(dim=0).softmax(dim=0)
