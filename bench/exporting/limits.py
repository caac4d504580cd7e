"""What cannot be exported, refused as early as it is known."""

from ... import UserError
from ...leaderboard.record.schema import Result
from ...upstreams.checkpoint import TransformersEncoder
from ...upstreams.rates import SAMPLE_RATE
from ..config.keys import Config
from ..systems.network import Network

MAX_BYTES = 2**31 - 1
_USE_PREDICT = "Label audio with `lidbench predict`"
_OTHER_HEAD = f"{_USE_PREDICT}, or export a run with a head such as linear, ecapa or lda."
_OTHER_UPSTREAM = (
    f"{_USE_PREDICT}, or export a run on one upstream: a spectral front-end, wav2vec2, HuBERT, "
    "WavLM or Whisper."
)


def check_result(result: Result) -> None:
    if (kind := result["system"]["kind"]) not in ("trained", "fitted"):
        raise UserError(
            f"Cannot export this run: its system is of the kind '{kind}'. {_OTHER_HEAD}"
        )


def check_config(config: Config) -> None:
    spec, card = config.head_spec, config.card
    if not (spec.is_network and spec.exports) or spec.writes_tokens:
        raise UserError(f"Cannot export the head {spec.name}. {_OTHER_HEAD}")
    if card and card.parts:
        raise UserError(f"Cannot export {card.name}, which joins upstreams. {_OTHER_UPSTREAM}")


def check_network(network: Network) -> None:
    upstream = network.upstream
    name = f"Cannot export the upstream {upstream.name}"
    if isinstance(upstream.module, TransformersEncoder):
        raise UserError(f"{name}, which is off the fast path. {_OTHER_UPSTREAM}")
    if (rate := upstream.located.sample_rate) != SAMPLE_RATE:
        raise UserError(f"{name}, which takes audio at {rate} Hz. {_OTHER_UPSTREAM}")
    count = upstream.count(network.model.indices)
    head_bytes = sum(tensor.nbytes for tensor in network.model.state_dict().values())
    check_size(network, head_bytes + 4 * (count.parameters if count else 0))


def check_size(network: Network, num_bytes: int) -> None:
    if num_bytes > MAX_BYTES:
        raise UserError(
            f"Cannot export {network.upstream.name} with this head: they take "
            f"{num_bytes / 2**30:.1f} GiB, and one ONNX file holds 2 GiB. Train on a smaller "
            "upstream, or on earlier layers, as the later blocks are then left out."
        )
