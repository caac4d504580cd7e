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
from ..runs.restore import Restored, restore


class Recogniser:
    """`tokens` are upper-case characters with " " between words, or phones; tags are `[eng]`."""

    blank = BLANK_INDEX

    def __init__(self, restored: Restored) -> None:
        self.tokens: list[str] = restored.result["data"].get("tokens", [])
        self._upstream, self._system = restored.upstream, restored.learner.system
        self.frames_per_second = self._upstream.frames_per_second / 2

    @torch.no_grad()
    def __call__(self, waves: Sequence[Tensor | np.ndarray]) -> list[Tensor]:
        """Log-probabilities on the CPU, `(frames, tokens)` for each 16 kHz mono wave.

        Frame i is centred on the upstream's frame 2 i + 3.
        """
        system, arrays = self._system, [torch.as_tensor(w).float().cpu().numpy() for w in waves]
        names = [f"wave {number + 1}" for number in range(len(arrays))]
        clips = encode(self._upstream, arrays, system.indices, names)
        states = States(torch.cat(clips, dim=1), [clip.shape[1] for clip in clips], system.indices)
        return [clip.cpu() for clip in system.emit(system.mixed(states), states.lengths)]


def open_recogniser(
    run_dir: Path, trust: bool = False, overrides: Settings | None = None
) -> Recogniser:
    if "tokens" not in read_result(run_dir)["data"]:
        raise UserError(
            f"{run_dir} was not trained with CTC, so it writes no tokens. "
            "Give a run of a task such as ml-superb-asr-1h."
        )
    return Recogniser(restore(run_dir, overrides or {}, trust))
