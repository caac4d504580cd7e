"""`s3prl:` and `fairseq:` against s3prl's own models, run on one clip."""

import argparse
import copy
import enum
import functools
import http.server
import os
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import demo_waves, fetch_or_skip
from omegaconf import OmegaConf
from torch.testing import assert_close

from lidbench import UserError
from lidbench.upstreams import load
from lidbench.upstreams.check import check
from lidbench.upstreams.fast.wav2vec2 import PackedWav2Vec2
from lidbench.upstreams.registry import cards, resolve
from lidbench.upstreams.sources import hub, locate, pending_download
from lidbench.upstreams.sources.s3prl_shim import import_hub

BASE = {
    "encoder_layers": 3,
    "encoder_embed_dim": 32,
    "encoder_ffn_embed_dim": 48,
    "encoder_attention_heads": 4,
    "conv_feature_layers": "[(16, 10, 5)] + [(16, 3, 2)] * 4 + [(16,2,2)] * 2",
    "conv_pos": 16,
    "conv_pos_groups": 4,
    "encoder_layerdrop": 0.5,
    "feature_grad_mult": 0.1,
}
LARGE = BASE | {"extractor_mode": "layer_norm", "layer_norm_first": True, "conv_bias": True}
FAMILIES = ["hubert", "wav2vec2", "wavlm"]


@pytest.fixture(scope="module")
def waves():
    """Quiet enough for the normalisation's epsilon to show, with odd and even frame counts."""
    first, second = demo_waves(2)
    return [0.05 * first[:20_100], second[:9_000]]


def checkpoint(family, settings=BASE, normalize=False):
    """Save a small random model of s3prl's in the layout that s3prl reads."""
    import_hub()
    torch.manual_seed(0)
    task = {"normalize": normalize}
    if family == "wavlm":
        from s3prl.upstream.wavlm.WavLM import WavLM, WavLMConfig

        relative = {"relative_position_embedding": True, "gru_rel_pos": True}
        config = settings | task | relative | {"num_buckets": 16, "max_distance": 40}
        model = WavLM(WavLMConfig(config))
    elif family == "hubert":
        from s3prl.upstream.hubert import hubert_model as hubert

        settings = settings | {"label_rate": 50.0}
        task_config = hubert.HubertPretrainingConfig(**task)
        model = hubert.HubertModel(hubert.HubertConfig(**settings), task_config, [list("abc")])
    else:
        from s3prl.upstream.wav2vec2.wav2vec2_model import Wav2Vec2Config, Wav2Vec2Model

        model = Wav2Vec2Model(Wav2Vec2Config(**settings))
    # Fresh norms and biases are all alike, which would hide a mix-up between them.
    weights = {key: w + 0.1 * torch.randn_like(w) for key, w in model.state_dict().items()}
    saved = {"task_cfg": task, "model_cfg": settings, "model_weight": weights}
    saved["dictionaries_symbols"] = [list("abc")]
    saved = {"cfg": config, "model": weights} if family == "wavlm" else saved
    torch.save(saved, "model.pt")
    return saved


def assert_matches_s3prl(name, waves, entry, path=None):
    from s3prl.nn import S3PRLUpstream

    reference = S3PRLUpstream(entry, path).eval()
    for wave, ours in zip(waves, load(name, precision="fp32")(waves), strict=True):
        with torch.no_grad():
            theirs = torch.cat(reference(wave[None], torch.tensor([len(wave)]))[0])
        # s3prl repeats the last frame to reach a nominal length.
        num_frames = ours.shape[1]
        assert num_frames == (len(wave) - 400) // reference.downsample_rates[0] + 1
        assert_close(ours, theirs[:, :num_frames], atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("is_large", [False, True])
def test_both_sources_match_s3prl(family, is_large, waves):
    checkpoint(family, LARGE if is_large else BASE, normalize=is_large)
    for name in (f"s3prl:{family}_local:model.pt", "fairseq:model.pt"):
        assert_matches_s3prl(name, waves, f"{family}_local", "model.pt")
    assert isinstance(load("fairseq:model.pt").module, PackedWav2Vec2)


def test_a_model_without_a_projection_and_with_an_odd_position_kernel(waves):
    checkpoint("hubert", BASE | {"encoder_embed_dim": 16, "conv_pos": 15})
    assert_matches_s3prl("fairseq:model.pt", waves, "hubert_local", "model.pt")


def test_fbank_matches_s3prl(waves):
    import_hub()
    assert_matches_s3prl("s3prl:fbank", waves, "fbank")


def test_the_wav2vec2_wrapper_matches_s3prl_on_real_weights(waves):
    import_hub()
    card = fetch_or_skip("wav2vec2-base-960h").card
    folder = str(hub.on_disk(card, card.source.removeprefix("hf:"))[0])
    Path("card.yaml").write_text(f"source: s3prl:hf_wav2vec2_custom\noptions: {{ckpt: {folder}}}")
    assert_matches_s3prl("card.yaml", waves[1:], "hf_wav2vec2_custom", folder)


class Dictionary:
    """Like fairseq's, which is not installed where the checkpoint is read."""

    def __init__(self):
        self.symbols = ["<s>", "a"]


class Choices(enum.Enum):
    layer_norm = "layer_norm"


class Trap:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("config_kind", ["omegaconf", "dict", "argparse"])
@pytest.mark.parametrize("is_finetuned", [False, True])
def test_fairseqs_own_layouts(config_kind, is_finetuned, waves):
    weights = checkpoint("hubert", LARGE, normalize=True)["model_weight"]

    def config(model):
        if config_kind == "argparse":
            return argparse.Namespace(**model, normalize=True)
        nested = {"model": model | {"normalize": "${task.normalize}"}, "task": {"normalize": True}}
        return OmegaConf.create(nested) if config_kind == "omegaconf" else nested

    settings = config(LARGE | {"extractor_mode": Choices.layer_norm})
    if is_finetuned:
        settings = config({"w2v_args": settings, "dropout": 0.0})
        weights = {f"w2v_encoder.w2v_model.{key}": weight for key, weight in weights.items()}
        weights["w2v_encoder.proj.weight"] = torch.ones(5, 32)
    is_old = config_kind == "argparse"
    saved = {"args": None, "args" if is_old else "cfg": settings, "model": weights}
    saved["task_state"] = {"dictionaries": [Dictionary()], "trap": Trap()}
    torch.save(saved, "own.pt", _use_new_zipfile_serialization=not is_old)

    assert_matches_s3prl("fairseq:own.pt", waves, "hubert_local", "model.pt")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("model_weight", {"encoder.layers.1.fc1.bias": None}, r"layers.1.*dense.bias is missing"),
        ("model_weight", {"encoder.layers.0.adapter.w": torch.ones(1)}, "has no place"),
        ("model_cfg", {"encoder_ffn_embed_dim": 8}, r"is \(48,\), not \(8,\)"),
        ("model_cfg", {"layer_type": "conformer"}, "layer_type=conformer"),
        ("model_cfg", {"conv_feature_layers": "open('ran', 'w')"}, "cannot be used"),
        ("task_cfg", {"sample_rate": 8000}, "sample_rate=8000"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(part, change, message):
    saved = checkpoint("hubert")
    torch.save(saved | {part: saved[part] | change}, "model.pt")
    with pytest.raises(UserError, match=message):
        load("fairseq:model.pt")
    assert not Path("ran").exists()


def test_files_that_are_no_checkpoints_are_refused():
    torch.save(checkpoint("hubert")["model_weight"], "bare.pt")
    Path("cut.pt").write_bytes(Path("model.pt").read_bytes()[:5000])
    Path("empty.pt").touch()
    for file, message in [
        ("bare", "lacks"),
        ("cut", "whole"),
        ("empty", "whole"),
        ("x", "no file"),
    ]:
        with pytest.raises(UserError, match=message):
            load(f"fairseq:{file}.pt")


@pytest.mark.parametrize("family", FAMILIES)
def test_s3prl_models_finetune_with_every_layer_and_the_cnn(family, waves):
    checkpoint(family)
    name = f"s3prl:{family}_local:model.pt"
    assert [finding for finding in check(name, precision="fp32") if not finding.passed] == []
    upstream = copy.deepcopy(load(name, precision="fp32")).requires_grad_().train()
    assert {len(upstream(waves[1:])[0]) for _ in range(20)} == {4}
    upstream(waves)[0][-1, :, 0].sum().backward()
    assert all(p.grad.any() for p in upstream.module.expert.model.feature_extractor.parameters())


def test_an_older_checkpoint_loads_but_runs_no_code():
    saved = checkpoint("wavlm")
    extras = [argparse.Namespace(lr=1), np.ones(2, "float32"), np.float64(0.5)]
    torch.save(saved | {"extras": extras}, "old.pt")
    assert load("s3prl:wavlm_local:old.pt").width == 32
    torch.save(saved | {"extras": Trap()}, "old.pt")
    with pytest.raises(UserError, match="s3prl cannot build"):
        load("s3prl:wavlm_local:old.pt")
    assert not Path("ran").exists()


def test_seeds_one_and_two_give_different_heads_after_loading():
    def head(seed):
        torch.manual_seed(seed)
        return torch.nn.Linear(load("s3prl:fbank").width, 2).weight

    assert torch.equal(head(1), head(1))
    assert not torch.equal(head(1), head(2))


def test_a_checkpoint_is_fetched_once_by_locate(tmp_path, monkeypatch):
    checkpoint("wavlm")
    monkeypatch.setattr("s3prl.util.download._download_dir", tmp_path / "downloads")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        card, absent = (resolve(f"s3prl:wavlm_url:{url}/{name}.pt") for name in ("model", "no"))
        assert pending_download(card) == f"{url}/model.pt"
        fetched = locate(card).fingerprint
        with pytest.raises(UserError, match="404"):
            locate(absent)
        server.shutdown()
    assert (pending_download(card), pending_download(absent)) == (None, f"{url}/no.pt")
    assert locate(card).fingerprint == fetched
    assert pending_download(resolve("s3prl:hubert")).endswith("hubert_base_ls960.pt")
    assert pending_download(resolve("s3prl:fbank")) is None


@pytest.mark.parametrize("source", ["fairseq:", "s3prl:hubert_local:"])
def test_a_checkpoint_counts_by_its_contents(source):
    checkpoint("hubert")
    Path("copy.pt").write_bytes(Path("model.pt").read_bytes())
    first, copied = (locate(resolve(source + name)).fingerprint for name in ("model.pt", "copy.pt"))
    checkpoint("hubert", normalize=True)
    assert first == copied != locate(resolve(f"{source}model.pt")).fingerprint


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("hubrt", "Did you mean: hubert"),
        ("hubert_local", "needs a checkpoint"),
        ("hubert:mine.pt", "would ignore"),
        ("hubert_local:absent.pt", "no file"),
    ],
)
def test_s3prl_mistakes_are_explained(name, message):
    with pytest.raises(UserError, match=message):
        load(f"s3prl:{name}")


def test_with_s3prl_broken_everything_else_works(monkeypatch):
    checkpoint("hubert")
    for name in [name for name in sys.modules if name.partition(".")[0] == "s3prl"]:
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(UserError, match="needs s3prl"):
        load("s3prl:fbank")
    assert "fbank" in cards()
    assert (load("fbank").width, load("fairseq:model.pt").width) == (80, 32)
