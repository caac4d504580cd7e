"""Exported models against `predict`.

Tracing takes seconds, so three kinds of run are exported, and the others only take the steps that
would be traced. To export them all:

    LIDBENCH_EXPORT_ALL=1 pytest tests/bench/test_export.py
"""

import json
import logging
import os
import subprocess
import sys
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from helpers import demo_waves, small_corpus, write_audio
from tiny_models import PRE_NORM, save_classifier, save_recogniser, save_tiny

from lidbench import UserError
from lidbench._utils.errors import RunError
from lidbench.bench import export, predict, run
from lidbench.bench.cli import main
from lidbench.bench.config.arguments import gather
from lidbench.bench.config.resolution import resolve
from lidbench.bench.downstream import Downstream
from lidbench.bench.exporting import graph, limits, tracing
from lidbench.bench.features.states import States
from lidbench.bench.systems.restore import restore
from lidbench.upstreams import locate
from lidbench.upstreams.upstream import Upstream

# Each further convolution would take as long to trace as a block.
SHORT_CNN = {"conv_dim": [16, 16], "conv_kernel": [40, 24], "conv_stride": [20, 16]}
ONE_BLOCK = SHORT_CNN | {"num_hidden_layers": 1}
MODELS = {
    "whisper": lambda folder: save_tiny(folder, "whisper", num_hidden_layers=1, init_std=0.2),
    "wavlm": lambda folder: save_tiny(folder, "wavlm", initializer_range=0.5, **ONE_BLOCK),
    "hubert": lambda folder: save_tiny(folder, "hubert", standardise=False),
    "wav2vec2": save_tiny,
    "mms": lambda folder: save_classifier(
        folder, adapter_attn_dim=4, use_weighted_layer_sum=True, **PRE_NORM
    ),
    "recogniser": lambda folder: save_recogniser(folder) and f"hf:{folder}",
    "w2v-bert": lambda folder: save_tiny(folder, "wav2vec2-bert", num_hidden_layers=1),
}
BRIEF = {"train.epochs": 1, "window.eval_seconds": 2}
SMALL = BRIEF | {"head_options": {"channels": 16, "pooled_channels": 16, "embedding_size": 8}}
TUNED = BRIEF | {"train.head_first": False, "train.upstream_lr": 1e-2}
BEST = {"head": "codebook", "own_classifier": True, "head_options.units": 8}
EXPORTED = {
    "fbank": SMALL | {"upstream": "fbank", "head": "xvector", "backend": "gaussian", "pca": 8},
    "whisper-best": BEST | {"upstream": "whisper", "window.eval_seconds": 31},
    "wavlm-lora": TUNED | {"upstream": "wavlm", "tuning": "lora", "head": "mhfa", "train.lr": 0.01},
}
KINDS = EXPORTED | {
    "linear": BRIEF | {"upstream": "fbank", "layer_norm": False},
    "ecapa": SMALL | {"upstream": "fbank-mlsuperb", "head": "ecapa"},
    "aam": {"upstream": "fbank", "aam.margin": 0.2, "aam.subcentres": 2},
    "linear-on-frames": BRIEF | {"upstream": "fbank", "augmentation.specaugment": True},
    "mfcc": {"upstream": "mfcc", "head": "lda"}
    | {"upstream_options": {"sdc": True, "normalise": "mean"}},
    "whisper-trim": {"upstream": "whisper", "upstream_options.trim": True, "head": "lda"},
    "hubert-top": TUNED | {"upstream": "hubert", "tuning": "top-1"},
    "wav2vec2-full": TUNED | {"upstream": "wav2vec2", "tuning": "full", "layers": "last"},
    "mms-best": BEST | {"upstream": "mms", "layers": 1},
    "posteriors": BRIEF | {"upstream": "recogniser", "upstream_options.output": "pllr"},
}
REFUSED = {"slow-path": BRIEF | {"upstream": "w2v-bert"}}
FIXTURES = Path(__file__).parents[1] / "fixtures"
BRANCHES_ON_A_VALUE = """
import torch

class Own(torch.nn.Linear):
    def forward(self, clips):
        means = torch.stack([clip.mean(0) for clip in clips])
        return super().forward(means if means.sum() > 0 else -means)
"""
ALONE = """
import json, sys
sys.modules.update(dict.fromkeys(["torch", "lidbench", "onnx"]))
import numpy, onnxruntime

session = onnxruntime.InferenceSession(sys.argv[1])
(probabilities,) = session.run(None, {"wave": numpy.load(sys.argv[2])})
languages = json.loads(session.get_modelmeta().custom_metadata_map["languages"])
print(json.dumps(dict(zip(languages, probabilities[0].tolist()))))
"""


@pytest.fixture(autouse=True)
def without_trace_logs(monkeypatch):
    """pytest's handlers would have torch describe every traced step, which is slow."""
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "addHandler", lambda handler: None)
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "handlers", [])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("export")


@pytest.fixture(scope="module")
def keys_of(folder):
    data, model = small_corpus(folder), cache(lambda name: MODELS[name](folder / name))

    def keys_of(kind):
        keys = (KINDS | REFUSED)[kind] | {"data": data, "precision": "fp32", "out": folder / "runs"}
        return keys | {"upstream": model(name)} if (name := keys["upstream"]) in MODELS else keys

    return keys_of


@pytest.fixture(scope="module")
def run_of(keys_of):
    def weigh_equally(self, scores, labels):
        """Fitted, a random classifier's weight would be 0, which hides whatever it answers."""
        self.weights.fill_(1)

    @cache
    @mock.patch("lidbench.bench.heads.scale.MemberWeights.fit", weigh_equally)
    def run_of(kind):
        return run(keys_of(kind))

    return run_of


@pytest.fixture(scope="module")
def file_of(run_of, folder):
    return cache(lambda kind: export(run_of(kind)["run_dir"], folder / f"{kind}.onnx"))


def speech(num_samples):
    """Several speakers in turn, none of them that of the export's own check."""
    return np.resize(torch.cat(demo_waves(8))[4000:].numpy(), num_samples)


def predicted(result, waves):
    paths = [write_audio(Path(f"{len(wave)}.wav"), wave, subtype="FLOAT") for wave in waves]
    languages = result["data"]["languages"]
    found = predict(result["run_dir"], paths)
    return np.array([[each["probabilities"][name] for name in languages] for each in found])


@pytest.mark.parametrize("kind", KINDS if os.environ.get("LIDBENCH_EXPORT_ALL") else EXPORTED)
@pytest.mark.slow(after=2)
def test_the_file_gives_what_predict_does_at_any_length(kind, run_of, file_of):
    result, path = run_of(kind), file_of(kind)["path"]
    onnx.checker.check_model(path)
    window = round(16_000 * result["config"]["window"]["eval_seconds"])
    waves = [speech(size) for size in (1700, 8000, window, window + 1, 2 * window + 4321)]
    session = onnxruntime.InferenceSession(path)
    found = np.concatenate([session.run(None, {"wave": wave[None]})[0] for wave in waves])
    expected = predicted(result, waves)
    assert np.ptp(np.log(expected), axis=0).max() > 0.01
    np.testing.assert_allclose(np.log(found), np.log(expected), atol=1e-3, rtol=1e-3)
    for wave in (speech(0), speech(3), np.zeros(8000, np.float32)):
        assert session.run(None, {"wave": wave[None]})[0].sum() == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("kind", sorted(KINDS.keys() - EXPORTED.keys()))
@torch.no_grad()
def test_the_steps_that_are_traced_give_a_batchs_scores(kind, keys_of, monkeypatch):
    config = resolve(gather([keys_of(kind)], {}))
    upstream = Upstream(locate(config.card), "fp32")
    torch.manual_seed(0)
    model = Downstream(config, upstream, 3, ["deu", "eng", "yor"]).eval()
    for tensor in filter(torch.is_floating_point, model.state_dict().values()):
        tensor.add_(torch.rand(tensor.shape) / tensor.numel() ** 0.25)
    waves = [torch.from_numpy(speech(size)) for size in (600, 23_456)]
    logits = model(States.of(upstream(waves, model.indices), model.indices))

    network = SimpleNamespace(upstream=upstream, model=model, objective=SimpleNamespace(scale=0.7))
    monkeypatch.setattr(torch.compiler, "is_exporting", lambda: True)
    parts = map(tracing.Part(network), waves)
    found = torch.cat([tracing.Head(network)(states, states[None, :, 0]) for states in parts])
    assert not torch.allclose(*found, atol=1e-3)
    torch.testing.assert_close(found, (0.7 * logits).log_softmax(1), atol=1e-4, rtol=1e-3)


def test_the_file_needs_neither_torch_nor_lidbench(run_of, file_of):
    result, file, wave = run_of("fbank"), file_of("fbank"), speech(180 * 16_000)
    np.save("wave.npy", wave[None])
    command = [sys.executable, "-c", ALONE, file["path"], "wave.npy"]
    found = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    (expected,) = predicted(result, [wave])
    assert found == pytest.approx(dict(zip(file["languages"], expected, strict=True)), abs=1e-4)


def test_the_file_names_its_run_and_no_folder(run_of, file_of):
    model = onnx.load(path := file_of("fbank")["path"])
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    assert (metadata["run"], metadata["licence"]) == (run_of("fbank")["id"], "Apache-2.0")
    names = [value.name for value in (*model.graph.input, *model.graph.output)]
    assert names == ["wave", "probabilities"]
    assert b".py" not in Path(path).read_bytes()


@pytest.fixture
def traced_already(file_of, monkeypatch):
    """Export finds this model of the Fbank run in place of tracing one."""
    model = onnx.load(file_of("fbank")["path"])
    model.ClearField("metadata_props")
    monkeypatch.setattr(graph, "build_model", lambda network: model)
    return model


def test_the_command_writes_the_file_and_describes_it(run_of, traced_already, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["export", run_of("fbank")["run_dir"], "--out", "new/m.onnx", "--json", "device=cpu"])
    file = json.loads(capsys.readouterr().out)
    assert file["bytes"] == Path("new/m.onnx").stat().st_size
    assert 0 < file["largest_difference"] < 1e-4


def test_a_model_that_cuts_other_windows_is_not_written(run_of, traced_already):
    (size,) = (each for each in traced_already.graph.initializer if each.name == "window_samples")
    size.int64_data[0] *= 2
    Path("m.onnx").write_text("earlier")
    with pytest.raises(RunError, match=r"differs from the run on .* nothing was written"):
        export(run_of("fbank")["run_dir"], "m.onnx")
    assert [path.read_text() for path in Path().glob("*m.onnx*")] == ["earlier"]


def test_a_saturated_softmax_hides_no_fault(run_of, traced_already, monkeypatch):
    (node,) = (each for each in traced_already.graph.node if each.output == ["mean"])
    position = list(traced_already.graph.node).index(node)
    node.output[0] = "unscaled"
    sharp = onnx.numpy_helper.from_array(np.float32(1e7), "sharp")
    traced_already.graph.initializer.append(sharp)
    scaling = onnx.helper.make_node("Mul", ["unscaled", "sharp"], ["mean"])
    traced_already.graph.node.insert(position + 1, scaling)

    def less_sharp(*arguments):
        network = restore(*arguments)
        network.objective.scale *= 0.5e7
        return network

    monkeypatch.setattr("lidbench.bench.api.exporting.restore", less_sharp)
    with pytest.raises(RunError, match="by 0 in a probability"):
        export(run_of("fbank")["run_dir"], "m.onnx")


def test_a_plugin_that_cannot_be_traced_is_named(keys_of, monkeypatch, capsys):
    Path("own.py").write_text(BRANCHES_ON_A_VALUE)
    result = run(keys_of("linear"), head="own.py:Own")
    monkeypatch.setenv("LIDBENCH_HOME", str(Path("another-user").absolute()))
    with pytest.raises(UserError, match="--trust"):
        export(result["run_dir"], "m.onnx")
    with pytest.raises(UserError, match=r"the head own\.py:Own: it cannot be traced"):
        export(result["run_dir"], "m.onnx", trust=True)
    assert "def forward" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"head": "ctc"}, "the head ctc"),
        ({"head": "ivector"}, "the head ivector"),
        ({"upstream": "fbank+mfcc"}, r"fbank\+mfcc, which joins upstreams"),
    ],
)
def test_a_config_is_refused_by_its_part(keys, message):
    with pytest.raises(UserError, match=message):
        limits.check_config(resolve({"data": "x", "upstream": "fbank"} | keys))


def test_refusals_come_before_tracing(run_of, monkeypatch):
    monkeypatch.delattr(graph, "trace")
    fbank = run_of("fbank")["run_dir"]
    for run_dir, out, message in [
        (FIXTURES / "format-1" / "fused", "m.onnx", "of the kind 'fused'"),
        (FIXTURES / "format-1-kinds" / "fitted", "m.onnx", "the head g"),
        (run_of("slow-path")["run_dir"], "m.onnx", "w2v-bert, which is off the fast path"),
        (fbank, Path(fbank, "weights.safetensors"), r"ends in \.onnx"),
    ]:
        with pytest.raises(UserError, match=message):
            export(run_dir, out)
    monkeypatch.setattr(limits, "MAX_BYTES", 40_000)  # more than the head, less than the whole
    with pytest.raises(UserError, match="one ONNX file holds 2 GiB"):
        export(run_of("whisper-best")["run_dir"], "m.onnx")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(UserError, match="pip install onnx onnxruntime onnxscript"):
        export(fbank, "m.onnx")
    assert not Path("m.onnx").exists()
