"""The loops round the traced graphs, which let one file take a wave of any length."""

from collections.abc import Iterator

import onnx
from onnx import GraphProto, ModelProto

from ...upstreams.contract import SAMPLE_RATE, min_samples
from ..systems.network import Network
from .limits import check_size
from .tracing import OPSET, trace

INPUT, OUTPUT, LOG_OUTPUT = "wave", "probabilities", "log_probabilities"

# Windows are cut as by `windows.cover` and joined as by `Windows.combine`. Within one, the parts
# are those of `Encoder.part_samples`. `Upstream` and `Head` stand for the traced graphs.
_TEXT = """
<ir_version: 8, opset_import: ["" : {opset}], producer_name: "lidbench">
lidbench (float[1, samples] wave) => (float[1, {num_languages}] probabilities)
<int64[1] zero = {{0}}, int64[1] one = {{1}}, int64 first = {{0}},
 int64[1] window_samples = {{{window_samples}}}, int64[1] part_samples = {{{part_samples}}},
 int64[1] min_samples = {{{min_samples}}}, int64[3] no_frames = {{{num_states}, 0, {width}}}>
{{
  signal = Squeeze(wave, zero)
  length = Shape(signal)
  last = Sub(length, one)
  further_windows = Div(last, window_samples)
  num_windows = Add(further_windows, one)
  window_trips = Squeeze(num_windows)
  scores = Loop(window_trips, "") <
    body = each_window (int64 w, bool goes) => (bool goes_on, float[1, ?] window_scores) {{
      goes_on = Identity(goes)
      w_starts = Mul(length, w)
      w_ends = Add(w_starts, length)
      w_start = Div(w_starts, num_windows)
      w_end = Div(w_ends, num_windows)
      unpadded = Slice(signal, w_start, w_end)
      w_length = Sub(w_end, w_start)
      size = Max(w_length, min_samples)
      lacking = Sub(size, w_length)
      pads = Concat<axis = 0>(zero, lacking)
      window = Pad(unpadded, pads)

      w_last = Sub(size, one)
      further_parts = Div(w_last, part_samples)
      num_parts = Add(further_parts, one)
      part_trips = Squeeze(num_parts)
      shorter = Div(size, num_parts)
      num_longer = Mod(size, num_parts)
      no_states = ConstantOfShape(no_frames)
      _, states, first_frames = Loop(part_trips, "", zero, no_states) <
        body = each_part (int64 p, bool runs, int64[1] p_start, float[?, ?, ?] earlier)
            => (bool runs_on, int64[1] p_end, float[?, ?, ?] joined, float[?, ?] first_frame) {{
          runs_on = Identity(runs)
          is_longer = Less(p, num_longer)
          extra = Cast<to = 7>(is_longer)
          p_length = Add(shorter, extra)
          p_end = Add(p_start, p_length)
          part = Slice(window, p_start, p_end)
          part_states = Upstream(part)
          joined = Concat<axis = 1>(earlier, part_states)
          first_frame = Gather<axis = 1>(part_states, first)
        }}>
      window_scores = Head(states, first_frames)
    }}>
  mean = ReduceMean<keepdims = 0>(scores, zero)
  log_probabilities = LogSoftmax<axis = 1>(mean)
  probabilities = Exp(log_probabilities)
}}
"""


def window_samples(network: Network) -> int:
    return round(network.config.window.eval_seconds * SAMPLE_RATE)


def build_model(network: Network) -> ModelProto:
    upstream = network.upstream
    text = _TEXT.format(
        opset=OPSET,
        num_languages=len(network.data.languages),
        window_samples=window_samples(network),
        part_samples=upstream.encoder.part_samples or 2**62,
        min_samples=min_samples(upstream.module, SAMPLE_RATE),
        num_states=len(network.model.indices),
        width=upstream.width,
    )
    model = onnx.parser.parse_model(text)
    _, each_window, each_part = _graphs(model.graph)
    part, head = trace(network)
    pieces = (piece for graph in (part, head) for piece in (*graph.initializer, *graph.node))
    check_size(network, sum(piece.ByteSize() for piece in pieces))
    _splice(each_part, "Upstream", part)
    _splice(each_window, "Head", head)
    return model


def _graphs(graph: GraphProto) -> Iterator[GraphProto]:
    """It, and all that lie within it."""
    yield graph
    for attribute in (each for node in graph.node for each in node.attribute):
        if attribute.HasField("g"):
            yield from _graphs(attribute.g)


def _splice(body: GraphProto, placeholder: str, traced: GraphProto) -> None:
    """Put a traced graph, with its weights, in the place of one node."""
    onnx.compose.add_prefix_graph(traced, f"{placeholder.lower()}/", inplace=True)
    for graph in _graphs(traced):
        for node in graph.node:
            node.ClearField("metadata_props")  # stack traces, with this machine's paths
    position = [node.op_type for node in body.node].index(placeholder)
    call = body.node.pop(position)
    nodes = [
        *map(_alias, call.input, (value.name for value in traced.input)),
        *traced.node,
        *map(_alias, (value.name for value in traced.output), call.output),
    ]
    for offset, node in enumerate(nodes):
        body.node.insert(position + offset, node)
    body.initializer.extend(traced.initializer)


def _alias(source: str, name: str) -> onnx.NodeProto:
    return onnx.helper.make_node("Identity", [source], [name])
