"""A recogniser's logits and PLLR against transformers' own CTC models."""

import json

import pytest
import torch
import transformers
from helpers import demo_waves, fetch_or_skip
from tiny_models import PRE_NORM, VOCABULARY, save_recogniser, save_tiny
from torch.testing import assert_close

from lidbench import UserError
from lidbench.upstreams import load
from lidbench.upstreams.check import check
from lidbench.upstreams.contract import Stream
from lidbench.upstreams.ctc import PLLR_LIMIT, pllr
from lidbench.upstreams.fast.encoder import PackedEncoder

KEPT = [0, 1, 2, 4, 5]


def card(folder, output):
    path = folder.with_name(f"{output}.yaml")
    path.write_text(f"source: hf:{folder}\noptions: {{output: {output}}}\n")
    return str(path)


@pytest.mark.parametrize(
    ("model_type", "settings", "is_fast"),
    [
        ("wav2vec2", PRE_NORM | {"conv_bias": True}, True),  # both XLSR-53 recognisers
        ("hubert", {}, True),
        ("wavlm", {}, True),
        ("wav2vec2", {"add_adapter": True, "num_adapter_layers": 1}, False),
        ("data2vec-audio", {"num_conv_pos_embeddings": 2}, False),
    ],
)
def test_outputs_match_transformers(model_type, settings, is_fast, tmp_path):
    model, waves = save_recogniser(tmp_path / "m", model_type, **settings), demo_waves(2)
    ratios, logits = (load(card(tmp_path / "m", kind), "fp32") for kind in ("pllr", "logits"))
    assert (ratios.streams, logits.streams) == ([Stream(5, blank=4)], [Stream(5)])
    assert isinstance(ratios.module, PackedEncoder) == is_fast
    for wave, ratio, logit in zip(waves, ratios(waves), logits(waves, [0]), strict=True):
        expected = model(wave[None]).logits[..., KEPT].detach()
        assert_close(logit, expected, atol=1e-3, rtol=0)
        assert_close(ratio, expected.double().softmax(-1).logit().float(), atol=1e-3, rtol=0)


def test_pllr_is_exact_where_a_posterior_rounds_to_one():
    generator = torch.Generator().manual_seed(0)
    for scale in (0, 1, 10, 1e4):
        logits = (scale * torch.randn(50, 6, generator=generator)).requires_grad_()
        rest = logits.double()[:, None] + torch.full((6,), -torch.inf).diag()
        expected = (logits - rest.logsumexp(-1)).clamp(-PLLR_LIMIT, PLLR_LIMIT)
        assert_close(pllr(logits), expected.float(), atol=1e-4, rtol=0)
        assert torch.autograd.grad(pllr(logits).sum(), logits)[0].isfinite().all()


def test_a_recogniser_keeps_the_contract(tmp_path):
    save_recogniser(tmp_path / "m")
    assert [finding for finding in check(card(tmp_path / "m", "pllr")) if not finding.passed] == []


@pytest.mark.slow
def test_real_pllr_matches_transformers():
    located = fetch_or_skip("wav2vec2-base-960h-pllr")
    upstream, (wave,) = load(located.card.name, "fp32"), demo_waves(1)
    assert (upstream.num_states, upstream.streams) == (1, [Stream(29, blank=0)])
    model = transformers.AutoModelForCTC.from_pretrained(
        "facebook/wav2vec2-base-960h", revision=located.revision, local_files_only=True
    )
    with torch.no_grad():
        logits = model(((wave - wave.mean()) / wave.std(correction=0))[None]).logits
    expected = logits[..., [0, *range(4, 32)]].double().softmax(-1).logit().float()
    assert_close(upstream([wave])[0], expected.clamp(-PLLR_LIMIT, PLLR_LIMIT), atol=2e-2, rtol=0)


@pytest.mark.parametrize("model_type", ["wav2vec2", "whisper"])
def test_a_missing_head_is_an_error(model_type, tmp_path):
    save_tiny(tmp_path / "m", model_type)
    with pytest.raises(UserError, match=r"CTC recogniser's output, but .* no vocab\.json"):
        load(card(tmp_path / "m", "pllr"))
    (tmp_path / "m" / "vocab.json").write_text(json.dumps(VOCABULARY))
    with pytest.raises(UserError, match="pllr has no CTC head"):
        load(card(tmp_path / "m", "pllr"))


def test_faulty_vocabularies_and_outputs_are_named(tmp_path):
    save_recogniser(tmp_path / "m")
    with pytest.raises(UserError, match="Did you mean: pllr"):
        load(card(tmp_path / "m", "plr"))
    for text, message in [
        (json.dumps({"eng": VOCABULARY, "fra": VOCABULARY}), "several languages"),
        ("{", "read"),
    ]:
        (tmp_path / "m" / "vocab.json").write_text(text)
        with pytest.raises(UserError, match=message):
            load(card(tmp_path / "m", "pllr"))
