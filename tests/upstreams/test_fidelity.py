"""Every architecture against transformers, run on one clip alone."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from helpers import demo_waves, fetch_or_skip
from tiny_models import PRE_NORM, save_checkpoint, save_tiny
from transformers.audio_utils import mel_filter_bank, spectrogram

from lidbench.upstreams import load
from lidbench.upstreams.contract import relative_errors
from lidbench.upstreams.reference import Reference
from lidbench.upstreams.registry import resolve
from lidbench.upstreams.sources.hub import on_disk

LARGE = {"hidden_size": 1024, "num_attention_heads": 16, "intermediate_size": 4096, **PRE_NORM}
BILLION = LARGE | {"hidden_size": 1280, "intermediate_size": 5120}
WHISPER_LARGE = {"d_model": 1280, "encoder_attention_heads": 20, "encoder_ffn_dim": 5120}
# Each card's real architecture; `save_checkpoint` keeps two blocks.
ARCHITECTURES = {
    "wavlm-base-plus": ("wavlm", {"standardise": False}),
    "wavlm-large": ("wavlm", LARGE),
    "xls-r-300m,xlsr-53,mms-300m": ("wav2vec2", LARGE | {"conv_bias": True}),
    "xls-r-1b,mms-1b": ("wav2vec2", BILLION | {"conv_bias": True}),
    "hubert-base,mhubert-147": ("hubert", {}),
    "w2v-bert-2": ("wav2vec2-bert", {}),
    "whisper-large-v3": ("whisper", WHISPER_LARGE | {"num_mel_bins": 128}),
}


def reference_states(folder, waves, trim=False):
    reference = Reference(folder)
    return [reference.states(wave, trim) for wave in waves]


def errors(clips, references):
    pairs = list(zip(clips, references, strict=True))
    assert [clip.shape for clip, _ in pairs] == [reference.shape for _, reference in pairs]
    return torch.stack([relative_errors(*pair) for pair in pairs])


def assert_faithful(name, folder, waves, trim=False):
    references = reference_states(folder, waves, trim)
    exact = errors(load(name, precision="fp32")(waves), references)
    default = errors(load(name)(waves), references)
    print(f"fp32 {exact.mean():.1e}, worst {exact.max():.1e}; default {default.mean():.4f}")
    assert exact.mean() < 1e-4
    assert exact.max() < 2e-3
    assert default.mean() < 0.04


@pytest.mark.parametrize("cards", ARCHITECTURES)
@pytest.mark.slow(after=3)
def test_random_weights_match_transformers(cards, tmp_path):
    model_type, settings = ARCHITECTURES[cards]
    name = save_checkpoint(tmp_path / "model", model_type, **settings)
    waves = demo_waves(1 if model_type == "whisper" else 2)
    assert_faithful(name, tmp_path / "model", waves)
    (tmp_path / "model" / "model.safetensors").unlink()  # hundreds of megabytes each


@pytest.mark.parametrize(
    ("model_type", "saved_class"), [("wavlm", "WavLMModel"), ("wav2vec2", "Wav2Vec2ForPreTraining")]
)
@pytest.mark.parametrize("is_zip", [True, False])
def test_a_pytorch_model_bin_matches_transformers(model_type, saved_class, is_zip, tmp_path):
    """WavLM ships a bare encoder; XLS-R and MMS keep their quantiser. All have old weight norms."""
    original, folder = tmp_path / "original", tmp_path / "bin"
    save_tiny(original, model_type, **PRE_NORM)
    shutil.copytree(original, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    model, weights = getattr(transformers, saved_class).from_pretrained(original), {}
    for key, weight in model.state_dict().items():
        key = key.replace("parametrizations.weight.original0", "weight_g")
        weights[key.replace("parametrizations.weight.original1", "weight_v")] = weight
    torch.save(weights, folder / "pytorch_model.bin", _use_new_zipfile_serialization=is_zip)
    assert_faithful(f"hf:{folder}", original, demo_waves(2))


@pytest.mark.parametrize(
    "name",
    [
        "wav2vec2-base-960h",
        "whisper-tiny",
        "whisper-tiny-trim",
        "whisper-base-trim",
        "whisper-small-trim",
    ],
)
@pytest.mark.slow(after=4)
def test_real_weights_match_transformers(name):
    assert len(fetch_or_skip(name).revision) == 40
    card = resolve(name)
    folder, _ = on_disk(card, card.source.removeprefix("hf:"))
    assert_faithful(name, folder, demo_waves(3), trim=name.endswith("-trim"))


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("wav2vec2", PRE_NORM | {"adapter_attn_dim": 4}),  # as in MMS's recognisers
        ("wav2vec2", {"conv_bias": True, "num_conv_pos_embeddings": 15}),
        ("wav2vec2", {"hidden_act": "relu"}),
        ("hubert", {"feat_proj_layer_norm": False}),  # as in DistilHuBERT
        ("hubert", {"conv_pos_batch_norm": True}),
        ("wavlm", {}),
        ("data2vec-audio", {"num_conv_pos_embeddings": 2}),
    ],
)
def test_variants_match_at_random_lengths(model_type, settings, tmp_path):
    name = save_tiny(tmp_path / "model", model_type, **settings)
    generator = torch.Generator().manual_seed(0)
    # Equal neighbours share an attention call; 11 s spans several tiles and query slices.
    lengths = [*torch.randint(1600, 40_000, (4,), generator=generator), 32_080, 32_080, 176_000]
    waves = [0.1 * torch.randn(length, generator=generator) + 0.3 for length in lengths]
    measured = errors(load(name, "fp32")(waves), reference_states(tmp_path / "model", waves))
    assert measured.max() < 1e-4


@pytest.mark.parametrize(("model_type", "settings"), [("wav2vec2", {}), ("wavlm", PRE_NORM)])
def test_gradients_match_transformers(model_type, settings, tmp_path):
    upstream = load(save_tiny(tmp_path / "m", model_type, standardise=False, **settings), "fp32")
    model = transformers.AutoModel.from_pretrained(tmp_path / "m").eval()
    waves = demo_waves(2)
    direction = torch.randn(32, generator=torch.Generator().manual_seed(0))
    sum((clip[-1] @ direction).sum() for clip in upstream.requires_grad_(True)(waves)).backward()
    sum((model(wave[None]).last_hidden_state @ direction).sum() for wave in waves).backward()
    expected = dict(model.named_parameters())
    for name, parameter in upstream.module.model.named_parameters():
        reference = expected[name].grad
        assert (parameter.grad - reference).norm() < 1e-3 * reference.norm() + 1e-3, name


def test_fbank_matches_an_independent_spectrogram():
    (wave,) = demo_waves(1)
    expected = spectrogram(
        wave.numpy(),
        np.hamming(321)[:-1],
        frame_length=320,
        hop_length=160,
        fft_length=512,
        power=2,
        center=False,
        mel_filters=mel_filter_bank(257, 80, 0, 8000, 16_000),
        log_mel="log",
    )
    np.testing.assert_allclose(load("fbank")([wave])[0][0], expected.T, atol=1e-2)
