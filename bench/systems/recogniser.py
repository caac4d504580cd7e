"""A finished CTC run as an acoustic model."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ... import UserError
from ...leaderboard.record.storage import read_result
from ...tasks.protocol.transcripts import BLANK_INDEX
from ..config.settings import Settings
from ..features.states import States, encode
from .network import Network
from .restore import restore


class Recogniser:
    """`tokens` are upper-case characters with " " between words, or phones; tags are `[eng]`."""

    blank = BLANK_INDEX

    def __init__(self, network: Network) -> None:
        self.tokens: list[str] = network.data.facts["tokens"]
        self.upstream, self._model = network.upstream, network.model
        self.data_spec = network.config.data_spec

    @torch.no_grad()
    def __call__(self, waves: Sequence[Tensor | np.ndarray]) -> list[Tensor]:
        """Log-probabilities on the CPU, `(frames, tokens)` for each 16 kHz mono wave."""
        indices, names = self._model.indices, [f"wave {n + 1}" for n in range(len(waves))]
        states = States.of(encode(self.upstream, waves, indices, names), indices)
        return [logits.float().log_softmax(dim=1).cpu() for logits in self._model(states)]


def open_recogniser(
    run_dir: Path, trust: bool = False, overrides: Settings | None = None
) -> Recogniser:
    is_ctc = "tokens" in read_result(run_dir)["data"]
    if is_ctc and isinstance(network := restore(run_dir, overrides or {}, trust), Network):
        return Recogniser(network)
    raise UserError(
        f"{run_dir} was not trained with CTC, so it writes no tokens. "
        "Give a run of a task such as ml-superb-asr-1h."
    )
