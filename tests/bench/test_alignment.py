import csv
import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from helpers import (
    DEMO,
    SHARED_CORPORA,
    fetch_or_skip,
    needs_shared,
    tone,
    toy_rows,
    write_audio,
    write_rows,
)
from praatio import textgrid
from tiny_models import save_recogniser

from lidbench import UserError
from lidbench.bench import align, fuse, predict, run, sweep
from lidbench.bench.alignment import formats, separation
from lidbench.bench.alignment.acoustic import AcousticModel, Clip, windows
from lidbench.bench.cli import main
from lidbench.bench.systems.heard import heard_songs
from lidbench.leaderboard.record.storage import read_scores
from lidbench.leaderboard.site.build import build_site
from lidbench.tasks import audio
from lidbench.tasks.audio.index import index_audio
from lidbench.tasks.lyrics.text import read_lyrics
from lidbench.tasks.manifest.reader import read_manifest

SHORT = {"epochs": 1, "batches_per_epoch": 2, "accumulate": 2, "batch_size": 2}
LYRICS = '[Verse]\n"Abba" =ba, 中\n\nbab 7 aa\n'


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recogniser")
    save_recogniser(folder)
    return f"hf:{folder}"


@pytest.fixture
def song(tmp_path):
    (tmp_path / "song.txt").write_text(LYRICS, "utf-8")
    return write_audio(tmp_path / "song.wav", tone(300, 12)), tmp_path / "song.txt"


@pytest.fixture
def songs(tmp_path, song):
    timings = [{"word": w.text, "start": n} for n, w in enumerate(read_lyrics(song[1]))]
    write_rows(tmp_path / "words.csv", timings)
    rows = [
        {"path": write_audio(tmp_path / f"{n}.wav", tone(300, 6, seed=n)), "language": "eng"}
        | {"lyrics": "song.txt", "words": "words.csv" if n else ""}
        for n in range(4)
    ]
    return write_rows(tmp_path / "songs.csv", rows)


def test_every_format_holds_the_same_times(tiny, song, capsys):
    outputs = [f"--out=out/a.{suffix}" for suffix in ("json", "csv", "lrc", "TextGrid")]
    with pytest.raises(SystemExit, match="0"):
        main(
            [
                "align",
                *map(str, song),
                f"upstream={tiny}",
                *outputs,
                "--segments=o/m.csv",
                "language=en",
                "--json",
            ]
        )
    words = json.loads(capsys.readouterr().out)
    assert [w["word"] for w in words] == ['"Abba"', "=ba,", "中", "bab", "7", "aa"]
    assert json.loads(Path("out/a.json").read_bytes()) == words
    times = [(w["start"], w["end"]) for w in words]
    assert (np.diff([0, *np.ravel(times), 12]) >= 0).all()
    table = pl.read_csv("out/a.csv")
    assert table.select("start", "end").rows() == times
    assert table["word"][1] == "'=ba,"
    grid = textgrid.openTextgrid("out/a.TextGrid", False, reportingMode="error")
    assert [tuple(e) for e in grid.getTier("words").entries] == [
        (w["start"], w["end"], w["word"]) for w in words
    ]
    second_line = Path("out/a.lrc").read_text("utf-8").splitlines()[1]
    assert second_line.startswith(f"[00:{times[3][0]:05.2f}]<00:{times[3][0]:05.2f}>bab ")
    assert [w.text for w in read_lyrics(Path("out/a.lrc"))] == [w["word"] for w in words]
    clips = read_manifest(Path("o/m.csv")).clips
    assert clips.select("start", "end", "text").row(1) == (times[3][0], times[5][1], "bab 7 aa")
    assert Path(clips["path"][0]).samefile(song[0])


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"out": "a.srt"}, "names no format"),
        ({"out": "a.csv", "segments": "a.csv"}, "named twice"),
        ({"upstream": "fbank"}, "no CTC checkpoint"),
        ({"language": "not one"}, "Unknown language"),
        ({"langauge": "fr"}, "Did you mean: language"),
    ],
)
def test_mistakes_are_named(song, keys, cause):
    with pytest.raises(UserError, match=cause):
        align(*song, **keys)


@pytest.mark.parametrize(
    ("seconds", "gain", "message"),
    [(0.001, 1, "cannot be sung"), (0.2, 1, "cannot be sung"), (3, 0, "silent")],
)
def test_a_short_or_silent_recording_is_refused(tiny, song, seconds, gain, message):
    write_audio(song[0], gain * tone(300, seconds))
    with pytest.raises(UserError, match=message):
        align(*song, upstream=tiny)


def test_windows_keep_the_clock_of_a_recogniser_that_loses_frames(tmp_path):
    class Loudness:
        tokens, blank = ("<blank>", "A", "[eng]", " "), 0

        def __call__(self, waves):
            loud = waves[0].unfold(0, 2000, 640)[:, 0] > 0.5
            return [torch.nn.functional.one_hot(loud.long(), 4).log()]

    wave = np.zeros(round(30.02 * 16_000))
    wave[16_000 * 25 : 16_000 * 26] = 0.9
    model, clip = AcousticModel(Loudness()), Clip(write_audio(tmp_path / "a.wav", wave), 0, 480_320)
    posteriors = np.concatenate([model.posteriors(window) for window in windows(clip)])
    assert (model.frames_per_second, model.alphabet, len(posteriors)) == (25, {"a"}, 750)
    assert np.flatnonzero(posteriors[:, 1]).tolist() == list(range(625, 650))
    assert model.transcribe(clip) == "a"


@needs_shared
def test_real_speech_is_aligned_and_other_words_are_refused(tmp_path):
    fetch_or_skip("wav2vec2-base-960h-logits")
    with (SHARED_CORPORA / "speech" / "manifest.csv").open(encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if row["language"] == "eng"]
    rows = [row for row in rows if 6 <= len(row["text"].split()) <= 9]
    waves = [
        np.pad(audio.read(SHARED_CORPORA / "speech" / row["path"]), (8000, 0)) for row in rows[:5]
    ]
    speech = write_audio(tmp_path / "speech.wav", np.concatenate(waves))
    for name, own in (("own.txt", rows[:5]), ("other.txt", rows[5:10])):
        Path(name).write_text("\n".join(row["text"] for row in own), "utf-8")
    edges = np.cumsum([0, *map(len, waves)]) / 16_000
    for word in align(speech, "own.txt"):
        assert edges[word["line"] - 1] + 0.4 < word["start"] < edges[word["line"]]
    with pytest.raises(UserError, match="does not seem to be what is sung"):
        align(speech, "other.txt")


def test_both_tasks_reach_the_leaderboard(tiny, songs):
    keys = {"data": songs, "upstream": tiny}
    results = [
        run(task=f"lyrics-{task}", align={"segment": segment}, **keys)
        for task in ("alignment", "transcription")
        for segment in (True, False)
    ]
    first = results[0]
    assert first["data"]["excluded"] == {"songs without words": 1}
    assert [result["metrics"]["test"]["n"] for result in results] == [3, 3, 4, 4]
    starts = [[w["start"] for w in align(f"{n}.wav", "song.txt", upstream=tiny)] for n in (1, 2, 3)]
    errors = np.abs(np.array(starts) - np.arange(6))
    assert first["metrics"]["test"]["mean_error"] == pytest.approx(errors.mean())
    assert run(Path(first["run_dir"], "config.yaml"))["created"] == first["created"]

    site = build_site([Path("runs")], Path("site"))
    assert (site.skipped, len(site.rows)) == ([], 4)
    assert "align.segment=false" in site.page.read_text("utf-8")
    assert "DE2, segmented" in Path("site/published.html").read_text("utf-8")
    with pytest.raises(UserError, match="tells no languages apart"):
        predict(first["run_dir"], ["1.wav"])
    with pytest.raises(UserError):
        fuse(first["run_dir"])

    Path("words.csv").write_text(Path("words.csv").read_text("utf-8").replace("5", "5.5"), "utf-8")
    assert run(task="lyrics-alignment", **keys)["run_dir"] != first["run_dir"]


@pytest.mark.parametrize("task", ["lyrics-alignment", "lyrics-transcription"])
def test_a_task_names_the_songs_whose_lyrics_do_not_fit(tiny, songs, task, monkeypatch, capsys):
    gains = [1.0, 1.0, 1.0, 0.0]
    monkeypatch.setattr("lidbench.bench.alignment.aligner.order_gain", lambda *_: gains.pop())
    result = run(task=task, data=songs, upstream=tiny)
    scores = read_scores(Path(result["run_dir"]), "test")
    (unfit,) = scores.filter(fits=False)["id"]
    assert f"Check the lyrics of {unfit}." in " ".join(capsys.readouterr().err.split())


@pytest.mark.slow
def test_a_sweep_leaves_out_what_means_nothing(tiny, songs):
    keys = {"task": "lyrics-alignment", "data": songs, "upstream": [tiny, "fbank"]}
    assert sweep(dry_run=True, **keys)["estimated_seconds"] > 0
    outcome = sweep(**keys)
    assert (len(outcome["runs"]), len(outcome["left_out"]), outcome["failed"]) == (1, 1, [])
    with pytest.raises(UserError, match=r"align\.segment is not used"):
        run(data=songs, upstream="fbank", align={"segment": False})


@pytest.fixture
def demucs_file(tmp_path):
    from demucs.demucs import Demucs

    options = {"sources": ["other", "vocals"], "channels": 4, "depth": 2, "segment": 4}
    with torch.random.fork_rng():
        state = Demucs(**options).state_dict()
    torch.save({"klass": Demucs, "args": (), "kwargs": options, "state": state}, "small.th")
    return str(tmp_path / "small.th")


def test_separation_runs_a_demucs_model(tiny, song, demucs_file):
    write_audio(song[0], tone(300, 3))
    assert align(*song, upstream=tiny, separate=demucs_file) != align(*song, upstream=tiny)
    Path(demucs_file).write_text("no model")
    with pytest.raises(UserError, match="Cannot load the Demucs model"):
        align(*song, upstream=tiny, separate=demucs_file)


def test_separated_pieces_join_without_a_seam_or_shift(monkeypatch, demucs_file, tmp_path):
    monkeypatch.setattr(separation, "_PIECE_SECONDS", 3)
    monkeypatch.setattr(separation.Separator, "_separate", lambda _, mixture: mixture.mean(axis=0))
    time = np.arange(11 * 48_000) / 48_000
    chirp = 0.5 * np.sin(2 * np.pi * (100 + 40 * time) * time)
    path = write_audio(tmp_path / "stereo.flac", np.stack([chirp, chirp / 2], axis=1), 48_000)
    with separation.Separator(demucs_file, torch.device("cpu")).vocals(path) as stem:
        joined = audio.read(stem)
    assert joined[100:-100] == pytest.approx(audio.read(path)[100:-100], abs=2e-3)


def test_a_ctc_run_is_an_acoustic_model(songs, song):
    rows = [row | {"text": "ab ba"} for row in toy_rows(Path("speech"))]
    data = write_rows(Path("speech/manifest.csv"), rows)
    trained = run(task="ml-superb-asr-10min", data=data, upstream="fbank", train=SHORT)["run_dir"]
    starts = [word["start"] for word in align("1.wav", song[1], run=trained)]
    result = run(task="lyrics-alignment", data=songs, upstream="fbank", align={"run": trained})
    assert read_scores(Path(result["run_dir"]), "test")["onsets"][0].to_list() == starts
    assert build_site([Path("runs")], Path("site")).skipped == []


def test_a_textgrid_keeps_words_that_got_no_time():
    spans = {"one": (0, 1), "two": (1, 1), "three": (1, 2), "four": (2, 2)}
    words = [{"word": w, "start": a, "end": b, "line": 1} for w, (a, b) in spans.items()]
    assert 'text = "two three four"' in formats.writer_for(Path("a.TextGrid"))(words, 3)


def train_on_segments(tiny, trained, chosen):
    """A recogniser of the lines that `align` cuts from some songs, and tested on a further one."""
    tables = []
    for split, numbers in (("train", trained), ("dev", chosen), ("test", [9])):
        for n in numbers:
            song = write_audio(Path(f"{n}.wav"), tone(300, 6, seed=n))
            align(song, "song.txt", upstream=tiny, language="eng", segments="lines.csv")
            tables.append(pl.read_csv("lines.csv").with_columns(split=pl.lit(split)))
    pl.concat(tables).write_csv("lines.csv")
    keys = {"task": "ml-superb-asr-10min", "data": "lines.csv", "upstream": "fbank"}
    return Path(run(train=SHORT, **keys)["run_dir"])


def test_a_recogniser_is_not_scored_on_songs_that_it_has_heard(tiny, songs, capsys):
    trained = train_on_segments(tiny, [1, 7], [2])
    (trained / "heard.parquet").rename("heard.bak")  # as in an older folder
    keys = {"task": "lyrics-transcription", "upstream": "fbank", "align": {"run": trained}}
    Path("1.wav").rename("renamed.wav")
    Path("1.wav").write_bytes(Path("renamed.wav").read_bytes())
    table = pl.read_csv(songs).with_columns(pl.col("path").str.replace("1.wav", "renamed.wav"))
    table.write_csv(songs)
    with pytest.raises(UserError, match=r"(?s)renamed\S* \(trained on\).*2\S* \(chosen on\)\nPut"):
        run(data=songs, **keys)
    table.with_columns(split=pl.Series(["test", "train", "dev", "test"])).write_csv("fair.csv")
    assert run(data="fair.csv", **keys)["metrics"]["test"]["n"] == 2

    Path("lines.csv").unlink()
    with pytest.raises(UserError, match=r"scored:\n  \S*2\S* \(chosen on\)\nPut"):
        run(data=songs, **keys)
    assert "compared only with its dev clips" in capsys.readouterr().err
    Path("heard.bak").rename(trained / "heard.parquet")
    with pytest.raises(UserError, match="trained on"):
        run(data=songs, **keys)


def test_nor_on_a_copy_of_one(tmp_path):
    first, second = sorted((DEMO / "audio").iterdir())[:2]
    copy = write_audio(tmp_path / "copy.wav", audio.read(first) / 2)
    rows = [{"path": path, "language": "eng"} for path in (first, second, copy)]
    clips = index_audio(read_manifest(write_rows(tmp_path / "m.csv", rows)).clips, tmp_path)
    assert heard_songs(clips[:1], clips[1:], tmp_path)["path"].to_list() == [str(copy)]


def test_align_and_the_tasks_hear_a_repeated_line_twice(tiny, songs, capsys):
    Path("song.txt").write_text("[00:00]Lyrics by Bo\n[00:01][00:03]abba\n[00:02]ba", "utf-8")
    assert [w["word"] for w in align("1.wav", "song.txt", upstream=tiny)] == ["abba", "ba", "abba"]
    assert "credits: 'Lyrics by Bo'" in capsys.readouterr().err
    result = run(task="lyrics-transcription", data=songs, upstream=tiny)
    assert set(read_scores(Path(result["run_dir"]), "test")["wer_weight"]) == {3}
    assert "credits: 'Lyrics by Bo'" in capsys.readouterr().err
