"""A network's upstream and head as two ONNX graphs, traced from the modules that scored it."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr

import onnx
import torch
from torch import Tensor, nn

from ... import UserError
from ..._utils.errors import reason
from ...upstreams.contract import AnswerStates, probe_wave
from ..features.states import LoneStates
from ..systems.network import Network

OPSET = 18


class Part(nn.Module):
    """From the wave of one part of a window to its states. Most windows are one part."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.encoder, self._indices = network.upstream.encoder, network.model.indices

    def forward(self, part: Tensor) -> Tensor:
        return self.encoder.encode_lone(part, self._indices)


class Head(nn.Module):
    """From a window's states, and the first frame of each part, to its log-probabilities."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.model, self._scale = network.model, network.objective.scale
        self._answer = network.upstream.answer

    def forward(self, states: Tensor, first_frames: Tensor) -> Tensor:
        if self._answer:
            states = _with_mean_answer(states, first_frames, self._answer)
        logits = self.model(LoneStates(states, self.model.indices))
        return (self._scale * logits.float()).log_softmax(dim=1)


def _with_mean_answer(states: Tensor, first_frames: Tensor, answer: AnswerStates) -> Tensor:
    """Each part holds the classifier's answer for itself, and the head needs the window's."""
    mean = answer.write(answer.read(first_frames).mean(dim=0, keepdim=True).log_softmax(dim=1))
    spread = mean.transpose(0, 1).expand(-1, states.shape[1], -1)
    return torch.cat([states[: -answer.num_states], spread])


@torch.no_grad()
def trace(network: Network) -> tuple[onnx.GraphProto, onnx.GraphProto]:
    """`Part` and `Head`, of a network in fp32."""
    upstream, wave = network.upstream, probe_wave()
    (states,) = upstream([wave], network.model.indices)
    first_frames = states[:, :2].transpose(0, 1).contiguous()
    # The head is the quicker to trace, and so to refuse.
    name = f"the head {network.model.spec.name}"
    head = _traced(name, Head(network), (states.contiguous(), 1), (first_frames, 0))
    upstream.set_precision("fp32", is_plain=True)  # prepacked weights cannot be traced
    part = _traced(f"the upstream {upstream.name}", Part(network), (wave, 0))
    upstream.set_precision("fp32")
    return part, head


def _traced(name: str, module: nn.Module, *inputs: tuple[Tensor, int]) -> onnx.GraphProto:
    """Each input is an example, and its axis that may have any size."""
    examples = tuple(example for example, _ in inputs)
    shapes = tuple({axis: torch.export.Dim.DYNAMIC} for _, axis in inputs)
    try:
        with _quiet():
            program = torch.export.export(module.eval(), examples, dynamic_shapes=shapes)
            translated = torch.onnx.export(program, opset_version=OPSET, verbose=False)
    except Exception as error:  # a plugin's code may raise anything on a traced tensor
        fault = reason(error).strip().partition("\n")[0]
        raise UserError(
            f"Cannot export {name}: it cannot be traced for any length ({fault}). A plugin's "
            "forward must use torch alone, branch on no value, and take a length from "
            "`tensor.shape`, not `len`."
        ) from error
    assert translated is not None
    return translated.model_proto.graph


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of its own internals, and on a fault prints the graph so far."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)
