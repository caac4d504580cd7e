"""Whatever a table holds is used, said to be unused, or stops the run."""

import json
import random
import shutil

import numpy as np
import polars as pl
import pytest
from helpers import DEMO, SHARED_CORPORA, needs_shared, tone, toy_rows, write_audio, write_rows

from lidbench import UserError
from lidbench.tasks import audio
from lidbench.tasks.corpora import open_corpora, open_corpus
from lidbench.tasks.manifest.reader import read_manifest, write_manifest
from lidbench.tasks.protocol.task_data import DataSpec, prepare

LANGUAGES = ("deu", "eng", "fra")


def read(tmp_path, rows, **columns):
    return read_manifest(write_rows(tmp_path / "m.csv", rows), columns)


def voices(**cells):
    """Three languages of four voices with three clips each. A cell may be a function of the row."""
    return [
        {"path": f"{n}.wav", "language": LANGUAGES[n // 12]}
        | {name: cell(n) if callable(cell) else cell for name, cell in cells.items()}
        for n in range(36)
    ]


def voice(n):
    return f"v{n // 3}"


@pytest.fixture
def long_files(tmp_path):
    for n, language in enumerate(LANGUAGES):
        write_audio(tmp_path / f"{language}.wav", tone(300, 40, seed=n))
    return [{"path": f"{language}.wav", "language": language} for language in LANGUAGES]


@pytest.mark.parametrize("heading", ["SpeakerID", "speaker_name", "Speaker Id", "spk.id", "SPK"])
def test_a_sure_heading_gives_the_splits_that_speaker_does(heading, tmp_path):
    rows = [{k: v for k, v in row.items() if k != "split"} for row in toy_rows(tmp_path)]
    facts = []
    for name in ("speaker", heading):
        renamed = [{name if k == "speaker" else k: v for k, v in row.items()} for row in rows]
        spec = DataSpec("lid", str(write_rows(tmp_path / "m.csv", renamed)))
        facts.append(prepare(spec, tmp_path / "cache").facts)
    assert facts[0]["splits"] == facts[1]["splits"]
    assert facts[1]["splits"]["test"]["speakers_seen_in_train"] == 0
    assert f"speaker (from '{heading}')" in facts[1]["account"][0]


@pytest.mark.parametrize(
    ("role", "heading", "cell"),
    [
        ("speaker", "TalkerId", voice),
        ("speaker", "participant_no", lambda n: n % 4),
        ("speaker", "Sprecher", voice),
        ("speaker", "x7", lambda n: n // 3),
        ("speaker", "video_id", voice),
        ("split", "fold", lambda n: "test" if n % 3 else "train"),
        ("split", "Data Split", lambda n: "Testing" if n % 3 else "Training"),
        ("split", "Verwendung", lambda n: ["train", "val", "test"][n % 3]),
        ("split", "usage", lambda n: "" if n % 3 else "test"),
    ],
)
def test_a_column_that_looks_like_an_empty_role_stops_until_it_is_settled(
    role, heading, cell, tmp_path
):
    rows = voices(**{heading: cell})
    with pytest.raises(UserError, match=rf"(?s)'{heading}'.*columns\.{role}=none"):
        read(tmp_path, rows)
    declined = read(tmp_path, rows, **{role: "None"})
    assert declined.clips[role].is_null().all()
    assert declined.account[1] == f"Kept only for breakdowns: {heading}."
    if heading != "usage":
        chosen = read(tmp_path, rows, **{role: heading.lower()}).clips
        assert chosen[role].n_unique() == len({str(row[heading]) for row in rows})
        assert heading not in chosen.columns


@pytest.mark.parametrize(
    "heading", ["fold", "is_test", "cv_fold_5", "held_out", "splits", "is_valid"]
)
def test_numbered_folds_and_flags_stop_too(heading, tmp_path):
    with pytest.raises(UserError, match=f"the split, but '{heading}' may. If so, write train"):
        read(tmp_path, voices(**{heading: lambda n: n % 2}))


@pytest.mark.parametrize(
    "cells", ["trainset testset", "TRN DEV TST", "tr cv tt", "a_train a_holdout"]
)
def test_so_do_other_names_for_the_splits(cells, tmp_path):
    with pytest.raises(UserError, match="the split, but 'x'"):
        read(tmp_path, voices(x=lambda n: cells.split()[n % len(cells.split())]))


def test_a_nested_field_is_a_column(tmp_path):
    rows = voices(meta=lambda n: {"speaker": voice(n)})
    pl.DataFrame(rows).write_ndjson(tmp_path / "m.jsonl")
    pl.DataFrame(rows).write_parquet(tmp_path / "m.parquet")
    (tmp_path / "hf").mkdir()
    stored = [row | {"audio": {"bytes": b"RIFF", "path": row["path"]}} for row in rows]
    pl.DataFrame(stored).write_parquet(tmp_path / "hf" / "all.parquet")
    for source in (str(tmp_path / name) for name in ("m.jsonl", "m.parquet", "hf")):
        with pytest.raises(UserError, match=r"columns\.speaker=meta\.speaker"):
            open_corpus(source)
        assert open_corpus(source, columns={"speaker": "meta.speaker"}).clips["speaker"][3] == "v1"


def test_declining_a_test_sets_column_leaves_the_main_corpus_its_own(tmp_path):
    main = str(write_rows(tmp_path / "main.csv", voices(speaker=voice)))
    other = str(write_rows(tmp_path / "other.csv", voices(talker=voice)))
    for sources, speakers in (([main, other], [36, 0]), ([other, main], [0, 36]), ([main], [0])):
        corpora = open_corpora(sources, {"speaker": "none"})
        assert [corpora[source].clips["speaker"].count() for source in sources] == speakers


@pytest.mark.parametrize("seed", range(20))
def test_ordinary_descriptions_never_stop_a_run(seed, tmp_path):
    draw = random.Random(seed)
    rows = voices(
        gender=lambda n: draw.choice("fm"),
        speaker_age=lambda n: 20 + n // 3,
        accent=voice,
        native_speaker=lambda n: draw.choice(["yes", "no"]),
        num_speakers=lambda n: draw.randint(1, 2),
        snr=lambda n: round(draw.uniform(0, 30), 1),
        words_said=lambda n: draw.randint(3, 12),
        transcription=lambda n: f"the test of train {n // 3}",
        up_votes=lambda n: draw.randint(2, 4),
        start_date="2021-03-04",
        channel="BBC",
        iso=lambda n: n // 12,
        dc_offset=lambda n: draw.random(),
        years_since_arrival=lambda n: draw.randint(1, 30),
        valid=lambda n: draw.choice(["yes", "no"]),
        voice=lambda n: draw.choice(["male", "female"]),
    )
    corpus = read(tmp_path, rows)
    assert set(corpus.clips.columns) >= set(rows[0])
    assert corpus.account[0].endswith("gives path and language. It names no speakers.")


def test_an_empty_column_does_not_hide_a_full_one(tmp_path):
    assert read(tmp_path, voices(speaker="", spk=voice)).clips["speaker"].n_unique() == 12
    with pytest.raises(UserError, match="'talker'"):
        read(tmp_path, voices(speaker="NA", talker=voice))


def test_a_column_without_a_heading_is_not_lost(tmp_path):
    rows = "".join(f"{n},{r['path']},{r['language']},{voice(n)},\n" for n, r in enumerate(voices()))
    (tmp_path / "m.csv").write_text(f",path,language,,\n{rows}")
    with pytest.raises(UserError, match=r"'columns\.speaker=column 4'"):
        read_manifest(tmp_path / "m.csv")


def test_a_choice_overrules_a_sure_heading_and_must_name_a_column(tmp_path):
    rows = voices(speaker=voice, accent=lambda n: "ab"[n % 2])
    clips = read(tmp_path, rows, speaker="none", language="accent").clips
    assert (clips["speaker"].count(), set(clips["language"])) == (0, {"a", "b"})
    assert clips.select("speaker_", "language_").row(0) == ("v0", "deu")
    for columns, message in [
        ("speaker", "'acent'. Did you mean: accent"),
        ("voice", "Unknown role"),
    ]:
        with pytest.raises(UserError, match=message):
            prepare(DataSpec("lid", "m.csv", columns=((columns, "acent"),)), tmp_path)


def test_a_prepared_manifest_remembers_what_was_declined(tmp_path):
    corpus = read(tmp_path, voices(TalkerId=voice), speaker="none")
    write_manifest(corpus, tmp_path / "again.csv")
    assert read_manifest(tmp_path / "again.csv").clips["speaker"].is_null().all()


def spans(corpus):
    return corpus.clips.select("start", "end").rows()


@pytest.mark.parametrize(
    "cells",
    [
        {"id": "x", "startTime": 30, "endTime": 35},
        {"StartSeconds": 30, "Duration": 5},
        {"start_ms": 30_000, "end_ms": 35_000},
        {"Begin (s)": 30, "durationMs": 5000},
    ],
)
def test_spans_under_sure_headings(cells, tmp_path, long_files):
    assert spans(read(tmp_path, [long_files[0] | cells])) == [(30, 35)]


def test_each_row_takes_its_end_or_its_duration(tmp_path, long_files):
    cells = [{"start": 30, "duration": 5}, {"start": 1, "end": 2}, {"duration": 3}]
    rows = [row | own for row, own in zip(long_files, cells, strict=True)]
    assert spans(read(tmp_path, rows)) == [(30, 35), (1, 2), (None, 3)]


@pytest.mark.parametrize(("offset", "first"), [({"offset": 3}, (3, 5)), ({}, (None, 2))])
def test_nemo_reads_a_duration_from_the_start(offset, first, tmp_path, long_files):
    rows = [
        {"audio_filepath": r["path"], "label": r["language"], "duration": 2} for r in long_files
    ]
    rows[0] |= offset
    (tmp_path / "m.json").write_text("\n".join(map(json.dumps, rows)))
    assert spans(read_manifest(tmp_path / "m.json")) == [first, (None, 2), (None, 2)]


@pytest.mark.parametrize(
    ("cells", "chosen", "span"),
    [
        ({"seg_start": 3, "seg_end": 5}, {"start": "seg_start", "end": "seg_end"}, (3, 5)),
        ({"from": "0:03", "to": "0:05"}, {"start": "from", "end": "to"}, (3, 5)),
        ({"start": 3, "until": 5}, {"end": "until"}, (3, 5)),
        ({"start": 3, "segment_duration": 2}, {"duration": "segment_duration"}, (3, 5)),
        ({"t0": "3s", "t1": "5s"}, {"start": "t0", "end": "t1"}, (3, 5)),
        ({"start_min": 0.25, "end_min": 0.5}, {"start": "start_min", "end": "end_min"}, (15, 30)),
        ({"seg_start": 3, "seg_len": 2}, {"start": "seg_start", "duration": "seg_len"}, (3, 5)),
        ({"start": 3, "finish": 5}, {"end": "finish"}, (3, 5)),
        ({"duration": 5}, {"duration": "duration"}, (None, 5)),
    ],
)
def test_other_times_that_would_cut_the_files_stop(cells, chosen, span, tmp_path, long_files):
    rows = [row | cells for row in long_files]
    keys = " ".join(f"columns.{role}={heading}" for role, heading in chosen.items())
    with pytest.raises(UserError, match=f"If so, add {keys};"):
        read(tmp_path, rows)
    assert spans(read(tmp_path, rows, **chosen)) == [span] * 3
    assert spans(read(tmp_path, rows, start="none")) == [(None, None)] * 3


@pytest.mark.parametrize("cells", [{"Anfang": "{0}", "Ende": "{0}.5"}, {"Teil": "{0}-{0}.5"}])
def test_times_that_tell_a_files_rows_apart_stop_under_any_name(cells, tmp_path, long_files):
    rows = [long_files[0] | {"id": n} | {k: v.format(n) for k, v in cells.items()} for n in (1, 2)]
    with pytest.raises(UserError, match=f"spans, but '{next(iter(cells))}'"):
        read(tmp_path, rows)


def test_times_that_only_describe_a_clip_leave_it_whole(tmp_path, long_files):
    cells = {"duration": 39.4, "video_start": 610, "video_end": 650, "speech_duration": 20}
    assert spans(read(tmp_path, [row | cells for row in long_files])) == [(None, None)] * 3


@pytest.fixture
def call(tmp_path):
    sides = np.stack([tone(300, 1), tone(900, 1, seed=1)], axis=1)
    write_audio(tmp_path / "call.wav", sides, subtype="FLOAT")
    return sides.T


def parties(heading, *cells):
    return [
        {"path": "call.wav", "language": language, heading: cell}
        for language, cell in zip(LANGUAGES, cells, strict=False)
    ]


@pytest.mark.parametrize("cells", ["01", "12", "AB", "LR", ["left", "Right"], ["ch1", "ch2"]])
def test_a_row_may_name_its_channel(cells, tmp_path, call):
    corpus = read(tmp_path, parties("Channel", *cells))
    write_manifest(corpus, tmp_path / "again.csv")
    for clips in (corpus.clips, read_manifest(tmp_path / "again.csv").clips):
        assert np.array_equal([audio.read(path) for path in clips["path"]], call)


def test_a_channel_that_is_unclear_stops_and_one_of_a_mono_file_does_not(tmp_path, call):
    with pytest.raises(UserError, match="from 0 or from 1"):
        read(tmp_path, parties("channel", 1))
    with pytest.raises(UserError, match=r"columns\.channel=side"):
        read(tmp_path, parties("side", "A", "B"))
    write_audio(tmp_path / "call.wav", call[1], subtype="FLOAT")
    assert np.array_equal(
        audio.read(read(tmp_path, parties("channel", 1)).clips["path"][0]), call[1]
    )


def without(rows, *names):
    return [{k: v for k, v in row.items() if k not in names} for row in rows]


@pytest.mark.parametrize(
    ("name", "line", "role"),
    [
        ("speakers.csv", "clip_{n:03}.wav,{voice}", "speaker"),
        ("utt2spk", "clip_{n:03} {voice}", "speaker"),
        ("info.jsonl", '{{"file": "clip_{n:03}.wav", "talker": "{voice}"}}', "speaker"),
        ("meta/speakers.csv", "clip_{n:03}.wav,{voice}", "speaker"),
        ("calls.rttm", "SPEAKER clip_{n:03} 1 0 1 <NA> <NA> {voice}", "speaker"),
        ("splits/test.csv", "clip_{n:03}.wav,hello {n}", "split"),
        ("test_list.txt", "clip_{n:03}.wav", "split"),
    ],
)
def test_a_table_beside_a_manifest_that_fills_an_empty_role_stops(name, line, role, tmp_path):
    rows = voices(path=lambda n: f"clip_{n:03}.wav")
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("\n".join(line.format(n=n, voice=voice(n)) for n in range(36)))
    with pytest.raises(UserError, match=rf"{name} lists this audio.*columns\.{role}=none"):
        read(tmp_path, rows)
    assert len(read(tmp_path, rows, **{role: "none"}).clips) == 36


@pytest.mark.parametrize(
    "document",
    [
        {"train": [f"{n}.wav" for n in range(30)], "test": ["30.wav", "31.wav"]},
        {f"{n}.wav": {"talker": voice(n)} for n in range(36)},
    ],
)
def test_so_does_a_mapping(document, tmp_path):
    (tmp_path / "info.json").write_text(json.dumps(document))
    with pytest.raises(UserError, match=r"info\.json lists this audio"):
        read(tmp_path, voices())


def test_other_manifests_and_provenance_beside_a_manifest_are_no_fault(tmp_path, long_files):
    write_rows(tmp_path / "other.csv", [row | {"split": "train"} for row in long_files])
    origin = {"start": 2.5, "duration": 40}
    write_rows(tmp_path / "provenance.csv", [r | origin for r in without(long_files, "language")])
    assert len(read(tmp_path, long_files).clips) == 3
    write_rows(
        tmp_path / "cuts.csv", [{"file": r["path"], "start": 2, "end": 9} for r in long_files]
    )
    with pytest.raises(UserError, match=r"cuts\.csv lists this audio.*spans"):
        read(tmp_path, long_files)


def audio_folder(root, place):
    """The demo's first clips in folders that `place` names. Gives each file's row."""
    demo = pl.read_csv(DEMO / "manifest.csv").filter(split="train")
    rows = []
    for n, clip in enumerate(demo.group_by("language").head(4).sort("language").to_dicts()):
        name = f"{place(n, clip['language'])}/{clip['path'].removeprefix('audio/')}"
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(DEMO / clip["path"], root / name)
        rows.append({"file_name": name, "language": clip["language"]})
    return rows


def test_metadata_gives_the_languages_and_folders_the_splits(tmp_path):
    root = tmp_path / "set"
    rows = audio_folder(root, lambda n, _: f"{'train' if n % 4 else 'test'}/{n % 2:03}")
    write_rows(root / "metadata.csv", rows[1:])
    corpus = open_corpus(str(root))
    expected = [(r["file_name"], r["language"], r["file_name"].split("/")[0]) for r in rows[1:]]
    assert corpus.clips.select("id", "language", "split").rows() == expected
    assert corpus.excluded == {"audio files outside metadata": 1}

    (root / "metadata.csv").unlink()
    for split in ("train", "test"):
        own = [r | {"file_name": r["file_name"].removeprefix(f"{split}/")} for r in rows]
        write_rows(root / split / "metadata.csv", [r for r in own if r["file_name"][0] == "0"])
    assert set(open_corpus(str(root)).clips.select("id", "language", "split").rows()) > {*expected}


@pytest.mark.parametrize(
    ("name", "heading"),
    [("labels.csv", "language"), ("list.csv", "Sprache"), ("metadata.csv", "y")],
)
def test_folders_are_not_the_classes_while_a_table_lists_the_audio(name, heading, tmp_path):
    root = tmp_path / "set"
    rows = audio_folder(root, lambda n, _: f"{n % 2:03}")
    assert set(open_corpus(str(root)).clips["language"]) == {"000", "001"}
    write_rows(root / name, [{"file_name": r["file_name"], heading: r["language"]} for r in rows])
    with pytest.raises(UserError, match=f"{name} lists this audio"):
        open_corpus(str(root))
    assert (
        open_corpus(str(root / name), columns={"language": heading}).clips["language"].n_unique()
        == 5
    )
    chosen = open_corpus(str(root), columns={"language": "folder", "speaker": "none"})
    assert set(chosen.clips["language"]) == {"000", "001"}


def test_language_and_speaker_folders_still_count_beside_transcripts(tmp_path):
    root = tmp_path / "set"
    rows = audio_folder(root, lambda n, language: f"{language}/voice{n // 2}")
    plain = open_corpus(str(root)).clips.select("id", "language", "speaker")
    for kept in (without(rows, "language")[:5], rows):
        write_rows(root / "metadata.csv", [row | {"text": "hello"} for row in kept])
        clips = open_corpus(str(root)).clips
        assert clips.select(plain.columns).sort("id").equals(plain) and clips["text"][0] == "hello"


@needs_shared
@pytest.mark.parametrize("name", ["voices", "speech", "singing"])
def test_the_reference_corpora_are_read_as_they_are(name):
    assert open_corpus(str(SHARED_CORPORA / name)).clips["end"].is_null().all()
