import random
import shutil

import numpy as np
import polars as pl
import pytest
from helpers import tone, toy_rows, write_audio, write_rows

from lidbench import UserError
from lidbench.tasks import DEMO_MANIFEST
from lidbench.tasks.protocol.sampling import TwoLevelSampler
from lidbench.tasks.protocol.splits import complete_splits, subset
from lidbench.tasks.protocol.task_data import DataSpec, prepare
from lidbench.tasks.protocol.transcripts import REFERENCE, Target
from lidbench.tasks.protocol.windows import Windows
from lidbench.tasks.vocals import sung_spans

SLID = {"task": "slid", "train_seconds": 3, "eval_seconds": 60, "vocals": True}


def prepared(tmp_path, rows, name="m.csv", **spec):
    manifest = write_rows(tmp_path / name, rows)
    return prepare(DataSpec(**{"task": "lid", "data": str(manifest), **spec}), tmp_path / "cache")


def random_clips(generator, num_speakers):
    """An indexed clip table in which some speakers are bilingual and some audio repeats."""
    rows = []
    for number in range(300):
        speaker = generator.randrange(num_speakers)
        language = "abc"[(speaker + (speaker < 3 and number % 2)) % 3]
        content = rows[-1]["content"] if number % 100 == 99 else f"{generator.random()}"
        size = generator.randint(16_000, 160_000)
        span = {"start_sample": 0, "end_sample": size, "seconds": size / 16_000}
        rows.append({"language": language, "speaker": f"s{speaker}", "content": content, **span})
    return pl.DataFrame(rows).with_columns(split=pl.lit(None, pl.String))


@pytest.mark.parametrize("seed", range(10))
def test_made_splits_keep_speakers_and_identical_audio_together(seed):
    clips = random_clips(random.Random(seed), 45)
    split, notes = complete_splits(clips)
    assert all(note.endswith("by speaker.") for note in notes)
    for column in ("speaker", "content"):
        assert split.group_by(column).agg(pl.n_unique("split"))["split"].max() == 1
    assert split.select("language", "split").n_unique() == 9
    assert 0.6 < (split["split"] == "train").mean() < 0.9
    reordered, _ = complete_splits(clips.reverse())
    assert reordered.reverse().equals(split)


def test_a_language_with_one_voice_is_carved_by_recording():
    clips = random_clips(random.Random(0), 45).with_columns(
        speaker="language", split=pl.lit("train")
    )
    split, notes = complete_splits(clips)
    assert notes == ["dev is 11% of the audio, carved from train by recording."]
    assert split.filter(split="dev")["language"].n_unique() == 3


@pytest.mark.parametrize("seed", range(5))
def test_subsets_are_nested_sized_and_spread_over_speakers(seed):
    clips = random_clips(random.Random(seed), 12).with_row_index()
    small, large = (subset(clips, minutes, None) for minutes in (1, 3))
    assert set(small["index"]) < set(large["index"])
    seconds = small.group_by("language").agg(pl.sum("seconds"))["seconds"]
    assert seconds.is_between(60, 70).all()
    assert small["speaker"].n_unique() == 12
    assert set(subset(clips.reverse(), 1, None)["index"]) == set(small["index"])
    by_hours = subset(clips, None, 0.1)
    assert 360 <= by_hours["seconds"].sum() < 390
    assert set(by_hours["index"]) < set(subset(clips, None, 0.2)["index"])


def test_a_long_recording_is_cut_to_the_budget():
    hour = {"start_sample": 0, "end_sample": 3600 * 16_000, "seconds": 3600.0, "speaker": "s"}
    clips = pl.DataFrame([hour | {"language": name, "content": name} for name in "ab"])
    assert subset(clips, 10, None)["end_sample"].to_list() == [600 * 16_000] * 2
    assert subset(clips, None, 0.5)["seconds"].to_list() == [900, 900]


def test_dev_audio_in_a_test_split_stops_the_run(tmp_path):
    rows = toy_rows(tmp_path)
    with pytest.raises(UserError, match=r"train or dev:\n  m\.csv line 40: .* line 41"):
        prepared(tmp_path, [*rows, rows[-1] | {"split": "dev"}])


def test_columns_named_like_ours_are_kept(tmp_path):
    names = ["num_samples", "content", "content_", "seconds", "rank", "clip", "group", "logp_eng"]
    rows = [row | dict.fromkeys(names, "x") | {"split": ""} for row in toy_rows(tmp_path)]
    clips = prepared(tmp_path, rows, minutes=0.05).clips
    assert clips.row(0).count("x") == len(names)


def test_windows_cover_every_sample_once():
    generator = np.random.default_rng(0)
    starts = generator.integers(0, 10**6, 50)
    ends = starts + np.r_[1, 320_000, 320_001, generator.integers(1, 3 * 10**7, 47)]
    windows = Windows.covering(pl.DataFrame({"start_sample": starts, "end_sample": ends}), 20)
    assert 0 < windows.num_samples.min() <= windows.num_samples.max() <= 320_000
    for clip in range(50):
        own = windows.clip == clip
        edges = [starts[clip], *windows.end_sample[own]]
        assert (list(windows.start_sample[own]), edges[-1]) == (edges[:-1], ends[clip])


def test_fingerprints_follow_content_and_labels_alone(tmp_path):
    rows = toy_rows(tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    first = prepared(tmp_path / "a", rows).facts
    assert prepared(tmp_path / "b", rows[::-1]).facts["fingerprint"] == first["fingerprint"]
    rows[-1]["language"] = "eng"
    relabelled = prepared(tmp_path / "b", rows).facts
    assert relabelled["fingerprint"] != first["fingerprint"]
    assert relabelled["splits"]["train"] == first["splits"]["train"]
    assert relabelled["splits"]["test"]["fingerprint"] != first["splits"]["test"]["fingerprint"]


@pytest.mark.parametrize("task", [{}, SLID])
def test_a_users_columns_never_meet_our_own(task, tmp_path):
    names = "* ^a$ Origin origin origin_ fault stamp rank group clip first content seconds twin"
    rows = [row | {"vocals": "none"} for row in toy_rows(tmp_path, sizes=[("train", 4)])]
    plain = prepared(tmp_path, rows, **task)
    own = prepared(tmp_path, [row | dict.fromkeys(names.split(), "x") for row in rows], **task)
    for split, facts in plain.facts["splits"].items():
        assert own.facts["splits"][split] | {"columns": facts["columns"]} == facts
    assert own.clips.row(0).count("x") == len(names.split())


def test_tracks_use_a_corpus_own_lists_or_say_what_is_short(tmp_path):
    rows = toy_rows(tmp_path)
    short = prepared(tmp_path, rows, task="lid-10min").facts
    assert short["notes"][0].startswith("Less than 10 minutes of training audio: deu (0.1)")
    for number, row in enumerate(row for row in rows if row["split"] == "train"):
        row["track"] = ["10min", "1h", "1h", "10min 1h"][number % 4]
    ten, hour = (prepared(tmp_path, rows, task=task).facts for task in ("lid-10min", "lid-1h"))
    assert [facts["splits"]["train"]["clips"] for facts in (ten, hour)] == [12, 18]
    assert ten["excluded"] == {"in another track": 12}
    assert ten["splits"]["test"] == hour["splits"]["test"]


def test_the_audit_finds_shared_speakers_and_telling_sources(tmp_path):
    rows = toy_rows(tmp_path)
    for row in rows:
        row["source"] = "german" if row["language"] == "deu" else "mixed"
    rows[-1]["speaker"] = rows[0]["speaker"]
    facts = prepared(tmp_path, rows).facts
    assert facts["splits"]["test"]["speakers_seen_in_train"] == 1
    assert [shared["splits"] for shared in facts["audit"]["shared_speakers"]] == [["test", "train"]]
    rates = facts["audit"]["source_predicts_language"]["test"]
    assert rates == pytest.approx({"accuracy": 2 / 3, "chance": 1 / 3})


def test_training_audio_in_a_test_split_stops_the_run(tmp_path):
    rows = toy_rows(tmp_path)
    wave = np.concatenate([tone(900, 10), np.zeros(16_000 * 4)])
    for name in ("long.wav", "copy.wav"):
        write_audio(tmp_path / name, wave)

    def span(path, split, start, end):
        return {"path": path, "language": "eng", "split": split, "start": start, "end": end}

    rows += [span("long.wav", "train", *times) for times in [(0, 6), (1, 2), (11, 14)]]
    harmless = [span("copy.wav", "test", 6, 9), span("copy.wav", "test", 10.5, 13)]
    assert prepared(tmp_path, rows + harmless).facts["audit"]["overlapping_train"] == {}
    leaking = [*rows, span("copy.wav", "test", 5, 9)]
    with pytest.raises(UserError, match=r"line 44: the same audio as m\.csv line 41"):
        prepared(tmp_path, leaking)
    (tmp_path / "m.corpus.json").write_text('{"official": true}')
    assert prepared(tmp_path, leaking).facts["audit"]["overlapping_train"] == {"test": 1}


def songs(tmp_path, languages=("eng", "zho")):
    rows = []
    for language in languages:
        for split, seconds in (("train", 20), ("dev", 5), ("test", 130)):
            path = f"songs/{language}-{split}.wav"
            write_audio(tmp_path / path, tone(500, seconds, seed=1000 + len(rows)))
            rows.append(
                {"path": path, "language": language, "split": split, "vocals": "2-5 5.5-8 15-17"}
            )
    return rows


def spans_of(data, split, language):
    rows = [
        row
        for row in data.rows(split)
        if data.clips["language"][int(data.windows.clip[row])] == language
    ]
    return [
        (data.windows.start_sample[r] / 16_000, data.windows.end_sample[r] / 16_000) for r in rows
    ]


def test_slid_trains_on_vocal_chunks_and_scores_all_the_audio(tmp_path):
    rows = songs(tmp_path)
    rows[3]["vocals"] = "none"
    data = prepared(tmp_path, rows, **SLID)
    assert spans_of(data, "train", "eng") == [(2, 5), (5, 8), (14.5, 17.5)]
    assert len(spans_of(data, "train", "zho")) == 7
    assert "1 training songs have no vocal span" in data.facts["notes"][0]
    assert [round(end) for _, end in spans_of(data, "test", "eng")] == [43, 87, 130]


def test_an_instrumental_does_not_train_its_language(tmp_path):
    rows = songs(tmp_path)
    write_audio(tmp_path / "piano.wav", tone(700, 20, seed=7))
    data = prepared(tmp_path, [*rows, rows[0] | {"path": "piano.wav", "vocals": "none"}], **SLID)
    assert len(spans_of(data, "train", "eng")) == 3
    assert data.facts["excluded"] == {"training songs without vocals": 1}


def test_clips_without_sound_fill_no_budget(tmp_path):
    rows = toy_rows(tmp_path)
    plain = prepared(tmp_path, rows, minutes=0.05).facts
    for n in range(20):
        write_audio(tmp_path / f"{n}.wav", np.random.default_rng(n).normal(0, 3e-4, 16_000))
    facts = prepared(
        tmp_path, rows + [rows[0] | {"path": f"{n}.wav"} for n in range(20)], minutes=0.05
    ).facts
    assert facts["splits"] == plain["splits"]
    assert facts["excluded"]["training clips without sound"] == 20


@pytest.mark.parametrize(("name", "length"), [("own", 4), ("ml-superb", 5)])
def test_an_accent_is_one_character_except_in_the_official_lists(name, length, tmp_path):
    rows = [row | {"text": "cafe\u0301"} for row in toy_rows(tmp_path)]
    data = prepared(tmp_path, rows, f"{name}.csv", target=Target(has_tag=True, has_text=True))
    assert set(data.clips[REFERENCE].str.len_chars()) == {length}


def test_vocals_come_from_word_timings_or_else_from_the_detector(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(sung_spans, "detect_vocals", lambda wave: calls.append(1) or [(9, 12)])
    rows = [row | {"vocals": ""} for row in songs(tmp_path)]
    (tmp_path / "words.csv").write_text("word,start,end\nla,4,5\nla,5.2,7\n")
    rows[0]["words"] = "words.csv"
    for _ in range(2):
        data = prepared(tmp_path, rows, **SLID)
        assert (spans_of(data, "train", "eng"), spans_of(data, "train", "zho")) == (
            [(4, 7)],
            [(9, 12)],
        )
    assert len(calls) == 1


def test_ulid_joins_speech_in_the_sung_languages(tmp_path):
    speech = [
        row | {"language": row["language"].replace("deu", "cmn")} for row in toy_rows(tmp_path)
    ]
    speech_manifest = str(write_rows(tmp_path / "speech.csv", speech))
    data = prepared(tmp_path, songs(tmp_path), **SLID | {"task": "ulid", "speech": speech_manifest})
    assert data.languages == ["eng", "zho"]
    assert data.facts["excluded"] == {"speech in an unsung language": 13}
    splits = data.facts["splits"]
    assert [(splits[s]["domain"], splits[s]["clips"]) for s in ("test", "speech_test")] == [
        ("singing", 2),
        ("speech", 6),
    ]
    assert len(spans_of(data, "train", "zho")) == 3 + 8


def test_another_corpus_becomes_a_test_set(tmp_path):
    other = write_rows(tmp_path / "other.csv", toy_rows(tmp_path)[:13])
    data = prepared(tmp_path, songs(tmp_path), **SLID, test_sets=(("radio", str(other)),))
    assert data.facts["splits"]["radio"]["clips"] == 3


def test_a_test_set_is_read_in_the_trained_labels_and_its_own_domain(tmp_path):
    rows = [row | {"language": "cmn", "domain": "Speech"} for row in toy_rows(tmp_path)[10:13]]
    other = str(write_rows(tmp_path / "other.csv", rows))
    speech = str(write_rows(tmp_path / "speech.csv", toy_rows(tmp_path)[13:26]))
    ulid = SLID | {"task": "ulid", "speech": speech}
    data = prepared(tmp_path, songs(tmp_path), **ulid, test_sets=(("radio", other),))
    assert set(data.clips.filter(split="radio")["language"]) == {"zho"}
    assert data.facts["splits"]["radio"]["domain"] == "speech"


def test_two_level_sampling_follows_its_formula():
    sizes = {(0, 0): 800, (0, 1): 100, (1, 0): 100}
    languages, sources = np.repeat(list(sizes), list(sizes.values()), axis=0).T
    sampler = TwoLevelSampler(languages, sources, 0.7, 0.9)
    epochs = [sampler(1, epoch) for epoch in range(50)]
    big = 900**0.7 / (900**0.7 + 100**0.7)
    first = 800**0.9 / (800**0.9 + 100**0.9)
    shares = np.histogram(np.concatenate(epochs), [0, 800, 900, 1000])[0] / 50_000
    np.testing.assert_allclose(shares, [big * first, big * (1 - first), 1 - big], atol=0.006)
    assert np.ptp(np.bincount(epochs[0], minlength=1000)[900:]) == 1
    assert np.array_equal(epochs[0], sampler(1, 0))


def test_the_demo_corpus_is_small_balanced_and_credited(tmp_path):
    clips = prepare(DataSpec("lid", str(DEMO_MANIFEST)), tmp_path).clips
    assert clips["seconds"].sum() <= 15 * 60
    assert sum(path.stat().st_size for path in DEMO_MANIFEST.parent.rglob("*")) <= 4e6
    seconds = clips.filter(split="train").group_by("language").agg(pl.sum("seconds"))["seconds"]
    assert len(seconds) == 5
    assert seconds.max() < 1.05 * seconds.min()
    credits = DEMO_MANIFEST.with_name("CREDITS.md").read_text(encoding="utf-8")
    assert all(source in credits for source in clips["source"])
