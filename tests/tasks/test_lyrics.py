import jiwer
import mir_eval
import numpy as np
import pytest

from lidbench import UserError
from lidbench.tasks.lyrics.songs import read_onsets
from lidbench.tasks.lyrics.text import parse_lyrics, read_lyrics
from lidbench.tasks.lyrics.words import plain
from lidbench.tasks.metrics.lyrics import onset_scores, transcript_scores


def lines(text):
    words = parse_lyrics(text)
    return [" ".join(w.text for w in words if w.line == n) for n in sorted({w.line for w in words})]


@pytest.mark.parametrize(
    ("pasted", "sung"),
    [
        ("[Chorus]\r\n\r\nHello,  world!\r\n", ["Hello, world!"]),
        (
            "Verse 1:\none\n(Chorus x2)\ntwo\nPRE-CHORUS:\n# Title\nsolo",
            ["one", "two", "two", "solo"],
        ),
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
        (b"[Script Info]\nTitle: one", "subtitle"),
        (b"#TITLE:One\n#BPM:300\n: 0 4 5 one", "karaoke"),
        (b"word,start,end\none,1,2", "word timings"),
        (b"one\ntwo\n\n(x2)\n\nthree", r"line 4: '\(x2\)' may repeat"),
        (b"one\n\nx2", "line 3: 'x2' may repeat"),
        (b"one\ntwo\n(x2)", r"lyrics.txt line 3: '\(x2\)' may repeat one line or"),
        (
            b"[0:01]sea\n[0:02]mer\n[0:02]sky\n[0:03]ciel\n[0:03]sun\n[0:04]soleil\n[0:04]a\n[0:05]b",
            "line 2 and",
        ),
        pytest.param(b"[x99]\n" + b"la " * 2000 + b"(x99)", "over 50,000 lines", id="endless"),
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


@pytest.mark.parametrize(
    ("lrc", "sung"),
    [
        ("[00:01.00]a\n[00:02.00][00:04.00]b\n[00:03.00]c", "a/b/c/b"),
        ("[offset:-500]\n[10:00]c\n[9:59.5]b\n[00:00:50]a\n[01:00:00.00]d", "a/b/c/d"),
        ("[00:09.00] [00:01.00]a\nb\n\n[00:05.00]c\n[00:07.00]", "a/b/c/a/b"),
        ("[00:01.00]<00:01.00>car<00:01.20>ry <00:01.50>me<00:02.00>", "carry me"),
        ("[00:01.00]<00:01.00>carry<00:01.50>me", "carry me"),
        ("[00:01.00][00:01.10]car[00:01.20]ry [00:01.50]me[00:02.00]", "carry me"),
        ("[00:00.00]a\n[00:00.00]b\n[00:00.00]a\n[00:00.00]c", "a/b/a/c"),
        (
            "[00:01]a (x2)\n[00:02]♪\n[00:03](Instrumental break)\n[00:04][Chorus]\n[00:05]b",
            "a/a/b",
        ),
        ("[00:01]-- instrumental --\n[00:02]（间奏）\n[00:03](oh, music)", "(oh, music)"),
        (
            "[00:00]作词 : 李\n[00:00]作曲 : 王\n[00:00]混音：张\n[00:00]歌\n[00:09]Lyrics by me",
            "歌",
        ),
        ("[ti:Tide]\n[ar:Ann]\n[00:00]Tide - Ann\n[00:01]Composed by Bo\n[00:02]Tide", "Tide"),
        ("[00:01]the sea\n[00:01]大海\n[00:02]oh\n[00:03]ah", "the sea/oh/ah"),
        ("[00:01]sea\n[00:02]sky\n[00:01]mer\n[00:02]ciel", "sea/sky"),
        ("[00:01]a\n[00:02]b\n[00:02](c)\n[00:03]d\n[00:04]e", "a/b/(c)/d/e"),
        ("[00:01]바다\n[00:01](oh)\n[00:02]하늘\n[00:02](별)\n[00:03]해", "바다/(oh)/하늘/(별)/해"),
        ("[00:01]M: a\n[00:01]F: b\n[00:02]M: c\n[00:02]F: d\n[00:03]合：歌", "a/b/c/d/歌"),
        ("[ar:Ann & Bo]\n[00:01]Ann: a\n[00:02]Listen: b", "a/Listen: b"),
    ],
)
def test_lrc_gives_what_is_sung_in_time_order(lrc, sung):
    assert lines(lrc) == sung.split("/")


@pytest.mark.parametrize(
    ("typed", "sung"),
    [
        ("[Chorus]\na\nb\n\n[Verse]\nc\n\n[Chorus]\n\nd\n\n(Repeat chorus)", "a/b/c/a/b/d/a/b"),
        ("Chorus:\na\nVerse 2:\nb\n[Chorus x2]", "a/b/a/a"),
        ("[Chorus]\na\n\n[Chorus]\n\na\n[Verse]\n[Verse]\nb", "a/a/b"),
        ("[Chorus] (2x)\na\nb\n\n[Bridge x2]\nc\nc", "a/b/a/b/c/c"),
        ("(x2)\na\nb\n\nc\nx3", "a/b/a/b/c/c/c"),
        ("la (x3) hey\ngo (bis)\n歌（×2）", "la/la/la/hey/go/go/歌/歌"),
        ("Ann: a\nBo: b\nBoth: c", "a/b/c"),
        ("Ann: a\nb\nBoth: c\nAnn: d\nListen: e", "a/b/c/d/Listen: e"),
        ("男：歌\n女：他说：海\n他说：天\n他说：天", "歌/他 说： 海/他 说： 天/他 说： 天"),
        ("Chorus: a\nb\n[Verse] c\n[Chorus]", "a/b/c/a/b"),
        ("Music by Ann de Vries and Bo\na", "a"),
        ("[Pre-Chorus]\na\n\n[Chorus]\nb\n\n[Prechorus]\n\n[Chorus]", "a/b/a/b"),
        ("[Verse 1]\na\n\n[Bridge]\nb\n\n[Repeat Verse 1]\n[Bridge]\n[Verse 2]", "a/b/a/b"),
        ("[Chorus 1]\na\n\n[Verse]\nb\n\n[Chorus]\n\n[Final Chorus]", "a/b/a/a"),
        ("Chorus:\na\n\nb\n\n[Chorus 2 times]", "a/b/a/a"),
        ("Chorus:\na\n\nb\n\nRepeat chorus twice\nc\nRepeat the chorus", "a/b/a/a/c/a"),
        ("[Verse]\n\na\n\n[Chorus]\n\nb\n\n[Verse]\n\nc\n\n[Chorus]\n", "a/b/c/b"),
        ("[Chorus]\n\na\n\n[Verse]\n\nb\n\n[Chorus x2]\n\nc", "a/b/c/c"),
        ("[Chorus]\na\n\nb\n(Repeat chorus)\nc\n\n[Chorus]", "a/b/a/c/a"),
        ("[Chorus]\na\n\nb\n(Repeat chorus)\na", "a/b/a"),
        ("[Chorus]\nla la\nme\n\nb\n\n[Chorus]\n\nOh la la\nme", "la la/me/b/Oh la la/me"),
        ("[Chorus]\n[Ann]\na\n\n[Verse]\nb\n\n[Chorus]", "a/b/a"),
        ("[Instrumental]\na\n\n[Intro]\n\nb\n\n[Instrumental]\n\n[Intro]", "a/b"),
        ("[Chorus x2: Ann]\na\nb\n[Verse: TWICE]\nc\n[Bridge] X2\nd", "a/b/a/b/c/d/d"),
        ("a\nhold me (Repeat)\nb [repeat twice]", "a/hold me/hold me/b/b"),
        ("1. a\nb\n\nRefrain:\nc\n\n2.\nd\n\nRefrain\n\n4) e", "a/b/c/d/c/e"),
        ("1. a\n2. b", "1. a/2. b"),
        ("Verse One\na\n\nVERSE II\nb\n\n3rd verse\nc", "a/b/c"),
        ("[Am]walk on [G]to[C]day", "walk on today"),
        (
            "0:01 --> 0:02\n<i>(upbeat music)</i>\n(crowd cheering)\n(feel the music)",
            "(feel the music)",
        ),
        ("Written by: Ann\na\nWritten by Time\nb\nMusic: Bo", "a/Written by Time/b"),
    ],
)
def test_repeats_are_written_out_and_labels_dropped(typed, sung):
    assert lines(typed) == sung.split("/")


@pytest.mark.parametrize(
    "line",
    [
        *("Music by the river", "Words", "The end", "(solo tú)", "(hold on)", "Question: why"),
        *(
            "It's 3:15 again",
            "Bridge over water",
            "All I want: you",
            "Solo",
            "4 x 4",
            "Chorus girl",
        ),
        *("my BMW X5", "riding in the X6", "X5", "I told you (twice)", "Solo vi", "(sweet music)"),
        *("Written by God in the stars", "WRITTEN BY GOD IN THE STARS", "21. Mai", "1.5 times"),
    ],
)
def test_sung_words_that_look_like_labels_stay(line):
    assert lines(f"{line}\nla\n{line}") == [line, "la", line]


@pytest.mark.parametrize(
    "subtitles",
    [
        "2\n00:00:05,000 --> 00:00:06,000\n99\n\n1\n00:00:01,000 --> 00:00:02,000\n"
        "{\\an8}<i>♪ carry me</i>\nhome ♪\n带我回家\n3\n00:00:07,000 --> 00:00:08,000\n[Music]\n",
        "1\n\n00:00:01,000 --> 00:00:02,000\n\ncarry me\n\nhome\n\n99\n\n2\n\n0:3 --> 0:4\n",
        "WEBVTT\nKind: captions\n\nNOTE by Ann\n\nfirst\n00:01.000 --> 00:02.000 align:start\n"
        "<v Ann>carry me\n<c.red>home</c>\n\n00:05.000 --> 00:06.000\n99",
        "WEBVTT\n\n00:01.000 --> 00:02.000\n \ncarry<00:01.500><c> me</c>\n\n00:02.000 --> "
        "00:03.000\ncarry me\nhome\n\n00:03.000 --> 00:04.000\nhome\n99",
    ],
)
def test_subtitles_give_their_cues_in_time_order(subtitles):
    assert lines(subtitles) == ["carry me", "home", "99"]


def test_what_is_left_out_is_said(tmp_path):
    said, path = [], tmp_path / "a.lrc"
    path.write_text(
        "[by:Bo]\n[00:00]Lyrics by Ann\n[00:01]F: sea\n[00:01]海\n[00:02](Solo)", "utf-8"
    )
    assert read_lyrics(path, said.append) == [("sea", 1)]
    assert said == [
        "Left out of a.lrc, text in brackets: '[by:Bo]'.",
        "Left out of a.lrc, headings: '(Solo)'.",
        "Left out of a.lrc, credits: 'Lyrics by Ann'.",
        "Left out of a.lrc, singers' names: 'F:'.",
        "Left out of a.lrc, translations and copies on a line's time: '海'.",
    ]


def said_of(text, folder):
    said, path = [], folder / "a.txt"
    path.write_text(text, "utf-8")
    read_lyrics(path, said.append)
    return [sentence for sentence in said if not sentence.startswith("Left out")]


def test_each_repeat_is_said_and_so_is_one_that_names_nothing(tmp_path):
    assert said_of("[Hook]\na x2\n\n(x3)\nb\n\n[Hook]\n[Repeat Verse 1]", tmp_path) == [
        "Repeated in a.txt: 'line 2: a x2', 'line 4: (x3)', 'line 7: [Hook]'.",
        "Found nothing to repeat in a.txt: 'line 8: [Repeat Verse 1]'.",
    ]


def test_subtitles_that_mostly_have_two_lines_may_hold_a_translation(tmp_path):
    cues = "0:01 --> 0:02\nsea\n{}\n\n0:03 --> 0:04\nsky\n{}\n\n0:05 --> 0:06\noh"
    assert said_of(cues.format("mer", "ciel"), tmp_path) == [
        "Most cues of a.txt have a second line, taken as sung. "
        "Delete any that is a translation: 'mer', 'ciel'."
    ]
    assert said_of(cues.format("mer", ""), tmp_path) == []
    assert said_of(cues.format("海", "天"), tmp_path) == []
