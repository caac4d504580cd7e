"""What is fitted on train between the layer mix and the head, and saved with the run.

A transform is a module on packed `(frames, width)` with `fit(frames)`, where each call of `frames`
is one pass over train, and `streams`, which describes its output.
"""

from torch import nn

from ...upstreams.contract import Stream
from ..config import Config


def build_transforms(config: Config, streams: list[Stream]) -> tuple[list[nn.Module], list[Stream]]:
    """The config's transforms in order, unfitted, and the streams that come out of the last."""
    return [], streams
