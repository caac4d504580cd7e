"""What is fitted on train between the layer mix and the head, and saved with the run.

A transform is a module on packed `(frames, width)` with `fit(frames)`, where each call of `frames`
is one pass over train, and `streams`, which describes its output.
"""

from collections.abc import Callable, Iterable
from importlib.util import find_spec
from typing import TYPE_CHECKING

from .... import UserError
from ...config.keys import Config

if TYPE_CHECKING:
    from torch import Tensor, nn

    from ....upstreams.contract import Stream

Frames = Callable[[], Iterable["Tensor"]]


def build_transforms(
    config: Config, streams: list["Stream"]
) -> tuple[list["nn.Module"], list["Stream"]]:
    """The config's transforms in order, unfitted, and the streams that come out of the last."""
    from .pca import Pca
    from .units import Units

    transforms = []
    if config.pca:
        transforms.append(Pca(streams, config.pca))
        streams = transforms[-1].streams
    if config.units:
        transforms.append(Units(streams, config.units, config.seed))
        streams = transforms[-1].streams
    return transforms, streams


def check_fittable(config: Config) -> None:
    """For a run that is to be trained; a saved one needs no extra."""
    if config.units and find_spec("faiss") is None:
        raise UserError(f"units={config.units} needs faiss. Run: pip install faiss-cpu")
