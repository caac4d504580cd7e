"""What the jobs ask of a GPU must not grow with the number of clips, nor beyond its budget.

The budgets are about a tenth above what is counted. Raise one only for a gain that is worth it.
"""

from pathlib import Path

import pytest
from gpu_jobs import corpus_of, count_call, count_step, mixed, waves_of
from helpers import spy
from simulated_gpu import H100, T4, simulated_gpu
from tiny_models import PRE_NORM, save_recogniser, save_tiny

from lidbench.bench import run
from lidbench.bench.features import planning
from lidbench.upstreams import load

FEW, MANY = mixed(6, 0.3, 0.8), mixed(24, 0.3, 0.8)
FINETUNING = {"tuning": "full", "train.head_first": False}
SMALL = {"channels": 16, "pooled_channels": 16, "embedding_size": 8}


@pytest.fixture(scope="module")
def names(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    found = {
        "wav2vec2": save_tiny(folder / "base"),
        "xls-r": save_tiny(folder / "large", **PRE_NORM),
        "wavlm": save_tiny(folder / "wavlm", "wavlm", **PRE_NORM),
        "whisper": save_tiny(folder / "whisper", "whisper", max_source_positions=100),
    }
    save_recogniser(folder / "recogniser")
    cards = {"pllr": ("recogniser", "output: pllr"), "trimmed": ("whisper", "trim: true")}
    for name, (source, option) in cards.items():
        found[name] = str(folder / f"{name}.yaml")
        Path(found[name]).write_text(f"source: hf:{folder / source}\noptions: {{{option}}}\n")
    return found | {"joined": f"{found['xls-r']}+fbank"}


@pytest.mark.parametrize(
    ("name", "model", "launches", "syncs"),
    [
        ("wav2vec2", H100, 145, 0),
        ("xls-r", H100, 140, 0),
        ("wavlm", H100, 195, 0),
        ("whisper", H100, 85, 0),
        ("trimmed", H100, 85, 0),
        ("pllr", H100, 130, 0),
        ("joined", H100, 160, 0),
        ("fbank", H100, 16, 0),
        ("mfcc-sdc", H100, 75, 0),
        ("xls-r", T4, 155, 1),  # fp16 is checked for overflow
    ],
)
def test_a_forward_pass(name, model, launches, syncs, names):
    with simulated_gpu(model) as gpu:
        upstream = load(names.get(name, name), "auto", "cuda")
        few, many = (count_call(gpu, upstream, waves_of(seconds)) for seconds in (FEW, MANY))
    assert many.kernels == few.kernels
    assert 0 < many.launches <= launches
    assert few.syncs == many.syncs == syncs
    assert not many.plans


def test_a_model_with_its_own_forward_plans_no_attention():
    with simulated_gpu() as gpu:
        upstream = load(save_tiny(Path("m"), "data2vec-audio"), "bf16", "cuda")
        counts = count_call(gpu, upstream, waves_of(FEW[:2]))
    assert any("attention" in kernel for kernel in counts.kernels)
    assert "attention" not in {plan[0] for plan in counts.plans}


@pytest.mark.parametrize(("family", "transformers_launches"), [("wav2vec2", 642), ("wavlm", 1347)])
@pytest.mark.slow
def test_24_blocks_on_real_lengths_launch_less_than_transformers(family, transformers_launches):
    name = save_tiny(Path("m"), family, num_hidden_layers=24, **PRE_NORM)
    with simulated_gpu(has_values=False) as gpu:
        upstream, waves = load(name, "bf16", "cuda"), waves_of(mixed(32, 2, 15))
        counts = count_call(gpu, upstream, waves)
    assert 24 * 10 < counts.launches <= transformers_launches
    assert counts.syncs == 0


@pytest.mark.parametrize(("feed", "launches"), [("pooled", 160), ("frames", 155)])
def test_extraction_from_files_to_a_store(feed, launches, names, tmp_path, monkeypatch):
    extract, found = planning.extract, []

    def counted(upstream, *arguments):
        batches = []
        upstream(waves_of(FEW))
        with (
            upstream.register_forward_hook(lambda *call: batches.append(len(call[2]))),
            gpu.counting() as counts,
        ):
            seconds = extract(upstream, *arguments)
        found.append((counts, batches))
        return seconds

    monkeypatch.setattr(planning, "extract", counted)
    keys = {"upstream": names["xls-r"], "feed": feed, "train.epochs": 1}
    with simulated_gpu() as gpu:
        run(keys, data=corpus_of(tmp_path, MANY))
    ((counts, batches),) = found
    assert max(batches) >= 10
    assert 0 < counts.launches <= launches * len(batches)
    assert counts.syncs <= 2 * len(batches)
    assert counts.stalls == 0


@pytest.mark.parametrize(
    ("keys", "launches", "syncs"),
    [
        ({}, 38, 0),
        ({"feed": "live"}, 190, 1),
        ({"head": "xvector", "head_options": SMALL, "feed": "frames"}, 175, 0),
        ({"head": spy("SmallEcapa"), "feed": "frames", "augmentation.specaugment": True}, 700, 0),
        ({"head": "ctc", "feed": "frames"}, 315, 2),  # torch's loss waits in both directions
        (FINETUNING, 340, 0),
        (FINETUNING | {"upstream": "wavlm"}, 460, 0),
    ],
    ids=["linear", "live", "xvector", "ecapa", "ctc", "finetuning", "finetuning-wavlm"],
)
@pytest.mark.slow(after=4)
def test_a_training_step(keys, launches, syncs, names, tmp_path):
    keys = keys | {"upstream": names[keys.get("upstream", "xls-r")]}
    with simulated_gpu() as gpu:
        few, many = (count_step(gpu, tmp_path / str(len(own)), own, keys) for own in (FEW, MANY))
    assert few.launches > 0
    # The CTC head takes three more if it can put two clips in one row.
    assert many.launches <= min(few.launches + 3, launches)
    assert max(few.syncs, many.syncs) <= syncs
