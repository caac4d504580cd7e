"""What `lidbench speed` reports. No test here depends on how long anything takes."""

import pytest
import torch
import transformers
from helpers import demo_waves
from tiny_models import PRE_NORM, TINY, save_tiny
from torch.utils.flop_counter import FlopCounterMode

from lidbench import UserError
from lidbench.bench import predict, run
from lidbench.bench.speed import (
    ceiling,
    commands,
    extraction,
    finetuning,
    measure,
    stand_ins,
    subject,
)
from lidbench.upstreams import load
from lidbench.upstreams.fast.onednn import has_int8
from lidbench.upstreams.sources.located import UnavailableError


@pytest.fixture
def shortened(monkeypatch):
    monkeypatch.setattr(extraction, "_SHAPES", {"short clips": (None, 2), "2 s chunks": (2, 2)})
    monkeypatch.setattr(ceiling, "_SHAPES", {"cpu": [(64, 64, 64)]})
    monkeypatch.setattr(commands, "_ROUNDS", 1)
    monkeypatch.setattr(finetuning, "in_fresh_process", lambda function: function())


def test_every_job_reports_both_sides(toy, tmp_path, shortened):
    upstream = save_tiny(tmp_path / "m")
    rows = measure(data=toy, upstream=upstream, precision="fp32", train={"epochs": 1})["rows"]
    assert [row["job"] for row in rows[4:]] == [
        *(f"cold 1-epoch {head} run" for head in ("linear", "ecapa", "ctc")),
        *("full finetuning step", "full finetuning memory"),
        *(f"attribution, {head} head" for head in ("linear", "linear", "ecapa", "ecapa")),
        "predict on a folder",
        *("--help", "status", "upstream list", "a finished run again"),
    ]
    for row in rows[:-4]:
        ratio = row["other"] / row["lidbench"]
        assert row["ratio"] == pytest.approx(ratio if row["unit"] in ("s", "GB") else 1 / ratio)
    assert "scaled" in rows[4]["beside"]


def test_a_headline_model_that_cannot_be_had_is_timed_on_random_weights(
    toy, shortened, monkeypatch
):
    locate = subject.upstreams.locate

    def only_local(card):
        if card.source == "hf:microsoft/wavlm-large":
            raise UnavailableError("offline")
        return locate(card)

    monkeypatch.setattr(subject.upstreams, "locate", only_local)
    tiny = TINY | {"model_type": "wavlm", "num_hidden_layers": 1}
    monkeypatch.setitem(stand_ins.ARCHITECTURES, "wavlm-large", tiny)
    measured = measure(data=toy, upstream="wavlm-large", jobs="extraction")
    assert measured["upstream"] == "wavlm-large with random weights"


@pytest.mark.parametrize(
    ("name", "millions"), [("wavlm-large", 315), ("mms-300m", 315), ("mhubert-147", 94)]
)
def test_stand_ins_have_the_published_sizes(name, millions):
    config = transformers.AutoConfig.for_model(**stand_ins.ARCHITECTURES[name])
    with torch.device("meta"):
        assert transformers.AutoModel.from_config(config).num_parameters() // 10**6 == millions


@pytest.mark.parametrize(("model_type", "settings"), [("wav2vec2", {}), ("wavlm", PRE_NORM)])
def test_operations_are_those_of_transformers_forward(model_type, settings, tmp_path):
    name = save_tiny(tmp_path / "m", model_type, **settings | {"conv_dim": [256] * 7})
    model = transformers.AutoModel.from_pretrained(tmp_path / "m", attn_implementation="eager")
    wave = torch.cat(demo_waves(4))[:100_000]
    with FlopCounterMode(display=False) as counter:
        model(wave[None])
    counted = ceiling.operations(load(name), [wave, wave])
    assert counted == pytest.approx(2 * counter.get_total_flops(), rel=0.02)


def test_whisper_is_timed_in_bf16_too_and_says_who_pads(toy, tmp_path, shortened):
    card = tmp_path / "trimmed.yaml"
    card.write_text(f"source: {save_tiny(tmp_path / 'm', 'whisper')}\noptions: {{trim: true}}")
    first, *_ = measure(data=toy, upstream=card, precision="bf16", jobs="extraction")["rows"]
    assert "autocast" in first["beside"]
    assert "Only transformers pads" in first["method"]


def test_jobs_that_cannot_be_timed_are_refused(toy, tmp_path):
    with pytest.raises(UserError, match="extraction"):
        measure(jobs="extract")
    with pytest.raises(UserError, match="Choose from: commands, extraction"):
        measure(data=toy, upstream=save_tiny(tmp_path / "m", "whisper"), jobs="finetuning")


@pytest.mark.skipif(not has_int8(torch.device("cpu")), reason="needs VNNI")
def test_an_int8_run_is_its_own_run_and_predicts(toy, tmp_path):
    keys = {"data": toy, "upstream": save_tiny(tmp_path / "m"), "train.epochs": 1}
    plain, quantised = run(keys), run(keys, precision="int8")
    assert quantised["upstream"]["precision"] == "int8"
    assert quantised["run_dir"] != plain["run_dir"]
    assert len(predict(quantised["run_dir"], next(toy.parent.rglob("*.wav")))) == 1
    with pytest.raises(UserError, match="No gradient passes through int8"):
        run(keys, precision="int8", tuning="full")
