import jiwer
import mir_eval
import numpy as np
import pytest

from lidbench import UserError
from lidbench.tasks.lyrics.songs import read_onsets
from lidbench.tasks.lyrics.text import parse_lyrics, plain, read_lyrics
from lidbench.tasks.metrics.lyrics import onset_scores, transcript_scores


def lines(text):
    words = parse_lyrics(text)
    return [" ".join(w.text for w in words if w.line == n) for n in sorted({w.line for w in words})]


@pytest.mark.parametrize(
    ("pasted", "sung"),
    [
        ("[Chorus]\r\n\r\nHello,  world!\r\n", ["Hello, world!"]),
        ("Verse 1:\none\n(Chorus x2)\ntwo\nPRE-CHORUS:\n# Title\nsolo", ["one", "two", "solo"]),
        ("[ar:Me]\n[00:01.50]<00:01.50>one <00:02.00>two", ["one two"]),
        ("go (oh) - go ♪ ... & 99", ["go (oh) go & 99"]),
        ("go on (x2)\nstop [2x]\nmax2", ["go on", "go on", "stop", "stop", "max2"]),
        ("\x1b[32m<i>don&#39;t</i><br>st\u00adop\u00a0me\u0301", ["don't", "stop mé"]),
        ("「今日」はshow、きょう", ["「今 日」 は show、 きょ う"]),
    ],
)
def test_pasted_lyrics_keep_what_is_sung(pasted, sung):
    assert lines(pasted) == sung


def test_plain_text_keeps_marks_and_inner_apostrophes():
    assert plain("‘Don’t’ STOP—now, हिंदी ❤️") == "don't stop now हिंदी"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"[Intro]\n...\n", "no words"),
        ("caf\u00e9".encode("cp1252"), "UTF-8"),
        ("one".encode("utf-16-le"), "UTF-8"),
        (b"{\\rtf1 one}", "plain"),
        (b"1\n00:00:01,000 --> 00:00:02,000\none", "subtitle"),
    ],
)
def test_other_files_are_named_for_what_they_are(tmp_path, content, cause):
    (tmp_path / "lyrics.txt").write_bytes(content)
    with pytest.raises(UserError, match=cause):
        read_lyrics(tmp_path / "lyrics.txt")


def test_timings_must_follow_the_lyrics(tmp_path):
    path, lyrics = tmp_path / "words.csv", parse_lyrics("One, 你好\ntwo")
    path.write_text("My song\nWord;Start\none;1,5\n-;2\n你好;3\nTwo;4\n", "utf-8-sig")
    assert read_onsets(path, lyrics) == ([0, 1, 3], [1.5, 3, 4])
    for rows, cause in [("one,1\nsix,2", "line 3 has 'six'"), ("one,1", "1 of 4"), ("one,", "83")]:
        path.write_text(f"word,start\n{rows}")
        with pytest.raises(UserError, match=cause):
            read_onsets(path, lyrics)


@pytest.mark.parametrize("seed", range(5))
def test_onset_scores_match_mir_eval(seed):
    random = np.random.default_rng(seed)
    reference = np.sort(random.uniform(5, 60, 40))
    estimate = np.sort(reference + random.normal(0, 0.4, 40))
    theirs = mir_eval.alignment.evaluate(reference, estimate)
    assert onset_scores(reference, estimate) == pytest.approx(
        {"mean_error": theirs["aae"], "median_error": theirs["mae"], "within_300ms": theirs["pc"]}
    )


def test_transcript_scores_pool_as_jiwer_does():
    assert transcript_scores("The cat, sat!", "the bat") == pytest.approx(
        {"wer": 2 / 3, "wer_weight": 3, "cer": 5 / 11, "cer_weight": 11}
    )
    said, heard = ["a long line of words", "two more"], ["a lung line words too", ""]
    scores = list(map(transcript_scores, said, heard))
    for name, theirs in (("wer", jiwer.wer), ("cer", jiwer.cer)):
        ours = np.average([s[name] for s in scores], weights=[s[f"{name}_weight"] for s in scores])
        assert ours == pytest.approx(theirs(said, heard))


@pytest.mark.parametrize(
    ("typed", "sung"),
    [
        ("rock&regret &amp; me&not", "rock&regret & me&not"),
        ("I drive a 4 x 4", "I drive a 4 x 4"),
        ('<span class="x">hello</span>', "hello"),
        ("<i>Chorus:</i>\n[00:01.00]Chorus:\nla", "la"),
    ],
)
def test_what_only_looks_like_markup_is_sung_and_wrapped_headings_are_not(typed, sung):
    assert " ".join(word.text for word in parse_lyrics(typed)) == sung
