"""One small run of every kind must keep the scores and loss curves that are stored for it.

After a change that is meant to move them, say why in CHANGELOG.md and store them again:

    LIDBENCH_STORE_DRIFT=1 pytest tests/bench/test_drift.py
"""

import json
import os
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from helpers import small_corpus, spy
from tiny_models import save_recogniser, save_tiny

from lidbench.bench import fuse, run

STORED = Path(__file__).parents[1] / "fixtures" / "drift"
# Processors round fp32 differently. Set it to 0 to compare on the machine that stored them.
TOLERANCE = float(os.environ.get("LIDBENCH_DRIFT_TOLERANCE", 2e-3))
COLUMNS = "^(logp_.*|loss|cer|wer|mean_error|median_error)$"

SMALL = {"channels": 16, "pooled_channels": 16, "embedding_size": 8}
TWO = {"gaussians": 2}
SHORT = {"train.epochs": 3, "train.batch_size": 4}
# Before a batch norm some gradients are rounding noise, which Adam scales up to the full rate.
GENTLE = SHORT | {"train.lr": 1e-5}
CTC = {
    "train.epochs": 2,
    "train.batches_per_epoch": 2,
    "train.accumulate": 2,
    "train.batch_size": 2,
}
TUNED = SHORT | {"upstream": "tiny", "train.upstream_lr": 1e-4, "train.head_first": False}
KINDS = {
    "linear": SHORT,
    "layer-mix": SHORT | {"upstream": "tiny", "train.average": 2, "train.accumulate": 2},
    "upsampled": SHORT | {"train.sampler": "upsample", "train.minutes": 0.05},
    "xvector-backend": GENTLE | {"head": "xvector", "head_options": SMALL, "backend": "gaussian"},
    "ecapa-augmented": GENTLE
    | {"head": "ecapa", "head_options": SMALL | {"se_channels": 4, "attention_channels": 4}}
    | {"augment": "2fold", "augmentation.specaugment": True},
    "separate-inputs": GENTLE
    | {"upstream": "fbank+mfcc", "fusion": "separate", "head": "xvector", "head_options": SMALL},
    "plugin": SHORT | {"upstream": spy("Spectra"), "layers": 1, "head": spy("Dropped")},
    "slid": SHORT | {"task": "slid", "head": "linear", "window.train_seconds": 0.5},
    "pca": SHORT | {"upstream": "tiny", "pca": 4},
    "full": TUNED | {"tuning": "full", "train.warmup_epochs": 1},
    "top-1": TUNED | {"tuning": "top-1"},
    "lora": TUNED | {"tuning": "lora"},
    "head-first": TUNED | {"tuning": "blocks-1-1", "train.head_first": True},
    "mhfa-aam": SHORT | {"upstream": "tiny", "head": "mhfa", "aam.margin": 0.2},
    "ctc-lid": CTC | {"task": "ml-superb-lid-10min"},
    "ctc-asr-lid": CTC | {"task": "ml-superb-asr-lid-10min"},
    "lda": {"upstream": spy("Spectra"), "head": "lda"},
    "codebook": {"upstream": spy("Spectra"), "head": "codebook", "head_options.units": 8},
    "gmm": {"upstream": "mfcc", "head": "gmm", "head_options": TWO},
    "gsv": {"upstream": "mfcc", "head": "gsv", "head_options": TWO},
    "ivector": {"upstream": "mfcc", "head": "ivector"}
    | {"head_options": TWO | {"dimensions": 2, "iterations": 2}},
    "prlm": {"upstream": "mfcc", "head": "prlm", "units": 4},
    "lyrics-alignment": {"task": "lyrics-alignment", "upstream": "recogniser"},
    "lyrics-transcription": {"task": "lyrics-transcription", "upstream": "recogniser"},
}
FUSIONS = {"calibrated": ["gmm"], "fused": ["gmm", "linear"]}


@pytest.fixture(scope="module")
def run_kind(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drift")
    data = small_corpus(folder)
    save_recogniser(folder / "recogniser")
    models = {"tiny": save_tiny(folder / "tiny"), "recogniser": f"hf:{folder / 'recogniser'}"}

    def run_kind(kind):
        if kind in FUSIONS:
            return fuse(*(run_kind(member)["run_dir"] for member in FUSIONS[kind]))
        upstream = KINDS[kind].get("upstream", "fbank")
        keys = KINDS[kind] | {"upstream": models.get(upstream, upstream)}
        return run(keys, data=data, precision="fp32", out=folder / "runs")

    return run_kind


@pytest.mark.parametrize("kind", [kind for kind in KINDS if not kind.startswith("lyrics")])
@pytest.mark.slow(after=6)
def test_a_network_has_both_signatures(kind, run_kind):
    signatures = run_kind(kind)["system"]["signatures"]
    assert [np.count_nonzero(part) > 4 for part in signatures.values()] == [True] * 2


def figures_of(result):
    figures = {}
    for split, metrics in result["metrics"].items():
        table = pl.read_parquet(Path(result["run_dir"], "scores", f"{split}.parquet"))
        for column in table.select(COLUMNS).iter_columns():
            figures[f"scores/{split}/{column.name}"] = column.to_list()
        for name in result["task"]["metrics"].keys() - {"peak_memory_gb"}:
            figures[f"metrics/{split}/{name}"] = [metrics[name]]
    for epoch in result.get("training", {}).get("history", []):
        for name in ("train_loss", "dev_loss"):
            figures.setdefault(f"curve/{name}", []).append(epoch[name])
    return figures


@pytest.mark.parametrize("kind", [*KINDS, *FUSIONS])
def test_a_run_keeps_its_scores_and_curves(kind, run_kind):
    figures, path = figures_of(run_kind(kind)), STORED / f"{kind}.json"
    if os.environ.get("LIDBENCH_STORE_DRIFT"):
        lines = (f"{json.dumps(name)}: {json.dumps(figures[name])}" for name in sorted(figures))
        path.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")
    stored = json.loads(path.read_bytes())
    assert figures.keys() == stored.keys()
    for name, values in stored.items():
        np.testing.assert_allclose(figures[name], values, TOLERANCE, TOLERANCE, err_msg=name)
