"""What `lidbench speed` reports. No test here depends on how long anything takes."""

import json
from shutil import rmtree
from types import SimpleNamespace

import pytest
import torch
import transformers
from helpers import demo_waves, toy_rows, write_rows
from simulated_gpu import T4, simulated_gpu
from tiny_models import PRE_NORM, TINY, save_tiny
from torch.utils.flop_counter import FlopCounterMode

from lidbench import UserError
from lidbench._utils.errors import RunError
from lidbench.bench import predict, run
from lidbench.bench.speed import (
    ceiling,
    commands,
    extraction,
    measure,
    stand_ins,
    storing,
    timing,
    training,
    workload,
)
from lidbench.upstreams import load
from lidbench.upstreams.fast.onednn import has_int8
from lidbench.upstreams.sources.located import UnavailableError


@pytest.fixture
def shortened(monkeypatch):
    monkeypatch.setattr(extraction, "_SHAPES", {"short clips": (None, 2), "2 s chunks": (2, 2)})
    monkeypatch.setattr(ceiling, "_SHAPES", {"cpu": [(64, 64, 64)]})
    monkeypatch.setattr(commands, "_ROUNDS", 1)
    monkeypatch.setattr(storing, "_ROUNDS", 1)


@pytest.mark.slow
def test_every_job_reports_both_sides(toy, tmp_path, shortened):
    upstream = save_tiny(tmp_path / "m")
    rows = measure(data=toy, upstream=upstream, precision="fp32", train={"epochs": 1})["rows"]
    assert [row["job"] for row in rows[6:]] == [
        *(f"cold 1-epoch {head} run" for head in ("linear", "ecapa", "ctc")),
        *("full finetuning step", "full finetuning memory"),
        *(f"attribution, {head} head" for head in ("linear", "linear", "ecapa", "ecapa")),
        "predict on a folder",
        *("--help", "status", "upstream list", "a finished run again"),
    ]
    assert all(row["lidbench"] > 0 and row["other"] > 0 for row in rows[:-4])
    assert all(row["other"] is row["ratio"] is None for row in rows[-4:])
    assert "scaled" in rows[6]["beside"]


def test_on_a_gpu_both_sides_have_one_format_and_store_as_much(
    toy, tmp_path, shortened, monkeypatch
):
    def remove(folder):
        files = [*folder.glob("lidbench/*.npy"), *folder.glob("transformers")]
        sizes.append(sum(file.stat().st_size for file in files if "probe" not in file.name))
        rmtree(folder)

    sizes, upstream = [], save_tiny(tmp_path / "m", **PRE_NORM)
    monkeypatch.setattr(storing, "shutil", SimpleNamespace(rmtree=remove))
    monkeypatch.setattr(storing, "_GPU_BATCH_SIZES", [16])
    monkeypatch.setattr(extraction, "_SHAPES", {"short clips": (None, 2)})
    monkeypatch.setattr(extraction, "_GPU_FACTOR", 1)
    monkeypatch.setattr(ceiling, "_SHAPES", {"cuda": [(64, 64, 64)]})
    with simulated_gpu(T4):
        rows = measure(data=toy, upstream=upstream, jobs="extraction,storing")["rows"]
    assert [row["beside"].split(",")[0] for row in rows if row["job"].endswith("fp16")] == [
        *("transformers fp16 autocast", "transformers fp32", "matrix-product ceiling"),
        *["transformers fp16 autocast"] * 2,
    ]
    _, our_means, their_means, _, our_frames, their_frames = sizes
    assert their_means <= our_means < 1.5 * their_means  # each shard has a header
    assert their_frames <= our_frames < 1.02 * their_frames


@pytest.fixture
def clock(monkeypatch):
    """It stands still until a test advances it."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(timing, "perf_counter", lambda: clock.now)
    return clock


def test_extraction_reports_known_speeds(toy, tmp_path, shortened, clock, monkeypatch):
    def spend(waves, speed):
        clock.now += sum(map(len, waves)) / 16_000 / speed

    our_speeds = {"bf16": 60, "fp32": 30}
    their_speeds = {("bf16", 1): 10, ("bf16", 2): 20, ("fp32", 1): 12, ("fp32", 2): 6}
    replacements = {
        "_SHAPES": {"2 s chunks": (2, 2)},
        "_extract": lambda upstream, waves: spend(waves, our_speeds[upstream.precision]),
        "_extract_with_transformers": lambda *given: spend(given[-1], their_speeds[given[-3:-1]]),
        "count_flops": lambda _, waves: 1e9 * len(waves),
        "peak_flops_per_second": lambda _: 120e9,
    }
    for name, replacement in replacements.items():
        monkeypatch.setattr(extraction, name, replacement)
    upstream = save_tiny(tmp_path / "m")
    rows = measure(data=toy, upstream=upstream, precision="bf16", jobs="extraction")["rows"]
    assert [(r["job"][-4:], r["beside"], r["lidbench"], r["other"], r["ratio"]) for r in rows] == [
        pytest.approx(("bf16", "transformers bf16 autocast, batches of 2", 60, 20, 3)),
        pytest.approx(("bf16", "transformers fp32, batches of 1", 60, 12, 5)),
        pytest.approx(("bf16", "matrix-product ceiling", 30, 120, 0.25)),
        pytest.approx(("fp32", "transformers fp32, batches of 1", 30, 12, 2.5)),
    ]


# Train has 24 clips of 1 s and the other splits 12. Three CTC epochs are 12 batches of 8.
@pytest.mark.parametrize(("head", "audio_seconds"), [("linear", 3 * 24 + 12), ("ctc", 96 + 12)])
def test_s3prl_is_charged_for_the_audio_of_a_whole_run(
    head, audio_seconds, tmp_path, clock, monkeypatch
):
    def run_in_7_seconds(_command, *arguments):
        return timing.Process(json.dumps(run(*arguments[:-1])), 7.0, 0.0)

    def step_at_twice_real_time(waves):
        clock.now += sum(map(len, waves)) / 16_000 / 2

    monkeypatch.setattr(workload, "run_lidbench", run_in_7_seconds)
    monkeypatch.setattr(training, "_s3prl_step", lambda *_, **__: step_at_twice_real_time)
    clips = toy_rows(tmp_path, sizes=[("train", 8), ("dev", 2), ("test", 2)], seconds=1)
    data = write_rows(tmp_path / "manifest.csv", [clip | {"start": 0, "end": 1} for clip in clips])
    keys = {"upstream": save_tiny(tmp_path / "m"), "train.epochs": 3, "jobs": f"{head}-run"}
    (row,) = measure(keys, data=data)["rows"]
    expected = 7, audio_seconds / 2, audio_seconds / 14
    assert (row["lidbench"], row["other"], row["ratio"]) == pytest.approx(expected)


def test_a_process_gives_its_output_and_a_failure_is_an_error():
    assert timing.run_python("-c", "print(6 * 7)").stdout == "42\n"
    with pytest.raises(RunError, match="timed command failed"):
        timing.run_python("-c", "raise SystemExit(3)")


def test_timing_imports_no_torch_whose_memory_would_count_in_every_child():
    code = "import sys, lidbench.bench.speed.timing; print('torch' in sys.modules)"
    assert timing.run_python("-c", code).stdout == "False\n"


def test_a_headline_model_that_cannot_be_had_is_timed_on_random_weights(
    toy, shortened, monkeypatch
):
    locate = workload.upstreams.locate

    def only_local(card):
        if card.source == "hf:microsoft/wavlm-large":
            raise UnavailableError("offline")
        return locate(card)

    monkeypatch.setattr(workload.upstreams, "locate", only_local)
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
    counted = ceiling.count_flops(load(name), [wave, wave])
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
