"""A few numbers that sum up what a module computes, to notice changes that no fingerprint shows."""

import numpy as np
import torch
from torch import Tensor

from ...upstreams.contract import Stream
from ...upstreams.seeding import seeded
from ..downstream import Downstream

_SIZE = 16
_SMALL = [Stream(8, blank=0)], 3
_PROBE_FRAMES = (24, 31, 40, 27, 36, 29)


def signature(values: Tensor) -> list[float]:
    """Sums with random signs, which keep distances (a count sketch). asinh tames large values."""
    flat = values.detach().flatten().double().nan_to_num().asinh().numpy()
    rows = np.pad(flat, (0, -len(flat) % _SIZE)).reshape(-1, _SIZE)
    signs = 2 * np.random.RandomState(0).randint(2, size=rows.shape) - 1  # a frozen stream
    return [float(f"{total:.6g}") for total in (rows * signs).sum(axis=0) / len(rows) ** 0.5]


@torch.no_grad()
def head_signature(model: Downstream, options: dict[str, str]) -> list[float]:
    """Of a new head on seeded noise. A plugin has its real sizes, and is never fitted here."""
    spec, num_states = model.spec, len(model.mix)
    streams, num_outputs = (model.streams, model.num_outputs) if spec.is_plugin else _SMALL
    with seeded(0):
        head = spec.build(streams, num_outputs, options | spec.probe_options, num_states).eval()
        shape = (num_states,) if spec.all_states else ()
        width = sum(stream.width for stream in streams)
        clips = [4 * torch.rand(*shape, frames, width) - 1 for frames in _PROBE_FRAMES]
        if spec.kind == "fitted" and not spec.is_plugin:
            batches = [(clips, torch.arange(len(clips)) % num_outputs)]
            head.fit(lambda: batches, lambda: batches)
        else:  # weights that start at zero would hide what comes before them
            for tensor in filter(torch.is_floating_point, head.state_dict().values()):
                tensor += 0.05 * torch.rand(tensor.shape)
        return signature(torch.cat([output.flatten() for output in head(clips)]))
