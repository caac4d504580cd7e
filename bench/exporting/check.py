"""Running an exported model beside the system that it was made from."""

import numpy as np
import onnx
import onnxruntime
import torch

from ..._utils.errors import RunError
from ...tasks.protocol.windows import holding
from ...upstreams.contract import SAMPLE_RATE, probe_wave, resampled
from ..systems.network import Network
from .graph import INPUT, LOG_OUTPUT, OUTPUT, window_samples

PROBABILITY_LIMIT = 0.005
# Rounding grows with the scores, so log-probabilities may also differ by a share of their range.
_LIMIT_NATS, _LIMIT_SHARE = 0.01, 0.001
# The fixed clip is repeated at these rates, so that no two windows sound alike.
_RATES = (16_000, 13_000, 19_000, 14_500, 17_500)
_WRONG = (
    "The exported model {fault}, so nothing was written. If the run has a plugin, make its steps "
    "the same for every length. If not, please report this."
)


def check(model: onnx.ModelProto, network: Network) -> float:
    """The largest difference between their probabilities. Raises if it is more than rounding."""
    window = window_samples(network)
    lengths = [SAMPLE_RATE // 100, SAMPLE_RATE // 2, len(probe_wave()), window - 1]
    lengths.append(window + window // 8 + 1)
    speech = _speech(max(lengths))
    expected = network.clip_scores(holding([speech[:length] for length in lengths]))
    session, largest = _session(model), 0.0
    for length, own in zip(lengths, expected, strict=True):
        where = f"on {length / SAMPLE_RATE:.3g} s of speech"
        try:
            found, logs = session.run([OUTPUT, LOG_OUTPUT], {INPUT: speech[None, :length]})
        except Exception as error:  # onnxruntime's have no common base
            raise RunError(_WRONG.format(fault=f"fails {where} ({error})")) from error
        difference, nats = np.abs(found - np.exp(own)).max(), np.abs(logs - own).max()
        is_close = nats <= _LIMIT_NATS + _LIMIT_SHARE * np.ptp(own)
        if not (is_close and difference <= PROBABILITY_LIMIT):
            by = f"{difference:.2g} in a probability and {nats:.2g} in a log-probability"
            raise RunError(_WRONG.format(fault=f"differs from the run {where}, by {by}"))
        largest = max(largest, float(difference))
    return largest


def _speech(num_samples: int) -> np.ndarray:
    """It starts at the fixed clip's peak, so that even its first samples are no silence."""
    wave = probe_wave().roll(-int(probe_wave().abs().argmax()))
    turns = [resampled(wave, rate) / turn for turn, rate in enumerate(_RATES, start=1)]
    return np.resize(torch.cat(turns).numpy(), num_samples)


def _session(model: onnx.ModelProto) -> onnxruntime.InferenceSession:
    """It gives the log-probabilities too, as a saturated softmax would hide a fault."""
    logs = onnx.helper.make_tensor_value_info(LOG_OUTPUT, onnx.TensorProto.FLOAT, None)
    # Messages that follow each other are merged, so the model itself stays as it is.
    addition = onnx.ModelProto(graph=onnx.GraphProto(output=[logs]))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    try:
        serialised = model.SerializeToString() + addition.SerializeToString()
        return onnxruntime.InferenceSession(serialised, options, ["CPUExecutionProvider"])
    except Exception as error:
        raise RunError(_WRONG.format(fault=f"cannot be opened by onnxruntime ({error})")) from error
