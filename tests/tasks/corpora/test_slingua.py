import io
import json
import shutil
import sys
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
import soundfile
from helpers import SHARED_CORPORA, needs_shared, tone

from lidbench import UserError
from lidbench.tasks import audio
from lidbench.tasks.corpora import open_corpus, prepare, slingua_download
from lidbench.tasks.manifest import labels

DASH, PLAIN, GONE, MIXED = "-a_16k_bcde", "abcdefg_16k", "gonegonegon", "_mixed-song"


@pytest.fixture
def lists(put):
    put("train_videoid.txt", f"{DASH}\ten\n{PLAIN}\tzh\n{GONE}\tde\n")
    put("eval_videoid.txt", f"{MIXED}\tko\nunlabelled1\tja\ngoneeval123\tja\n")
    put("labels.txt", f"{MIXED}_16k_0 ko\n{MIXED}_16k_2 en\ngoneeval123_16k_0 ja\n")


@pytest.fixture
def songs(lists, put):
    put(f"data/train/en/{DASH}_16k.wav")
    put(f"data/train/zh/{PLAIN}_16k.wav")


def events(windows):
    aed = [{"pred": [p, 1 - p, 0], "timestamp": [start, end]} for start, end, p in windows]
    return {"lid": "en", "aed": aed}


def vocals(corpus):
    return dict(corpus.clips.select("id", "vocals").iter_rows())


def test_whole_and_cut_evaluation_files_give_the_same_clips(songs, put, source):
    whole = put(f"data/eval/ko/{MIXED}_16k.wav", seconds=155)
    before = open_corpus(str(source))
    samples = audio.read(whole)
    for number, language in ((0, "ko"), (2, "en")):
        segment = samples[number * 960_000 : (number + 1) * 960_000]
        soundfile.write(put(f"data/eval/{language}/{MIXED}_16k_{number}.wav"), segment, 16_000)
    whole.unlink()
    after = open_corpus(str(source))

    for corpus in (before, after):
        assert (corpus.name, corpus.official) == ("slingua", True)
        assert corpus.clips.select("id", "language", "split", "speaker").rows() == [
            (DASH, "eng", "train", DASH),
            (PLAIN, "zho", "train", PLAIN),
            (f"{MIXED}_16k_0", "kor", "test", MIXED),
            (f"{MIXED}_16k_2", "eng", "test", MIXED),
        ]
        assert corpus.excluded == {
            "training videos not on disk": 1,
            "evaluation videos with no labelled segment": 1,
            "evaluation videos not on disk": 1,
            "evaluation segments not on disk": 1,
        }
    assert before.clips.select("start", "end").rows()[2:] == [(0, 60), (120, 155)]
    assert after.clips["start"].is_null().all()


def test_a_tail_of_30_seconds_is_not_a_segment(songs, put, source):
    put(f"data/eval/ko/{MIXED}_16k.wav", seconds=150, rate=1000)
    corpus = open_corpus(str(source))
    assert f"{MIXED}_16k_2" not in corpus.clips["id"]
    assert corpus.excluded["evaluation segments past the end of their video"] == 1


def test_vocals_are_merged_empty_or_unknown_and_survive_preparing(songs, put, source, tmp_path):
    put(f"data/train/de/{GONE}_16k.wav")
    sung = events([(9, 12, 0.6), (0, 3, 0.9), (3, 6, 0.5), (6, 9, 0.49)])
    put("train_metadata.json", "\ufeff" + json.dumps({f"{DASH}_16k": sung, PLAIN: events([])}))
    expected = {DASH: [[0, 6], [9, 12]], PLAIN: [], GONE: None}
    assert vocals(open_corpus(str(source))) == expected
    assert vocals(open_corpus(str(prepare("slingua", str(source), tmp_path / "a")))) == expected
    strict = prepare("slingua", str(source), tmp_path / "b", vocal_threshold=0.8)
    assert vocals(open_corpus(str(strict)))[DASH] == [[0, 3]]

    put("train_metadata.json", json.dumps({DASH: events([(1, 2, 1)])}))
    assert vocals(open_corpus(str(source)))[DASH] == [[1, 2]]


def test_merged_spans_cover_exactly_the_sung_windows(songs, put, source):
    rng = np.random.default_rng(0)
    windows = [(int(start), int(start) + 3, rng.random()) for start in rng.permutation(300)]
    put("train_metadata.json", json.dumps({DASH: events(windows)}))
    spans = vocals(open_corpus(str(source), vocal_threshold=0.8))[DASH]
    covered = [second for start, end in spans for second in range(int(start), int(end))]
    assert covered == sorted({s for a, b, p in windows if p >= 0.8 for s in range(a, b)})
    assert (np.diff(np.ravel(spans)) > 0).all()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not Slingua's event metadata"),
        ("<html>Google Drive</html>", "not Slingua's event metadata"),
        ('{"x": {"aed": [{"pred": [1]}]}}', "at 'x'"),
        (json.dumps({f"{MIXED}_16k_0": events([])}), "training metadata"),
    ],
)
def test_wrong_metadata_is_named(songs, put, source, text, message):
    put("train_metadata.json", text)
    with pytest.raises(UserError, match=message):
        open_corpus(str(source))


def test_resaved_lists_read_the_same_and_mangled_ids_are_refused(songs, put, source):
    clean = open_corpus(str(source)).clips.drop("origin")
    put("train_videoid.txt", f'\ufeff"{DASH}";"EN"\r\n;\r\n\r\n{PLAIN}, zh \r\n')
    assert open_corpus(str(source)).clips.drop("origin").equals(clean)
    put("train_videoid.txt", f"{PLAIN}\tzh\n#NAME?\ten\n")
    with pytest.raises(UserError, match=r"train_videoid.txt line 2: #NAME\?"):
        open_corpus(str(source))


@needs_shared
def test_the_real_lists(source, put):
    shutil.copytree(SHARED_CORPORA / "formats/slingua", source, dirs_exist_ok=True)
    source.chmod(0o755)
    train, videos, segments = (
        dict(line.split() for line in (source / name).read_text().splitlines())
        for name in ("train_videoid.txt", "eval_videoid.txt", "labels.txt")
    )
    for video, language in train.items():
        put(f"data/train/{language}/{video}_16k.wav", "")
    for segment in segments:  # as if eval_split.py had not moved the relabelled ones
        put(f"data/eval/{videos[segment[:11]]}/{segment}.wav", "")

    clips = open_corpus(str(source)).clips
    expected = {name: labels.standard(code) for name, code in (train | segments).items()}
    assert dict(clips.select("id", "language").iter_rows()) == expected
    assert set(clips["speaker"]) <= train.keys() | videos.keys()
    assert clips["id"].str.starts_with("-").any()
    original = pl.col("speaker").replace({v: labels.standard(c) for v, c in videos.items()})
    relabelled = clips.filter(pl.col("split") == "test", pl.col("language") != original)
    assert (len(relabelled), relabelled["speaker"].n_unique()) == (135, 43)


@pytest.fixture
def javascript(tmp_path, monkeypatch):
    """Stands in for the extras of yt-dlp, and gives the file of a Deno that only has a version."""
    pytest.importorskip("yt_dlp")
    (tmp_path / "bin").mkdir()
    (deno := tmp_path / "bin" / "deno").write_text("#!/bin/sh\necho deno 99.0.0\n")
    deno.chmod(0o755)
    monkeypatch.setattr("yt_dlp.utils._jsruntime._find_exe", lambda name: str(deno.with_name(name)))
    found = slingua_download.find_spec
    monkeypatch.setattr(slingua_download, "find_spec", lambda n: found(n.removesuffix("_ejs")))
    return deno


@pytest.fixture
def waits(monkeypatch):
    """The seconds that the download would have slept, on a clock that only sleeping moves."""
    slept = []
    clock = SimpleNamespace(sleep=slept.append, monotonic=lambda: sum(slept))
    monkeypatch.setattr(slingua_download, "time", clock)
    return slept


@pytest.fixture
def videos(server, monkeypatch, javascript, waits):
    monkeypatch.setattr(slingua_download, "VIDEO_URL", server.url + "/{}.ogg")

    def serve(video, seconds=1):
        file = io.BytesIO()
        soundfile.write(file, np.stack([tone(300, seconds, 8000)] * 2, 1), 8000, format="OGG")
        server.files[f"/{video}.ogg"] = file.getvalue()

    return serve


def test_download_fills_the_gaps_and_resumes(lists, put, source, tmp_path, server, videos):
    put(f"data/train/zh/{PLAIN}_16k.wav")
    before = sorted(source.rglob("*"))
    videos(DASH)
    videos(MIXED, seconds=40)
    out = tmp_path / "out"
    corpus = open_corpus(str(prepare("slingua", str(source), out, download=True)))
    assert corpus.clips["id"].to_list() == [DASH, PLAIN, f"{MIXED}_16k_0"]
    assert corpus.excluded["training videos not on disk"] == 1
    wave, rate = soundfile.read(corpus.clips["path"][0])
    assert (wave.shape, rate) == ((16_000,), 16_000)
    assert 20 * np.log10(np.abs(wave).max()) == pytest.approx(-5, abs=0.01)
    assert "404" in json.loads((out / "files/slingua/failures.json").read_text())[GONE]

    server.requests.clear()
    videos(GONE)
    assert GONE in open_corpus(str(prepare("slingua", str(source), out, True))).clips["id"]
    assert set(server.requests) == {f"/{GONE}.ogg", "/goneeval123.ogg"}
    assert sorted(source.rglob("*")) == before


def test_download_stops_when_everything_fails(lists, source, tmp_path, videos, monkeypatch):
    monkeypatch.setattr(slingua_download, "_MAX_FAILURES_IN_A_ROW", 2)
    with pytest.raises(UserError, match=r"2 videos in a row failed.*404"):
        prepare("slingua", str(source), tmp_path / "out", download=True)


def test_downloads_keep_a_guest_pace_and_show_warnings_once(
    lists, source, tmp_path, videos, waits, monkeypatch, capsys
):
    from yt_dlp import YoutubeDL

    def warn_and_extract(self, url):
        self.report_warning("Some formats are missing")
        return extract(self, url)

    extract = YoutubeDL.extract_info
    monkeypatch.setattr(YoutubeDL, "extract_info", warn_and_extract)
    videos(DASH)
    slingua_download.download_missing(source, tmp_path / "files")
    assert waits == [0, 12, 12, 12, 12]
    assert capsys.readouterr().err.count("yt-dlp: Some formats are missing") == 1


@pytest.mark.parametrize("lack", ["runtime", "new runtime", "extra"])
def test_what_youtube_needs_is_asked_for_before_any_download(
    lists, source, tmp_path, server, videos, javascript, monkeypatch, lack
):
    if lack == "extra":
        monkeypatch.setattr(slingua_download, "find_spec", {"yt_dlp": True}.get)
    else:
        javascript.write_text("#!/bin/sh\n" + "echo deno 1.0.0" * (lack == "new runtime"))
    with pytest.raises(UserError, match=rf"needs .*{lack.split()[-1]}.*yt-dlp\[default,deno\]"):
        slingua_download.download_missing(source, tmp_path / "files")
    assert server.requests == []


def test_no_audio_and_no_yt_dlp_give_the_next_step(lists, source, tmp_path, monkeypatch):
    with pytest.raises(UserError, match="--download"):
        open_corpus(str(source))
    monkeypatch.setitem(sys.modules, "yt_dlp", None)
    with pytest.raises(UserError, match=r"pip install .yt-dlp\[default,deno\]"):
        prepare("slingua", str(source), tmp_path / "out", download=True)


@pytest.mark.parametrize(("metadata", "expected"), [(None, None), ({DASH: events([])}, [])])
def test_preparing_with_no_vocals_at_all(songs, put, source, tmp_path, metadata, expected):
    if metadata:
        put("train_metadata.json", json.dumps(metadata))
    clips = open_corpus(str(prepare("slingua", str(source), tmp_path / "out"))).clips
    assert clips.row(0, named=True).get("vocals") == expected
