"""RTTM, the diarisation error, and whether a clip has a voice."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from helpers import DEMO, SHARED_CORPORA, needs_shared
from pyannote.core import Annotation, Segment, Timeline
from pyannote.metrics.diarization import DiarizationErrorRate
from pyannote.metrics.identification import IdentificationErrorRate

from lidbench import UserError
from lidbench.tasks import audio
from lidbench.tasks.manifest.reader import read_manifest
from lidbench.tasks.metrics.diarisation import diarisation_error, pooled
from lidbench.tasks.protocol.windows import holding
from lidbench.tasks.rttm import Recording, Turn, read_rttm, recording_names, write_rttm
from lidbench.tasks.vocals.presence import have_voices


def random_turns(random, names):
    """Those of different languages overlap."""
    times = np.sort(random.uniform(0, 60, (len(names), 6))).reshape(len(names), 3, 2)
    return [Turn(*span, name) for name, spans in zip(names, times, strict=True) for span in spans]


def annotation(turns):
    made = Annotation()
    for track, (start, end, language) in enumerate(turns):
        made[Segment(start, end), track] = language
    return made


def test_the_errors_are_pyannotes():
    random, ours = np.random.default_rng(0), []
    theirs = {"der": DiarizationErrorRate(), "language_error": IdentificationErrorRate()}
    for names in ["ab", "abc", "cd", "a", ""] * 3:
        truth, found = random_turns(random, "abc"), random_turns(random, names)
        ours.append(diarisation_error(truth, found))
        for name, metric in theirs.items():
            expected = metric(annotation(truth), annotation(found), uem=Timeline([Segment(0, 60)]))
            assert ours[-1][name] == pytest.approx(expected)
    assert all(pooled(ours)[name] == pytest.approx(abs(metric)) for name, metric in theirs.items())


def test_rttm_is_read_as_people_write_it():
    write_rttm(path := Path("a.rttm"), {Recording("talk", "2"): [Turn(0.5, 2, "Swiss German")]})
    assert read_rttm(path) == {("talk", n): [Turn(0.5, 2, "Swiss_German")] for n in (None, "2")}
    lines = ";; a note\r\n\r\nSPEAKER talk 1 0 9 <NA> <NA> anna\r\n"
    lines += "language\ttalk\t1\t0,5\t1,5\t<NA>\t<NA>\tL1\r\n"
    path.write_text(lines, encoding="utf-8-sig")
    assert read_rttm(path)["talk", None] == [Turn(0.5, 2, "L1")]
    for line in ("my talk 1 0 9 <NA> <NA> de", "talk 1 0 -9 <NA> <NA> de", "talk 1 0 9 de"):
        path.write_text(f"\nSPEAKER {line}")
        with pytest.raises(UserError, match="line 2 is no turn"):
            read_rttm(path)


def test_recordings_that_share_a_stem_keep_different_names():
    paths = ["/x/a b.wav", "/x/c.wav#channel=1", "/x/1/a.wav", "/x/2/a.wav", "/x/2/a.mp3"]
    names, channels = zip(*recording_names(paths).values(), strict=True)
    assert names == ("a_b", "c", "1/a.wav", "2/a.wav", "2/a.mp3") and channels[:2] == (None, "2")


@pytest.mark.parametrize("kind", ["silence", "noise", "hum", "chords"])
def test_sounds_without_a_voice_have_none(kind):
    sounds = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "prediction.py"))
    waves = [sounds["sound"](sounds[kind], seed) for seed in range(1000, 1020)]
    assert have_voices(holding(waves)).mean() <= 0.05


def test_speech_has_a_voice_however_faint_or_late():
    waves = [audio.read(path) for path in sorted((DEMO / "audio").iterdir())[::8]]
    hiss = np.random.default_rng(0).normal(0, 0.01, 70 * 16_000).astype(np.float32)
    assert have_voices(holding([*waves, *(wave / 300 for wave in waves)])).all()
    assert have_voices(holding([hiss, np.append(hiss, waves[0]), hiss])).tolist() == [0, 1, 0]


@needs_shared
def test_songs_have_a_voice():
    songs = read_manifest(SHARED_CORPORA / "singing" / "manifest.csv").clips["path"][::3]
    assert have_voices(holding([audio.read(path, 0, 40 * 16_000) for path in songs])).all()
