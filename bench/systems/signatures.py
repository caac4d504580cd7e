"""What a head computes, as a signature that shows changes which no fingerprint covers."""

import numpy as np
import torch
from torch import Tensor

from ...leaderboard.record.identity import signature
from ...upstreams.contract import Stream
from ...upstreams.seeding import seeded
from ..downstream import Downstream

_SMALL = [Stream(8, blank=0)], 3
_PROBE_FRAMES = (104, 131, 150, 117, 126, 109)


@torch.no_grad()
def head_signature(model: Downstream, options: dict[str, str]) -> list[float]:
    """Of a new head on seeded noise. A plugin has its real sizes, and is never fitted here."""
    spec, num_states = model.spec, len(model.mix)
    streams, num_outputs = (model.streams, model.num_outputs) if spec.is_plugin else _SMALL
    options, random = options | spec.probe_options, np.random.RandomState(0)

    def noise(*shape: int) -> Tensor:
        return torch.tensor(random.uniform(-1, 1, shape), dtype=torch.float32)

    with seeded(0):
        head, other = (spec.build(streams, num_outputs, options, num_states) for _ in range(2))
        shape, width = (num_states,) * spec.all_states, sum(stream.width for stream in streams)
        # Classes that differ keep a fit well conditioned, and so the same on every processor.
        means = noise(3, width).repeat(2, 1)
        clips = [m + noise(*shape, n, width) for m, n in zip(means, _PROBE_FRAMES, strict=True)]
        if spec.kind == "fitted" and not spec.is_plugin:
            batches = [(clips, torch.arange(len(clips)) % num_outputs)]
            head.fit(lambda: batches, lambda: batches)
        else:
            # Random weights are replaced, as torch may draw others in another version. Fixed ones
            # get noise too, since zeros would hide what comes before them.
            for own, again in zip(*(m.state_dict().values() for m in (head, other)), strict=True):
                if own.is_floating_point():
                    scale = 0.1 if own.ndim < 2 else (3 * len(own) / own.numel()) ** 0.5
                    own.copy_(own * own.equal(again) + scale * noise(*own.shape))
        labels = {"labels": None} if model.takes_labels else {}
        return signature(
            torch.cat([output.flatten() for output in head.eval()(clips, **labels)]).float()
        )
