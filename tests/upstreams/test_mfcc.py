"""MFCCs against kaldi-native-fbank, and shifted deltas against their formula."""

import kaldi_native_fbank as knf
import numpy as np
import pytest
import torch
from helpers import demo_waves

from lidbench import UserError
from lidbench.upstreams import load
from lidbench.upstreams.check import check


def mfcc_card(folder, options):
    (folder / "own.yaml").write_text(f"source: builtin:mfcc\noptions: {options}\n")
    return str(folder / "own.yaml")


def kaldi_mfcc(wave, num_cepstra=13, num_filters=23):
    options = knf.MfccOptions()
    options.frame_opts.dither = 0
    options.num_ceps, options.mel_opts.num_bins = num_cepstra, num_filters
    online = knf.OnlineMfcc(options)
    online.accept_waveform(16_000, (wave * 32768).tolist())
    online.input_finished()
    return np.array([online.get_frame(frame) for frame in range(online.num_frames_ready)])


@pytest.mark.parametrize("sizes", [{}, {"num_cepstra": 30, "num_filters": 40}])
def test_mfccs_match_kaldi(sizes, tmp_path):
    noise = torch.randn(4321, generator=torch.Generator().manual_seed(0))
    waves = [*demo_waves(4), 0.1 * noise + 0.3, 1e-4 * noise, noise[:400], torch.zeros(999)]
    worst = 0
    for wave, clip in zip(waves, load(mfcc_card(tmp_path, sizes))(waves), strict=True):
        expected = kaldi_mfcc(wave, **sizes)
        assert clip.shape == (1, *expected.shape)
        worst = max(worst, np.abs(clip[0].numpy() - expected).max())
    print(f"worst difference {worst:.1e}")
    assert worst < 5e-3


def test_the_cards_normalise_kaldis_values_per_clip(tmp_path):
    (wave,) = demo_waves(1)
    cepstra = kaldi_mfcc(wave)
    np.testing.assert_allclose(load("mfcc")([wave])[0][0], cepstra - cepstra.mean(0), atol=5e-3)

    def at(frame):
        return cepstra[min(max(frame, 0), len(cepstra) - 1), :7]

    def slopes(frame):
        return [(at(frame + 3 * block + 1) - at(frame + 3 * block - 1)) / 2 for block in range(7)]

    sdc = np.array([np.concatenate([at(frame), *slopes(frame)]) for frame in range(len(cepstra))])
    raw = load(mfcc_card(tmp_path, {"num_cepstra": 7, "sdc": True}))([wave])[0][0]
    np.testing.assert_allclose(raw, sdc, atol=5e-3)
    standardised = load("mfcc-sdc")([wave])[0][0]
    assert standardised.shape[1] == 56
    np.testing.assert_allclose(standardised, (sdc - sdc.mean(0)) / sdc.std(0), atol=5e-3)


@pytest.mark.parametrize("name", ["mfcc", "mfcc-sdc"])
def test_short_and_silent_clips_give_zeros(name):
    waves = [torch.zeros(0), torch.ones(7), torch.zeros(16_000), torch.full((900,), 0.25)]
    assert all(clip.abs().max() < 1e-2 for clip in load(name)(waves))
    assert [finding for finding in check(name) if not finding.passed] == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"normalise": "variance"}, "mean-variance"),
        ({"num_ceps": 20}, "Did you mean: num_cepstra"),
        ({"num_cepstra": 30}, "30 cepstra from 23 filters"),
        ({"num_cepstra": "many"}, "whole numbers"),
    ],
)
def test_wrong_options_are_named(options, message, tmp_path):
    with pytest.raises(UserError, match=message):
        load(mfcc_card(tmp_path, options))
