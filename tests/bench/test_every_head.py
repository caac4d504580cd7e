"""What holds for each built-in head on top of a real architecture."""

from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import demo_waves, tone, toy_manifest, toy_rows, write_audio, write_rows
from tiny_models import PRE_NORM, save_tiny
from torch.testing import assert_close

from lidbench.bench import attribute, predict, run
from lidbench.bench.features.states import States
from lidbench.bench.heads import HEADS
from lidbench.bench.systems.restore import restore

SMALL, TWO = {"channels": 16, "pooled_channels": 16, "embedding_size": 8}, {"gaussians": 2}
KEYS = {
    "xvector": {"head_options": SMALL},
    "ecapa": {"head_options": SMALL | {"se_channels": 4, "attention_channels": 4}},
    "ctc": {"train.batches_per_epoch": 1, "train.accumulate": 1},
    "codebook": {"head_options.units": 8},
    "gmm": {"head_options": TWO},
    "gsv": {"head_options": TWO},
    "ivector": {"head_options": TWO | {"dimensions": 2, "iterations": 2}},
    "prlm": {"units": 4},
}
RECURRENT = """
import torch

class Recurrent(torch.nn.Module):
    def __init__(self, width, num_classes):
        super().__init__()
        self.lstm = torch.nn.LSTM(width, num_classes, num_layers=2, dropout=0.5)

    def forward(self, clips):
        if clips[0].requires_grad and not self.training and torch.backends.cudnn.enabled:
            raise RuntimeError("cudnn RNN backward can only be called in training mode")
        return torch.stack([self.lstm(clip[::10])[0].mean(dim=0) for clip in clips])
"""


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    sizes = [("train", 2), ("dev", 1), ("test", 1)]
    return toy_manifest(tmp_path_factory.mktemp("few"), sizes=sizes, seconds=0.3)


@pytest.fixture(scope="module", params=["group-norm", "layer-norm"])
def upstream(request, tmp_path_factory):
    settings = PRE_NORM if request.param == "layer-norm" else {}
    return save_tiny(tmp_path_factory.mktemp("model"), **settings)


@pytest.fixture(scope="module", params=[name for name in HEADS if HEADS[name].is_network])
def restored(request, upstream, few, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs")
    keys = {"head": request.param, "precision": "fp32"}
    keys |= {"train.epochs": 1} if HEADS[request.param].kind == "trained" else {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LIDBENCH_HOME", str(out / "home"))
        result = run(keys, KEYS.get(request.param, {}), data=few, upstream=upstream, out=out)
        return restore(Path(result["run_dir"]), {}, trust=True)


def outputs(restored, waves):
    """Each wave's logits, or a CTC head's log-probabilities of each frame."""
    system = restored.model
    clips = restored.upstream(waves, system.indices)
    states = States(torch.cat(clips, dim=1), [clip.shape[1] for clip in clips], system.indices)
    return list(system(states))


@torch.no_grad()
@pytest.mark.slow(after=11)
def test_batches_of_one_and_sixteen_give_the_same_logits(restored):
    speech = demo_waves(1)[0]
    short = [speech[500 * number : 1100 * number + 400] for number in range(14)]
    waves = [speech[:16_000], 100 * speech[:16_000].repeat(10), *short]
    alone = [outputs(restored, [wave])[0] for wave in waves]
    assert_close(outputs(restored, waves), alone, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("training", [False, True])
def test_silent_constant_and_tiny_clips_give_finite_logits_and_gradients(restored, training):
    system = restored.model
    waves = [torch.full((size,), level) for size in (1, 399, 400, 8000) for level in (0.0, 0.25)]
    trained = [parameter for parameter in system.parameters() if parameter.requires_grad]
    system.train(training)
    for batch in (waves, waves[:1], waves[2:3], waves[4:5], waves[-2:-1], waves[-1:]):
        loss = -sum(logits.log_softmax(-1)[..., 0].sum() for logits in outputs(restored, batch))
        gradients = torch.autograd.grad(loss, trained) if trained else ()
        assert all(values.isfinite().all() for values in (loss, *gradients))
    system.eval()


def test_equal_channels_score_as_the_mono_file(few, tmp_path):
    folder = run(data=few, upstream="fbank", layer_norm=False, train={"epochs": 1})["run_dir"]
    wave = tone(900, 0.5)[:, None]
    paths = [write_audio(tmp_path / f"{n}.wav", np.tile(wave, n)) for n in (1, 2, 6)]
    mono, *others = (found["probabilities"] for found in predict(folder, paths))
    assert others == [pytest.approx(mono, rel=1e-4)] * 2


@pytest.mark.parametrize("model_type", ["wav2vec2", "data2vec-audio"])
@pytest.mark.slow(after=1)
def test_finetuning_on_one_five_and_ten_frames_gives_a_finite_loss(model_type, tmp_path):
    rows = toy_rows(tmp_path, sizes=[("train", 3), ("dev", 1), ("test", 1)])
    for number, row in enumerate(row for row in rows if row["split"] == "train"):
        samples = 80 + 320 * (1, 5, 10)[number % 3]
        write_audio(tmp_path / row["path"], tone(300, 1, seed=100 + number)[:samples])
    upstream = save_tiny(tmp_path / "m", model_type, mask_time_prob=0.5)
    train = {"epochs": 1, "batch_size": 1, "head_first": False}
    manifest = write_rows(tmp_path / "m.csv", rows)
    result = run(data=manifest, upstream=upstream, tuning="full", train=train)
    assert np.isfinite(result["training"]["history"][0]["train_loss"])


def test_a_recurrent_head_is_attributed_without_dropout_or_cudnn(few, tmp_path):
    Path("recurrent.py").write_text(RECURRENT)
    keys = {"upstream": save_tiny(tmp_path / "m"), "head": "recurrent.py:Recurrent"}
    folder = run(keys, data=few, precision="fp32", train={"epochs": 1})["run_dir"]
    first = attribute(folder)
    torch.rand(1)
    assert attribute(folder) == first
    assert first["completeness_error"] < 0.01
    assert torch.backends.cudnn.enabled
